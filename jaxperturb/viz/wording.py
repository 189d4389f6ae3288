"""Numbers as a summary states them: with their counts and 95% intervals, and as users type them."""

from collections.abc import Sequence
from math import sqrt

_Z = 1.959964  # the normal distribution's 97.5th percentile
NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}


def wilson_interval(hits: int, total: int) -> tuple[float, float]:
    """The 95% interval of a rate (Wilson, 1927), which holds near 0 and 1 too."""
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    half = _Z * sqrt(hits * (total - hits) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0, centre - half), min(1, centre + half)


def percent(hits: int, total: int) -> str:
    """Such as "24.0% (95% interval 14.3 to 37.4%)"."""
    if not total:
        return "no rate"
    low, high = wilson_interval(hits, total)
    return f"{hits / total:.1%} (95% interval {100 * low:.1f} to {high:.1%})"


def rate_cell(hits: int, total: int) -> str:
    """The same for a table whose heading names the interval: "12/50, 24.0% (14.3 to 37.4%)"."""
    return f"{hits:,}/{total:,}, {percent(hits, total).replace('95% interval ', '')}"


def rate(hits: int, total: int, whole: str) -> str:
    """Such as "12 of 50 images: 24.0% (95% interval 14.3 to 37.4%)", where `whole` is "images"."""
    counts = f"{hits:,} of {total:,} {whole}"
    return f"{counts}: {percent(hits, total)}" if total else counts


def mean_cell(values: Sequence[float]) -> str:
    """The mean and half of its 95% t interval, and the count: "0.52 ± 0.04 (n = 100)"."""
    if len(values) < 2:
        return f"{values[0]:.3g} (n = 1)" if values else ""
    from jaxperturb.intervals import mean_interval  # which imports NumPy, and --help must not

    mean, _, high, count = mean_interval(values)
    return f"{mean:.3g} ± {high - mean:.2g} (n = {count:,})"


def as_typed(value: object) -> str:
    """A setting as the user wrote it. From Python, 0.0078431 is recognised as 2/255."""
    if not isinstance(value, float):
        return str(value)
    if text := getattr(value, "text", None):
        return text

    def is_short(number: float) -> bool:
        return abs(number - float(f"{number:.3g}")) <= 1e-6 * abs(number)

    if is_short(255 * value) and not is_short(value):
        return f"{255 * value:.3g}/255"
    return f"{value:.6g}"


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """A table's rows as lines for a terminal."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
