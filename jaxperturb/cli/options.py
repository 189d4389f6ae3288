"""Options that several commands have, and their parsers. Nothing here imports JAX."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

import typer

Command: TypeAlias = Callable[..., None]
Number = TypeVar("Number", int, float)
# A command's parameter of this name is no option. `MethodCommand` fills it in.
METHOD_SETTINGS = "method_settings"

Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds all noise.")]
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
        def wrapper(**arguments: object) -> None:
            for name, group in groups.items():
                arguments[name] = group(**{field: arguments.pop(field) for field in fields[name]})
            command(**arguments)

        declared = inspect.signature(command).parameters.values()
        plain = [p for p in declared if p.name not in (*groups, METHOD_SETTINGS)]
        grouped = [parameter for group in fields.values() for parameter in group.values()]
        return with_parameters(wrapper, [*plain, *grouped])

    return decorate


def with_parameters(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Give a function the signature from which Typer is to make its options."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return command


class _Typed(float):
    """A number that remembers how it was written, so that summaries can repeat that."""

    text: str


def fraction(option: str, text: str) -> float:
    """Parse a number such as 0.03, or a quotient such as 8/255."""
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
    """Parse the values of an option that may be repeated, and may list several with commas."""
    return [fraction(option, part) for text in texts for part in text.split(",")]


def split_numbers(text: str) -> list[str]:
    """Split "1,2", "1 2" or "1x2" into its numbers."""
    return text.lower().replace("x", " ").replace(",", " ").split()


def parse_numbers(option: str, text: str, kind: type[Number], example: str) -> list[Number]:
    try:
        return [kind(part) for part in split_numbers(text)]
    except ValueError:
        raise ValueError(f"--{option} takes numbers, such as {example}, not {text!r}.") from None


def parse_shape(text: str) -> list[int]:
    """Parse --input-shape. One number is the side of a square."""
    sizes = parse_numbers("input-shape", text, int, "224 or 320x224")
    return sizes * 2 if len(sizes) == 1 else sizes
