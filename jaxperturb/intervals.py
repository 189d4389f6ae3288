"""95% intervals of means and medians. SciPy is imported late, as it takes a tenth of a second."""

from math import nan, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Interval(NamedTuple):
    """An estimate from `size` values, and the ends of its 95% interval. Too few give NaN."""

    value: float
    low: float
    high: float
    size: int


def _numbers(values: ArrayLike) -> np.ndarray:
    array = np.ravel(np.asarray(values, float))
    return array[~np.isnan(array)]


def mean_interval(values: ArrayLike) -> Interval:
    """The mean with Student's t interval. NaN is left out."""
    numbers = _numbers(values)
    count, mean = len(numbers), float(numbers.mean()) if len(numbers) else nan
    if count < 2:
        return Interval(mean, nan, nan, count)
    from scipy.special import stdtrit

    half = float(stdtrit(count - 1, 0.975) * numbers.std(ddof=1)) / sqrt(count)
    return Interval(mean, mean - half, mean + half, count)


def median_interval(values: ArrayLike) -> Interval:
    """The median, and the order statistics that enclose it with at least 95%. NaN is left out."""
    from scipy.special import bdtr

    ordered = np.sort(_numbers(values)).tolist()
    count, median = len(ordered), float(np.median(ordered)) if ordered else nan
    outside = int((bdtr(np.arange(count), count, 0.5) <= 0.025).sum())
    if not outside:
        return Interval(median, nan, nan, count)
    return Interval(median, ordered[outside - 1], ordered[-outside], count)
