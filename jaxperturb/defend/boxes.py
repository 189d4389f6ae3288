"""Boxes as (top, left, bottom, right), half-open, and what a locator returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class Candidate(NamedTuple):
    """Where a patch is, if there is one; how much it looks like one; and (H, W) maps in [0, 1]."""

    box: Array
    score: Array
    stages: dict[str, Array]


def inside(boxes: Any, size: Sequence[int], xp: Any = jnp) -> Any:
    """(..., H, W) booleans for (..., 4) boxes."""
    top, left, bottom, right = (boxes[..., side, None, None] for side in range(4))
    rows = xp.arange(size[0]).reshape(*[1] * (top.ndim - 2), -1, 1)
    columns = xp.arange(size[1]).reshape(*[1] * (top.ndim - 2), 1, -1)
    return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)


def peak(values: Array) -> tuple[Array, ...]:
    """The row and column of the largest entry."""
    row = values.max(1).argmax()
    return row, values[row].argmax()
