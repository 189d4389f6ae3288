"""`jaxperturb sweep`."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from jaxperturb.cli import attack_options as shared
from jaxperturb.cli.common import (
    FitOption,
    Inputs,
    Out,
    Overwrite,
    Run,
    class_argument,
    refuse_foreign_settings,
)
from jaxperturb.cli.explain import Boxes, WithScores, box_file
from jaxperturb.cli.model_options import ModelOptions, with_model_options
from jaxperturb.defend.removal import remove_patch
from jaxperturb.explain.scores import score_maps
from jaxperturb.io.attack_job import ATTACKERS
from jaxperturb.io.explain_job import EXPLAINERS
from jaxperturb.io.inputs import Input
from jaxperturb.io.sweep_job import SweepJob

_METHODS: dict[str, Callable[..., Any]] = {
    **{name: explainer.function for name, explainer in EXPLAINERS.items()},
    **ATTACKERS,
    "defend": remove_patch,
}
MethodChoice = StrEnum("MethodChoice", {name: name for name in _METHODS})  # type: ignore[misc]
_NOT_SETTINGS = {"key", "ids", "progress", "inpainter", "targeted"}


def _value(text: str) -> Any:
    for parse in (int, partial(shared.fraction, "set")):
        with suppress(ValueError):
            return parse(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_settings(texts: Sequence[str]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        if not values:
            raise ValueError(f"--set takes NAME=VALUE or NAME=VALUE,VALUE,..., not {text!r}.")
        parsed = [_value(value.strip()) for value in values.split(",")]
        found.setdefault(name.replace("-", "_"), []).extend(parsed)
    return found


@with_model_options
def sweep(
    source: ModelOptions,
    inputs: Inputs,
    method: Annotated[MethodChoice, typer.Option(help="An explainer, an attack, or defend.")],
    settings: Annotated[
        list[str], typer.Option("--set", help="Such as l1=1,2,4 or eps=1/255,2/255. Repeat it.")
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Run with this many seeds, from 0.")] = 1,
    target: Annotated[str | None, typer.Option(help="A class to explain, or to aim at.")] = None,
    labels: Annotated[
        str | None, typer.Option(help="Classes to explain, or to leave: a table, or 'folders'.")
    ] = None,
    label_column: shared.LabelColumn = None,
    scores: WithScores = False,
    boxes: Boxes = None,
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
) -> None:
    """Run a method for every combination of settings, into one table and a contact sheet."""
    function, given = _METHODS[method.value], _parse_settings(settings)
    parameters = inspect.signature(function).parameters
    known = {name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY} - _NOT_SETTINGS
    refuse_foreign_settings(method.value, given, known)
    if target is not None and labels:
        raise ValueError("Give only one of --target and --labels.")
    if method == "fool" and target is None:
        raise ValueError("--method fool needs --target.")
    if method == "defend":
        refuse_foreign_settings(method.value, {"target": target, "labels": labels}, ())
    if (scores or boxes) and method.value not in EXPLAINERS:
        raise ValueError("--scores and --boxes are for explanations.")
    run = Run("sweep", inputs, out, overwrite)
    objects = box_file(boxes, run.inputs, fit)
    model = source.load()
    if labels:
        run.inputs = shared.labelled(run.inputs, model, labels, label_column)
    aims = {"targeted": True} if target is not None and "targeted" in parameters else {}

    def arguments(items: Sequence[Input]) -> dict[str, Any]:
        score = partial(score_maps, boxes=objects.fitted(items, model) if objects else None)
        return {
            "classes": [item.label for item in items] if labels else class_argument(target),
            "grid": {name: values for name, values in given.items() if len(values) > 1},
            "seeds": range(seeds),
            "score": score if scores or boxes else None,
            **{name: values[0] for name, values in given.items() if len(values) == 1},
            **aims,
        }

    record = {
        "command": "sweep",
        "method": method.value,
        "set": given,
        "seeds": seeds,
        "target": target,
        "labels": labels,
        "label_column": label_column,
        "boxes": boxes and str(boxes),
        "model": source.describe(),
    }
    run.execute(SweepJob(model, record, function, arguments), model, fit)
