"""`jaxperturb demo`."""

import typer

from jaxperturb import registry
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import Out, Overwrite, RunOptions


def demo(out: Out = None, overwrite: Overwrite = False) -> None:
    """Explain a portrait of Grace Hopper with both mask methods and a pretrained ResNet-18."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.explain.meaningful import meaningful_perturbation
    from jaxperturb.explain.pixel_mask import pixel_mask
    from jaxperturb.io.images import sample_photograph
    from jaxperturb.runs.jobs.explain import ExplainJob

    data, folders = DataOptions([sample_photograph()]), []
    for method in (meaningful_perturbation, pixel_mask):
        run = RunOptions(out / registry.name_of(method) if out else None, overwrite)
        setup = CommandSetup(data, run, ModelOptions())
        folders.append(setup.execute(ExplainJob(setup.model, method)))
    for folder in folders:
        typer.echo(f"Look at {next(folder.glob('pictures/*/figure.png'))}")
