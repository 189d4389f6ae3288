"""`jaxperturb explain`."""

from typing import Annotated

import typer

from jaxperturb import registry
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import MethodCommand, method_names, method_option
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Boxes, Seed, WithScores, with_groups
from jaxperturb.cli.run_options import RunOptions

_SEVERAL = " Several, with commas between them, are scored and compared."


class ExplainCommand(MethodCommand):
    methods = registry.EXPLAINERS
    takes_several = True


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def explain(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method_settings: dict[str, object],
    method: Annotated[str, method_option(registry.EXPLAINERS, _SEVERAL)] = next(
        iter(registry.EXPLAINERS)
    ),
    target: Annotated[
        str | None,
        typer.Option(
            help="A class index or name. By default the image's label, or else the prediction."
        ),
    ] = None,
    seed: Seed = 0,
    scores: WithScores = False,
    boxes: Boxes = None,
) -> None:
    """Show which parts of each image make the model see its class."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.runs.jobs.compare import CompareJob
    from jaxperturb.runs.jobs.explain import ExplainJob

    setup = CommandSetup(data, run, source, seed)
    names, aim, box_file = method_names(method), setup.target(target), setup.boxes(boxes)
    if len(names) > 1:
        setup.execute(
            CompareJob(setup.model, names, setup.inputs, seed, method_settings, aim, box_file)
        )
        return
    function = registry.load_method(names[0])
    setup.execute(
        ExplainJob(
            setup.model, function, seed, method_settings, target=aim, scores=scores, boxes=box_file
        )
    )
