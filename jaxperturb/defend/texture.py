"""Two signs of a patch, whatever its shape: colour that is rough, and hues that are mixed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import peak
from jaxperturb.ops.filters import blur

# Detail well below this is rounding and noise.
_SMALLEST_DETAIL = 0.004
# Hues are compared over this many pixels, which JPEG's coarse colour still resolves, and a map is
# smoothed over this many before its threshold. A small image gets narrower windows.
_HUE_WINDOW, _SMOOTHING = 9, 5
# The sides of the windows that find the seed and judge its surroundings, as shares of the image.
_CORE, _SURROUNDINGS = 21 / 224, 2 / 3
_GREY_DETAIL = 0.6
# At least this fraction of a drawing is perfectly flat.
_FLAT_IN_DRAWING = 0.25
_LEAST_DROP = 0.2
# A row or column with fewer marked pixels ends the box.
_LEAST_MARKED = 4
# Grad-CAM is too coarse to rule any place out.
_CAM_FLOOR = 0.05


def _window(side: int, image_size: Sequence[int]) -> np.ndarray:
    """Equal weights, on an odd number of pixels and at most about an eighth of the image."""
    return np.ones(min(side, max(3, min(image_size) // 16 * 2 - 1)))


def log_roughness(planes: Array) -> Array:
    """Of (C, H, W): how far each pixel's colour, apart from brightness, is from its neighbours'.

    A grey image has only brightness, whose detail counts for less, as photographs have much of it.
    In a grey drawing, such as a digit, every stroke is as rough as a patch, so nothing counts.
    """
    colour = planes - planes.mean(0, keepdims=True) if len(planes) > 1 else _GREY_DETAIL * planes
    colour = lax.optimization_barrier(colour)
    detail = colour - jax.vmap(lambda plane: blur(plane, np.ones(3)))(colour)
    squares = jnp.square(detail).sum(0)
    if len(planes) == 1:
        squares *= jnp.mean(squares < 1e-10) < _FLAT_IN_DRAWING
    return lax.optimization_barrier(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_DETAIL))


def log_mixture(planes: Array) -> Array:
    """Of (C, H, W): how much the colour varies along the direction in which it varies least.

    An edge or a natural texture goes back and forth between two colours, so it has little.
    """
    if len(planes) != 3:
        return jnp.full(planes.shape[1:], np.log(_SMALLEST_DETAIL), planes.dtype)
    red, green, blue = planes
    colour = jnp.stack([(red - blue) / 2**0.5, (2 * green - red - blue) / 6**0.5])
    local_mean = jax.vmap(lambda plane: blur(plane, _window(_HUE_WINDOW, plane.shape)))
    a, b = lax.optimization_barrier(colour - local_mean(colour))
    aa, bb, ab = lax.optimization_barrier(local_mean(jnp.stack([a * a, b * b, a * b])))
    least = (aa + bb) / 2 - jnp.sqrt(jnp.square(aa - bb) / 4 + ab * ab + 1e-12)
    return lax.optimization_barrier(jnp.log(jnp.sqrt(least.clip(1e-12)) + _SMALLEST_DETAIL))


class Region(NamedTuple):
    """A box; a map's value at its core and in its surroundings; and the pixels that are marked."""

    box: Array
    level: Array
    around: Array
    marked: Array


def _run_around(is_kept: Array, seed: Array) -> tuple[Array, Array]:
    """The half-open run of kept lines that holds `seed`."""
    lines = jnp.arange(len(is_kept))
    first = jnp.where(~is_kept & (lines < seed), lines + 1, 0).max()
    return first, jnp.where(~is_kept & (lines > seed), lines, len(lines)).min()


def _within(count: int, first: Array, end: Array) -> Array:
    return ((first <= jnp.arange(count)) & (jnp.arange(count) < end)).astype(jnp.float32)


def strongest_region(values: Array, most_drop: Any, cam: Array) -> Region:
    """Where a map of logarithms is highest, among the places that Grad-CAM backs.

    The threshold lies halfway down to the surroundings, but at most `most_drop` below the core.
    """
    height, width = values.shape
    radius = max(2, int(_CORE * min(height, width) / 2))
    local = lax.optimization_barrier(blur(values, np.ones(2 * radius + 1)))
    row, column = peak(jnp.exp(local) * (cam + _CAM_FLOOR))
    rows, columns = (
        _within(count, at - _SURROUNDINGS * count / 2, at + _SURROUNDINGS * count / 2)
        for count, at in ((height, row), (width, column))
    )
    around = ((values * columns[None]).sum(1) * rows).sum() / (rows.sum() * columns.sum())
    level = local[row, column]
    threshold = level - ((level - around) / 2).clip(_LEAST_DROP, most_drop)
    marked = lax.optimization_barrier(
        jnp.float32(blur(values, _window(_SMOOTHING, values.shape)) > threshold)
    )

    least = min(_LEAST_MARKED, radius)
    left, right = column - radius, column + radius + 1
    for _ in range(3):
        top, bottom = _run_around(marked @ _within(width, left, right) >= least, row)
        left, right = _run_around(_within(height, top, bottom) @ marked >= least, column)
    return Region(jnp.stack([top, left, bottom, right]), level, around, marked)
