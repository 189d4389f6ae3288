"""The options that `attack` and `evaluate` share."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.classifier import Classifier
from jaxperturb.io.inputs import Input
from jaxperturb.io.labels import Classes, labels_from_folders, labels_from_table

FOLDERS = "folders"

Norm = Annotated[str | None, typer.Option(help="linf (the default) or l2.")]
Steps = Annotated[int | None, typer.Option(help="Updates in each attempt: 40 for PGD, else 100.")]
StepSize = Annotated[
    str | None, typer.Option(help="PGD's constant step. By default it falls from eps toward 0.")
]
Restarts = Annotated[int | None, typer.Option(help="Random starts, by default 1.")]
LabelColumn = Annotated[str | None, typer.Option(help="The heading of the table's label column.")]


def fraction(option: str, text: str) -> float:
    """A number such as 0.03, or a quotient such as 8/255."""
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"--{option} takes a number such as 0.03 or 8/255, not {text!r}."
        ) from None


def fractions(option: str, texts: Sequence[str]) -> list[float]:
    return [fraction(option, part) for text in texts for part in text.split(",")]


def with_defaults(function: Callable[..., Any], **given: Any) -> dict[str, Any]:
    """The given keywords, with the function's own default for each None, so that all are saved."""
    parameters = inspect.signature(function).parameters
    return {
        name: parameters[name].default if value is None else value
        for name, value in given.items()
        if name in parameters
    }


def _wordnet_ids(class_count: int) -> Sequence[str]:
    from torch_bridge.datasets import wordnet_ids  # takes seconds, so not before it is needed

    return wordnet_ids(class_count)


def labelled(
    inputs: Sequence[Input], model: Classifier, labels: str, column: str | None
) -> list[Input]:
    """The inputs with their labels, from the table at `labels`, or from their folders."""
    classes = Classes(model.class_count(), model.class_names, _wordnet_ids)
    if labels == FOLDERS:
        found = labels_from_folders(inputs, classes)
    else:
        found = labels_from_table(Path(labels), inputs, classes, column)
    return [item._replace(label=label) for item, label in zip(inputs, found, strict=True)]
