"""Two signs of a patch, whatever its shape: colour that is rough, and hues that are mixed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import peak
from jaxperturb.ops.filters import blur

# Detail well below this is rounding and noise.
_SMALLEST_DETAIL = 0.004
# Hues are compared over this many pixels, which JPEG's coarse colour still resolves.
_HUE_WINDOW = np.ones(9)
# The sides of the windows that find the seed and judge its surroundings, as shares of the image.
_CORE, _SURROUNDINGS = 21 / 224, 2 / 3
_LEAST_DROP = 0.2
# A row or column with fewer marked pixels ends the box.
_LEAST_MARKED = 4
# Grad-CAM is too coarse to rule any place out.
_CAM_FLOOR = 0.05


def log_roughness(planes: Array) -> Array:
    """Of (C, H, W): how far each pixel's colour, apart from brightness, is from its neighbours'."""
    colour = lax.optimization_barrier(planes - planes.mean(0, keepdims=True))
    detail = colour - jax.vmap(lambda plane: blur(plane, np.ones(3)))(colour)
    squares = jnp.square(detail).sum(0)
    return lax.optimization_barrier(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_DETAIL))


def log_mixture(planes: Array) -> Array:
    """Of (C, H, W): how much the colour varies along the direction in which it varies least.

    An edge or a natural texture goes back and forth between two colours, so it has little.
    """
    if len(planes) != 3:
        return jnp.full(planes.shape[1:], np.log(_SMALLEST_DETAIL), planes.dtype)
    red, green, blue = planes
    colour = jnp.stack([(red - blue) / 2**0.5, (2 * green - red - blue) / 6**0.5])
    local_mean = jax.vmap(lambda plane: blur(plane, _HUE_WINDOW))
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
    radius = max(1, int(_CORE * min(height, width) / 2))
    local = lax.optimization_barrier(blur(values, np.ones(2 * radius + 1)))
    row, column = peak(jnp.exp(local) * (cam + _CAM_FLOOR))
    rows, columns = (
        _within(count, at - _SURROUNDINGS * count / 2, at + _SURROUNDINGS * count / 2)
        for count, at in ((height, row), (width, column))
    )
    around = ((values * columns[None]).sum(1) * rows).sum() / (rows.sum() * columns.sum())
    level = local[row, column]
    threshold = level - ((level - around) / 2).clip(_LEAST_DROP, most_drop)
    marked = lax.optimization_barrier(jnp.float32(blur(values, np.ones(5)) > threshold))

    left, right = column - radius, column + radius + 1
    for _ in range(3):
        top, bottom = _run_around(marked @ _within(width, left, right) >= _LEAST_MARKED, row)
        left, right = _run_around(_within(height, top, bottom) @ marked >= _LEAST_MARKED, column)
    return Region(jnp.stack([top, left, bottom, right]), level, around, marked)
