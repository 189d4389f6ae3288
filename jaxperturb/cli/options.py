"""What the commands' options share. Nothing here imports JAX, so that --help is quick."""

import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]

Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds all noise.")]
Norm = Annotated[str | None, typer.Option(help="linf (the default) or l2.")]
Steps = Annotated[int | None, typer.Option(help="Updates in each attempt: 40 for PGD, else 100.")]
StepSize = Annotated[
    str | None, typer.Option(help="PGD's constant step. By default it falls from eps toward 0.")
]
Restarts = Annotated[int | None, typer.Option(help="Random starts, by default 1.")]
WithScores = Annotated[
    bool, typer.Option("--scores", help="Add insertion, deletion and other scores to the table.")
]
Boxes = Annotated[
    Path | None,
    typer.Option(help="Also score pointing, from a JSON file of each image's object boxes."),
]


def with_groups(**groups: type) -> Callable[[Command], Command]:
    """Show the fields of each dataclass as options, and pass it on under its keyword."""
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            for name, group in groups.items():
                arguments[name] = group(**{field: arguments.pop(field) for field in fields[name]})
            command(**arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        shared = [parameter for group in fields.values() for parameter in group.values()]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


class _Typed(float):
    """A number that remembers how it was written, so that summaries can repeat that."""

    text: str


def fraction(option: str, text: str) -> float:
    """A number such as 0.03, or a quotient such as 8/255."""
    top, slash, bottom = text.partition("/")
    try:
        number = _Typed(float(top) / float(bottom if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"--{option} takes a number such as 0.03 or 8/255, not {text!r}."
        ) from None
    number.text = text.strip()
    return number


def fractions(option: str, texts: Sequence[str]) -> list[float]:
    return [fraction(option, part) for text in texts for part in text.split(",")]


def parse_numbers(option: str, text: str, kind: type, example: str) -> list[Any]:
    try:
        return [kind(part) for part in text.lower().replace("x", " ").replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"--{option} takes numbers, such as {example}, not {text!r}.") from None


def parse_shape(text: str) -> list[int]:
    sizes = parse_numbers("input-shape", text, int, "224 or 320x224")
    return sizes * 2 if len(sizes) == 1 else sizes


def refuse_foreign_settings(method: str, given: Mapping[str, Any], known: Container[str]) -> None:
    for name in (name for name, value in given.items() if value is not None and name not in known):
        raise ValueError(f"--{name.replace('_', '-')} is not a setting of --method {method}.")
