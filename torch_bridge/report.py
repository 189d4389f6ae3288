"""Measures of the error between two results, and a table of errors beside their tolerances."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# What one run of a method gives, by name: for example "loss", "gradient" and "mask".
Results = dict[str, np.ndarray]
# Rounding flips some units of a deep ReLU network, which moves its gradient by up to about 1%. No
# tolerance goes beyond this, so a gradient that is 5% off always fails.
LOOSEST_GRADIENT_TOLERANCE = 0.025


class Check(NamedTuple):
    """One measured error, and the largest error that passes."""

    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether the error is within the tolerance. An error of NaN is not."""
        return bool(self.error <= self.tolerance)


def _relative(difference: float, scale: float) -> float:
    """Return difference / scale, defined so that two arrays of zeros agree."""
    if difference == 0:
        return 0.0
    return difference / (scale or float(np.finfo(np.float32).tiny))


def largest_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return the largest difference, divided by the largest finite entry of `expected`.

    Equal infinities agree. Arrays of different shapes have an infinite error.
    """
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    if actual.shape != expected.shape:
        return np.inf
    differs = actual != expected
    difference = np.abs(actual[differs] - expected[differs]).max(initial=0)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return _relative(float(difference), float(scale))


def image_errors(actual: ArrayLike, expected: ArrayLike) -> list[float]:
    """Return the relative L2 error of each image in a batch."""
    pairs = zip(np.asarray(actual, np.float64), np.asarray(expected, np.float64), strict=True)
    return [
        _relative(float(np.linalg.norm(image - truth)), float(np.linalg.norm(truth)))
        for image, truth in pairs
    ]


def typical_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return the median of the images' relative L2 errors.

    The median suits gradients: a real fault changes the gradient of every image, whereas a ReLU
    input that rounds to the other side of 0 changes that of only one.
    """
    return float(np.median(image_errors(actual, expected)))


def table(checks: Sequence[Check]) -> str:
    """Format checks as plain text, one on each line."""
    width = max(len(check.name) for check in checks)
    lines = [f"{'check':{width}}  {'error':>9}  {'tolerance':>9}"]
    for check in checks:
        verdict = "ok" if check.ok else "MISMATCH"
        lines.append(f"{check.name:{width}}  {check.error:9.1e}  {check.tolerance:9.1e}  {verdict}")
    return "\n".join(lines)
