"""Boxes, and the candidate box that a patch locator returns.

A box is (top, left, bottom, right) in pixels. It is half-open: it covers
`image[top:bottom, left:right]`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


class Candidate(NamedTuple):
    """The most likely place of a patch in one image.

    Attributes:
        box: (4,) where the patch is, if there is one.
        score: How much that place looks like a patch.
        stages: The locator's intermediate (H, W) maps in [0, 1], by name, for figures.
    """

    box: Array
    score: Array
    stages: dict[str, Array]


def box_masks(boxes: ArrayT, size: Sequence[int], xp: ModuleType = jnp) -> ArrayT:
    """Turn (..., 4) boxes into (..., H, W) boolean masks. `xp` is `jax.numpy` or `numpy`."""
    top, left, bottom, right = (boxes[..., side, None, None] for side in range(4))
    batch_axes = (1,) * (boxes.ndim - 1)
    rows = xp.arange(size[0]).reshape(*batch_axes, -1, 1)
    columns = xp.arange(size[1]).reshape(*batch_axes, 1, -1)
    return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)


def union_mask(boxes: ArrayT, size: Sequence[int], xp: ModuleType = jnp) -> ArrayT:
    """Turn (..., boxes, 4) boxes into (..., H, W) masks of the pixels that lie in any of them."""
    return xp.any(box_masks(boxes, size, xp), -3)


def peak(values: Array) -> tuple[Array, Array]:
    """Return the row and column of the largest entry of an (H, W) map."""
    row = values.max(1).argmax()
    return row, values[row].argmax()
