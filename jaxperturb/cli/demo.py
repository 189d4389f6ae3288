"""`jaxperturb demo`."""

from pathlib import Path

import typer
from matplotlib.cbook import get_sample_data

from jaxperturb.cli.common import Out, Overwrite, Run, new_run_path
from jaxperturb.cli.explain import make_job
from jaxperturb.cli.model_options import ModelOptions


def demo(out: Out = None, overwrite: Overwrite = False) -> None:
    """Explain a portrait of Grace Hopper with both mask methods and a pretrained ResNet-18."""
    photograph = Path(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    out = out or new_run_path("demo")
    methods = ("meaningful", "pixel-mask")
    runs = {method: Run(method, [photograph], out / method, overwrite) for method in methods}
    source = ModelOptions()
    model = source.load()
    for method, run in runs.items():
        run.execute(make_job(model, source, method), model)
    for run in runs.values():
        typer.echo(f"Look at {next(run.folder.path.glob('pictures/*/figure.png'))}")
