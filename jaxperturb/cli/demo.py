"""`jaxperturb demo`."""

import typer

from jaxperturb.cli.common import Out, Overwrite, Run, new_run_path
from jaxperturb.cli.explain import make_job
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.io.images import sample_photograph


def demo(out: Out = None, overwrite: Overwrite = False) -> None:
    """Explain a portrait of Grace Hopper with both mask methods and a pretrained ResNet-18."""
    photograph = sample_photograph()
    out = out or new_run_path("demo")
    methods = ("meaningful", "pixel-mask")
    runs = {method: Run(method, [photograph], out / method, overwrite) for method in methods}
    source = ModelOptions()
    model = source.load()
    for method, run in runs.items():
        run.execute(make_job(model, source, method), model)
    for run in runs.values():
        typer.echo(f"Look at {next(run.folder.path.glob('pictures/*/figure.png'))}")
