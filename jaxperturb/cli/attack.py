"""`jaxperturb attack`."""

from typing import Annotated

import typer

from jaxperturb import registry
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import MethodCommand, method_option
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Seed, with_groups
from jaxperturb.cli.run_options import RunOptions


class AttackCommand(MethodCommand):
    methods = registry.ATTACKS
    set_by_command = ("targeted", "quantize")


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def attack(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method_settings: dict[str, object],
    method: Annotated[str, method_option(registry.ATTACKS)] = next(iter(registry.ATTACKS)),
    target: Annotated[
        str | None, typer.Option(help="A class index or name, or a regression's value, to aim at.")
    ] = None,
    random_target: Annotated[
        bool, typer.Option("--random-target", help="Aim each image at a random other class.")
    ] = False,
    seed: Seed = 0,
    floats: Annotated[
        bool, typer.Option("--floats", help="Do not round to 8 bits, and save .npy files.")
    ] = False,
    judge: Annotated[
        list[str] | None,
        typer.Option(
            help="Another model to try the examples on, by its name or saved file. Repeat it."
        ),
    ] = None,
) -> None:
    """Add noise that changes each image's class, and save files that still do when read back."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.runs.jobs.attack import AttackJob

    setup = CommandSetup(data, run, source, seed)
    job = AttackJob(
        setup.model,
        registry.load_method(method),
        seed,
        method_settings,
        target=setup.label(target),
        random_target=random_target,
        floats=floats,
        judges={name: ModelOptions(name).load() for name in judge or ()},
    )
    setup.execute(job)
