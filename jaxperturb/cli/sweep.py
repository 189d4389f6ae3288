"""`jaxperturb sweep`."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from jaxperturb.cli import attack, explain
from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions

_METHODS = *explain.METHODS, *attack.METHODS, "defend"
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
        parsed = [value.strip() for value in values.split(",")]
        if name != "layer":  # whose names may look like numbers
            parsed = list(map(_value, parsed))
        found.setdefault(name.replace("-", "_"), []).extend(parsed)
    return found


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def sweep(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method: Annotated[MethodChoice, typer.Option(help="An explainer, an attack, or defend.")],
    settings: Annotated[
        list[str], typer.Option("--set", help="Such as l1=1,2,4 or eps=1/255,2/255. Repeat it.")
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Run with this many seeds, from 0.")] = 1,
    target: Annotated[str | None, typer.Option(help="A class to explain, or to aim at.")] = None,
    scores: shared.WithScores = False,
    boxes: shared.Boxes = None,
) -> None:
    """Run a method for every combination of settings, into one table and a contact sheet."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.runs.jobs.sweep import SWEPT, SweepJob

    given, parameters = _parse_settings(settings), inspect.signature(SWEPT[method]).parameters
    known = {name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY} - _NOT_SETTINGS
    shared.refuse_foreign_settings(method.value, given, known)
    if method == "fool" and target is None:
        raise ValueError("--method fool needs --target.")
    if method == "defend":
        shared.refuse_foreign_settings(method.value, {"target": target}, ())
    if (scores or boxes) and method.value not in explain.METHODS:
        raise ValueError("--scores and --boxes are for explanations.")
    files = FolderRun(data, run, source)
    goal = files.target(target, is_label=method.value in attack.METHODS)
    files.execute(
        SweepJob(files.model, method.value, given, seeds, goal, scores, files.boxes(boxes))
    )
