"""`jaxperturb sweep`."""

from typing import Annotated

import typer

from jaxperturb import registry
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import method_option
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Boxes, WithScores, with_groups
from jaxperturb.cli.run_options import RunOptions
from jaxperturb.cli.setting_values import guess_value, option_name, split_assignments

# The command sets these itself, or cannot read them from text.
_NOT_SETTINGS = ("targeted", "inpainter")


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def sweep(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method: Annotated[str, method_option(registry.all_methods())],
    assignments: Annotated[
        list[str], typer.Option("--set", help="Such as l1=1,2,4 or eps=1/255,2/255. Repeat it.")
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Run with this many seeds, from 0.")] = 1,
    target: Annotated[str | None, typer.Option(help="A class to explain, or to aim at.")] = None,
    scores: WithScores = False,
    boxes: Boxes = None,
) -> None:
    """Run a method for every combination of settings, into one table and a contact sheet."""
    from jaxperturb.attack.result import Attack
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.engine.declaration import declaration_of
    from jaxperturb.runs.jobs.kinds import result_type_of
    from jaxperturb.runs.jobs.sweep import SweepJob

    function = registry.load_method(method)
    declared = declaration_of(function)
    values: dict[str, list[object]] = {}
    for name, texts in split_assignments(assignments):
        if not declared.has_setting(name) or name in _NOT_SETTINGS:
            raise ValueError(f"--{option_name(name)} is not a setting of --method {method}.")
        parsed = [guess_value(declared.settings.get(name), t.strip()) for t in texts.split(",")]
        values.setdefault(name, []).extend(parsed)

    setup = CommandSetup(data, run, source)
    first_values = {name: choices[0] for name, choices in values.items()}
    result_type = result_type_of(declared, setup.model, setup.inputs, first_values)
    goal = setup.label(target) if result_type is Attack else setup.target(target)
    job = SweepJob(
        setup.model, function, result_type, values, seeds, goal, scores, setup.boxes(boxes)
    )
    setup.execute(job)
