"""`jaxperturb evaluate`."""

from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def evaluate(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    eps: Annotated[
        list[str] | None, typer.Option(help="The radii. By default 2/255,4/255,8/255.")
    ] = None,
    attack: Annotated[
        str, typer.Option(help="auto, or any of pgd,pgd-margin,apgd-ce,apgd-t.")
    ] = "auto",
    norm: shared.Norm = None,
    steps: shared.Steps = None,
    step_size: shared.StepSize = None,
    restarts: shared.Restarts = None,
    save_examples: Annotated[
        bool, typer.Option("--save-examples", help="Keep each adversarial example, as floats.")
    ] = False,
    seed: shared.Seed = 0,
) -> None:
    """Measure accuracy and flip rate under attack, over a list of eps. It needs labels."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.runs.jobs.evaluate import EvaluateJob

    given: dict[str, Any] = {
        "eps": shared.fractions("eps", eps) if eps else None,
        "attack": attack.split(","),
        "norm": norm,
        "steps": steps,
        "step_size": None if step_size is None else shared.fraction("step-size", step_size),
        "restarts": restarts,
    }
    files = FolderRun(data, run, source, seed, needs_labels=True)
    files.execute(EvaluateJob(files.model, seed, save_examples=save_examples, **given))
