"""`jaxperturb patch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions


def _training(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training")


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def patch(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    target: Annotated[str | None, typer.Option(help="A class index or name to aim at.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--patch", help="Try this PNG, instead of training one.")
    ] = None,
    corner: Annotated[
        str | None, typer.Option(help="ROW,COLUMN: each image gets its own patch for that place.")
    ] = None,
    max_angle: Annotated[float, typer.Option(help="Turn it by up to these degrees.")] = 0,
    scales: Annotated[str, typer.Option(help="The least and most that it is scaled by.")] = "1,1",
    against_defence: Annotated[
        bool, typer.Option("--defended", help="Attack the model behind `jaxperturb defend`.")
    ] = False,
    seed: shared.Seed = 0,
    size: Annotated[int | None, _training("The side. By default 66 of every 224 pixels.")] = None,
    shape: Annotated[str | None, _training("square (the default) or round.")] = None,
    smoothness: Annotated[float | None, _training("The weight of roughness, such as 60.")] = None,
    stealth: Annotated[float | None, _training("With --defended, the weight of hiding.")] = None,
    steps: Annotated[int | None, _training("Updates, by default 500.")] = None,
    batch_size: Annotated[int | None, _training("Images in each update, by default 4.")] = None,
    lr: Annotated[float | None, _training("Adam's first rate.")] = None,
    train_images: Annotated[
        int | None, _training("How many images to train on. By default half, up to 1,024.")
    ] = None,
) -> None:
    """Train a patch that makes the model see one class, and try it on images it has not seen."""
    names = "size", "shape", "smoothness", "stealth", "steps", "batch_size", "lr"
    given = {name: value for name, value in locals().items() if name in names}
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.defend.defended import defended
    from jaxperturb.runs.jobs.patch import PatchJob, training_inputs

    if saved and any(value is not None for value in (*given.values(), train_images)):
        raise ValueError("--patch takes a finished patch, so no option of training applies.")
    if not saved and target is None:
        raise ValueError("Give --target, or a finished patch with --patch.")
    trains_one = not saved and not corner
    if trains_one and run.cluster:
        raise ValueError("Train the patch on one host, and give it to --cluster with --patch.")
    placing = {
        "corners": corner and shared.parse_numbers("corner", corner, int, "10,140"),
        "max_angle": max_angle,
        "scales": shared.parse_numbers("scales", scales, float, "0.8,1.2"),
    }
    files = FolderRun(data, run, source, seed)
    examples = training_inputs(files.inputs, train_images, seed) if trains_one else ()
    model = defended(files.model) if against_defence else files.model
    goal = files.target(target, is_label=True)
    files.execute(PatchJob(model, seed, goal, placing, given, saved, examples, against_defence))
