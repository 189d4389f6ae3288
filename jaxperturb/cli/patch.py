"""`jaxperturb patch`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import MethodCommand
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Seed, parse_numbers, with_groups
from jaxperturb.cli.run_options import RunOptions

_TRAINING = {"the patch": "jaxperturb.attack.patch:train_patch"}


class PatchCommand(MethodCommand):
    methods = _TRAINING
    set_by_command = ("corners",)


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def patch(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method_settings: dict[str, object],
    target: Annotated[str | None, typer.Option(help="A class index or name to aim at.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--patch", help="Try this PNG, instead of training one.")
    ] = None,
    corner: Annotated[
        str | None, typer.Option(help="ROW,COLUMN: each image gets its own patch for that place.")
    ] = None,
    against_defence: Annotated[
        bool, typer.Option("--defended", help="Attack the model behind `jaxperturb defend`.")
    ] = False,
    train_images: Annotated[
        int | None, typer.Option(help="How many images to train on. By default half, up to 1,024.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Train a patch that makes the model see one class, and try it on images it has not seen."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.defend.removal import defended
    from jaxperturb.runs.jobs.patch import PatchJob, training_inputs

    if saved and train_images is not None:
        raise ValueError("--patch takes a finished patch, so no setting of training applies.")
    if not saved and target is None:
        raise ValueError("Give --target, or a finished patch with --patch.")
    is_universal = not saved and not corner
    if is_universal and run.cluster:
        raise ValueError("Train the patch on one host, and give it to --cluster with --patch.")
    settings = dict(method_settings)
    if corner:
        settings["corners"] = parse_numbers("corner", corner, int, "10,140")
    setup = CommandSetup(data, run, source, seed)
    examples = training_inputs(setup.inputs, train_images, seed) if is_universal else ()
    model = defended(setup.model) if against_defence else setup.model
    goal = setup.label(target)
    setup.execute(PatchJob(model, seed, goal, settings, saved, examples, against_defence))
