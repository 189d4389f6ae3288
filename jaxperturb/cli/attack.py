"""`jaxperturb attack`."""

import inspect
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import numpy as np
import typer

from jaxperturb.attack.fool import PRESETS
from jaxperturb.classes import check_classes
from jaxperturb.cli import attack_options as shared
from jaxperturb.cli.common import (
    FitOption,
    Inputs,
    Out,
    Overwrite,
    Run,
    Seed,
    class_argument,
    refuse_foreign_settings,
)
from jaxperturb.cli.model_options import ModelOptions, with_model_options
from jaxperturb.io.attack_job import ATTACKERS, AttackJob
from jaxperturb.io.inputs import Input
from jaxperturb.presets import resolve

MethodChoice = StrEnum("MethodChoice", {name: name for name in ATTACKERS})  # type: ignore[misc]
_DEFAULT_METHOD = MethodChoice("pgd")


def _options(method: str, **given: Any) -> dict[str, Any]:
    """Every setting of the method, so that all are saved."""
    refuse_foreign_settings(method, given, inspect.signature(ATTACKERS[method]).parameters)
    options = shared.with_defaults(ATTACKERS[method], **given)
    return options | resolve(PRESETS, **options) if method == "fool" else options


@with_model_options
def attack(
    source: ModelOptions,
    inputs: Inputs,
    method: Annotated[MethodChoice, typer.Option(help="fool needs a target.")] = _DEFAULT_METHOD,
    eps: Annotated[
        str | None, typer.Option(help="The radius, with pixels from 0 to 1. By default 8/255.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="A class index or name to aim at.")] = None,
    random_target: Annotated[
        bool, typer.Option("--random-target", help="Aim each image at a random other class.")
    ] = False,
    labels: Annotated[
        str | None,
        typer.Option(
            help="The classes to leave: a table, or 'folders'. By default the predictions."
        ),
    ] = None,
    label_column: shared.LabelColumn = None,
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
    seed: Seed = 0,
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
    targeted = target is not None or random_target
    if (target is not None) + random_target + (labels is not None) > 1:
        raise ValueError("Give only one of --target, --random-target and --labels.")
    if method == "fool" and not targeted:
        raise ValueError("--method fool needs --target or --random-target.")
    options = _options(
        method.value,
        eps=None if eps is None else shared.fraction("eps", eps),
        step_size=None if step_size is None else shared.fraction("step-size", step_size),
        norm=norm,
        steps=steps,
        restarts=restarts,
        loss=loss,
        margin=margin,
        early_exit=early_exit,
        preset=preset,
        lr=lr,
        confidence=confidence,
    )
    run = Run("attack", inputs, out, overwrite)
    model = source.load()
    count = model.class_count()
    if labels:
        run.inputs = shared.labelled(run.inputs, model, labels, label_column)

    def classes(predictions: np.ndarray, items: Sequence[Input]) -> np.ndarray:
        if random_target:
            offsets = [np.random.default_rng([seed, item.id]).integers(1, count) for item in items]
            return (predictions + offsets) % count
        if target is not None:
            return check_classes(
                "--target", class_argument(target), len(items), count, model.class_names
            )
        return np.array([item.label for item in items]) if labels else predictions

    settings = {
        "command": "attack",
        "method": method.value,
        "targeted": targeted,
        "target": target,
        "labels": labels,
        "label_column": label_column,
        "floats": floats,
        "seed": seed,
        **options,
        "model": source.describe(),
    }
    options |= {"key": seed} | ({} if method == "fool" else {"targeted": targeted})
    run.execute(AttackJob(model, settings, options, classes), model, fit)
