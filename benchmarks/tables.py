"""Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(markdown(header, rows), flush=True)
