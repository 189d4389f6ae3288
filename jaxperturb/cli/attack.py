"""`jaxperturb attack`."""

import inspect
from enum import StrEnum
from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions

METHODS = "pgd", "apgd", "fool"
MethodChoice = StrEnum("MethodChoice", {name: name for name in METHODS})  # type: ignore[misc]
_DEFAULT_METHOD = MethodChoice("pgd")


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def attack(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method: Annotated[MethodChoice, typer.Option(help="fool needs a target.")] = _DEFAULT_METHOD,
    eps: Annotated[
        str | None, typer.Option(help="The radius, with pixels from 0 to 1. By default 8/255.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="A class index or name, or a regression's value, to aim at.")
    ] = None,
    random_target: Annotated[
        bool, typer.Option("--random-target", help="Aim each image at a random other class.")
    ] = False,
    seed: shared.Seed = 0,
    norm: shared.Norm = None,
    steps: shared.Steps = None,
    step_size: shared.StepSize = None,
    restarts: shared.Restarts = None,
    loss: Annotated[str | None, typer.Option(help="cross-entropy, margin or dlr.")] = None,
    margin: Annotated[float | None, typer.Option(help="Stop at this lead in logits.")] = None,
    early_exit: Annotated[
        bool, typer.Option(help="Stop at success, or run every step for the highest loss.")
    ] = True,
    floats: Annotated[
        bool, typer.Option("--floats", help="Do not round to 8 bits, and save .npy files.")
    ] = False,
    preset: Annotated[str | None, typer.Option(help="For fool: default or published.")] = None,
    lr: Annotated[float | None, typer.Option(help="For fool: Adam's learning rate.")] = None,
    confidence: Annotated[
        float | None, typer.Option(help="For fool: stop at this probability.")
    ] = None,
) -> None:
    """Add noise that changes each image's class, and save files that still do when read back."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.runs.jobs.attack import ATTACKERS, AttackJob

    given: dict[str, Any] = {
        "eps": None if eps is None else shared.fraction("eps", eps),
        "step_size": None if step_size is None else shared.fraction("step-size", step_size),
        "norm": norm,
        "steps": steps,
        "restarts": restarts,
        "loss": loss,
        "margin": margin,
        "early_exit": early_exit,
        "preset": preset,
        "lr": lr,
        "confidence": confidence,
    }
    known = inspect.signature(ATTACKERS[method.value]).parameters
    shared.refuse_foreign_settings(method.value, given, known)
    files = FolderRun(data, run, source, seed)
    given |= {"target": files.target(target, is_label=True), "random_target": random_target}
    files.execute(AttackJob(files.model, method.value, seed, floats=floats, **given))
