"""`jaxperturb demo`."""

import typer

from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import Out, Overwrite, RunOptions


def demo(out: Out = None, overwrite: Overwrite = False) -> None:
    """Explain a portrait of Grace Hopper with both mask methods and a pretrained ResNet-18."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.io.images import sample_photograph
    from jaxperturb.runs.jobs.explain import ExplainJob

    source, data, folders = ModelOptions(), DataOptions([sample_photograph()]), []
    for method in ("meaningful", "pixel-mask"):
        files = FolderRun(data, RunOptions(out and out / method, overwrite), source)
        folders.append(files.execute(ExplainJob(files.model, method)))
    for folder in folders:
        typer.echo(f"Look at {next(folder.glob('pictures/*/figure.png'))}")
