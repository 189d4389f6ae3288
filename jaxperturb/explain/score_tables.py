"""Tables of several methods' scores on the same images, with 95% intervals."""

from collections.abc import Mapping, Sequence
from math import isnan
from typing import TypeAlias

import numpy as np

from jaxperturb.intervals import Interval, mean_interval, median_interval

# By method and then by score, a value for each image. NaN stands for none.
Values: TypeAlias = Mapping[str, Mapping[str, np.ndarray]]
LIKENESS = "random_weights"


def interval_of(score: str, values: np.ndarray) -> Interval:
    """Conciseness divides by a probability, so a few unsure images would swamp its mean."""
    return median_interval(values) if score.startswith("conciseness") else mean_interval(values)


def _cell(score: str, values: np.ndarray, sign: str = "") -> str:
    value, low, high, count = interval_of(score, values)
    if not count:
        return ""
    if score.startswith("conciseness"):
        ends = "" if isnan(low) else f" ({low:{sign}.3g} to {high:{sign}.3g})"
        return f"{value:{sign}.3g}{ends}"
    return f"{value:{sign}.3f}" + ("" if isnan(low) else f" ± {high - value:.3f}")


def score_rows(
    values: Values, scores: Sequence[str] | None = None, reference: str | None = None
) -> list[list[str]]:
    """The headings, and a row for each method. With a `reference`, of paired differences from it.

    A score that no method has is left out.
    """
    if reference is not None:
        values = {
            f"{name} − {reference}": {s: own[s] - values[reference][s] for s in own}
            for name, own in values.items()
            if name != reference
        }
    sign = "" if reference is None else "+"
    scores = scores or list(next(iter(values.values())))
    columns = {s: [_cell(s, own[s], sign) for own in values.values()] for s in scores}
    columns = {"method": list(values)} | {s: cells for s, cells in columns.items() if any(cells)}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also lines up as plain text."""
    escapes = {ord(mark): f"\\{mark}" for mark in "\\|<[`*"} | {ord("\n"): " "}
    cells = [[cell.translate(escapes) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
