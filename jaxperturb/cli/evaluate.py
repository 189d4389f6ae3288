"""`jaxperturb evaluate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import MethodCommand, typed_value
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Seed, fractions, with_groups
from jaxperturb.cli.run_options import RunOptions

if TYPE_CHECKING:
    from jaxperturb.engine.declaration import Declaration

_CURVE = {"robustness": "jaxperturb.attack.robustness:robustness"}


class EvaluateCommand(MethodCommand):
    """It has the settings of `robustness`, and those of the attacks that --attack names."""

    methods = _CURVE
    set_by_command = ("targeted", "quantize", "early_exit")

    def chosen_methods(self, args: Sequence[str]) -> "list[Declaration]":
        from jaxperturb.attack.plans import find_attacks

        attack = typed_value(args, "--attack")
        return super().chosen_methods([]) + (find_attacks(attack.split(",")) if attack else [])


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def evaluate(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method_settings: dict[str, object],
    eps: Annotated[
        list[str] | None, typer.Option(help="The radii. By default 2/255,4/255,8/255.")
    ] = None,
    attack: Annotated[
        str,
        typer.Option(
            help="auto; autoattack; or attacks with commas between, such as pgd,square or "
            "package.module:name."
        ),
    ] = "auto",
    save_examples: Annotated[
        bool, typer.Option("--save-examples", help="Keep each adversarial example, as floats.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Measure accuracy and flip rate under attack, over a list of eps. It needs labels."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.runs.jobs.evaluate import EvaluateJob

    settings = method_settings | {"attack": attack.split(",")}
    if eps:
        settings["eps"] = fractions("eps", eps)
    setup = CommandSetup(data, run, source, seed, needs_labels=True)
    setup.execute(EvaluateJob(setup.model, seed, save_examples=save_examples, **settings))
