"""`jaxperturb demo`."""

import typer

from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import Out, Overwrite, RunOptions


def demo(out: Out = None, overwrite: Overwrite = False) -> None:
    """Explain a portrait of Grace Hopper with both mask methods and a pretrained ResNet-18."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.io.explain_job import ExplainJob
    from jaxperturb.io.images import sample_photograph

    source = ModelOptions()
    runs = {
        method: FolderRun(
            [sample_photograph()], RunOptions(out and out / method, overwrite), source
        )
        for method in ("meaningful", "pixel-mask")
    }
    model = source.load()
    for folder in [run.execute(ExplainJob(model, method)) for method, run in runs.items()]:
        typer.echo(f"Look at {next(folder.glob('pictures/*/figure.png'))}")
