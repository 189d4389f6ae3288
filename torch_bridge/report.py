"""A table of measured errors beside their tolerances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Results = dict[str, np.ndarray]
# Rounding flips some units of a deep ReLU network, which moves its gradient by up to about 1%. No
# tolerance goes beyond this, so a gradient that is 5% off always fails.
LOOSEST_GRADIENT_TOLERANCE = 0.025


class Check(NamedTuple):
    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return bool(self.error <= self.tolerance)  # NaN fails


def _relative(difference: Any, scale: Any) -> float:
    """Two arrays of zeros agree."""
    return 0.0 if difference == 0 else float(difference) / (float(scale) or np.finfo("f").tiny)


def largest_error(actual: Any, expected: np.ndarray) -> float:
    """The largest difference, over the largest finite entry. Equal infinities agree."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    if actual.shape != expected.shape:
        return np.inf
    differs = actual != expected
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return _relative(np.abs(actual[differs] - expected[differs]).max(initial=0), scale)


def image_errors(actual: Any, expected: Any) -> list[float]:
    """Each image's relative L2 error."""
    pairs = zip(np.asarray(actual, np.float64), np.asarray(expected, np.float64), strict=True)
    return [_relative(np.linalg.norm(a - e), np.linalg.norm(e)) for a, e in pairs]


def typical_error(actual: Any, expected: Any) -> float:
    """A fault moves every image's gradient. A ReLU that rounds across 0 moves only one image's."""
    return float(np.median(image_errors(actual, expected)))


def table(checks: Sequence[Check]) -> str:
    width = max(len(check.name) for check in checks)
    rows = [
        f"{c.name:{width}}  {c.error:9.1e}  {c.tolerance:9.1e}  {'ok' if c.ok else 'MISMATCH'}"
        for c in checks
    ]
    return "\n".join([f"{'check':{width}}  {'error':>9}  {'tolerance':>9}", *rows])
