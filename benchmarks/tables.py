"""Markdown tables."""

from collections.abc import Iterable, Sequence


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown(header, rows), flush=True)
