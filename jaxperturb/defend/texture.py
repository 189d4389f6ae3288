"""The second sign of a patch, whatever its shape: colour that changes from pixel to pixel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import peak
from jaxperturb.ops.filters import blur

_SMALLEST_ROUGHNESS = 0.004
# The sides of the windows that find the seed and judge its surroundings, as shares of the image.
_CORE, _SURROUNDINGS = 21 / 224, 2 / 3
# The threshold lies halfway from the seed's log roughness to its surroundings', within these.
_LEAST_DROP, _MOST_DROP = 0.2, 0.9
# A row or column with fewer marked pixels ends the box.
_LEAST_MARKED = 4
# Grad-CAM is too coarse to rule any place out.
_CAM_FLOOR = 0.05


def log_roughness(planes: Array) -> Array:
    """Of (C, H, W): how far each pixel's colour, apart from brightness, is from its neighbours'."""
    colour = lax.optimization_barrier(planes - planes.mean(0, keepdims=True))
    detail = colour - jax.vmap(lambda plane: blur(plane, np.ones(3)))(colour)
    squares = jnp.square(detail).sum(0)
    return lax.optimization_barrier(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_ROUGHNESS))


def _run_around(is_kept: Array, seed: Array) -> tuple[Array, Array]:
    """The half-open run of kept lines that holds `seed`."""
    lines = jnp.arange(len(is_kept))
    first = jnp.where(~is_kept & (lines < seed), lines + 1, 0).max()
    return first, jnp.where(~is_kept & (lines > seed), lines, len(lines)).min()


def _within(count: int, first: Array, end: Array) -> Array:
    return ((first <= jnp.arange(count)) & (jnp.arange(count) < end)).astype(jnp.float32)


def rough_region(roughness: Array, cam: Array) -> tuple[Array, Array, Array, Array]:
    """The roughest region that Grad-CAM backs.

    Returns its box, its log roughness, that of its surroundings, and the marked pixels.
    """
    height, width = roughness.shape
    radius = max(1, int(_CORE * min(height, width) / 2))
    local = lax.optimization_barrier(blur(roughness, np.ones(2 * radius + 1)))
    row, column = peak(jnp.exp(local) * (cam + _CAM_FLOOR))
    rows, columns = (
        _within(count, at - _SURROUNDINGS * count / 2, at + _SURROUNDINGS * count / 2)
        for count, at in ((height, row), (width, column))
    )
    around = ((roughness * columns[None]).sum(1) * rows).sum() / (rows.sum() * columns.sum())
    level = local[row, column]
    threshold = level - ((level - around) / 2).clip(_LEAST_DROP, _MOST_DROP)
    marked = lax.optimization_barrier(jnp.float32(blur(roughness, np.ones(5)) > threshold))

    left, right = column - radius, column + radius + 1
    for _ in range(3):
        top, bottom = _run_around(marked @ _within(width, left, right) >= _LEAST_MARKED, row)
        left, right = _run_around(_within(height, top, bottom) @ marked >= _LEAST_MARKED, column)
    return jnp.stack([top, left, bottom, right]), level, around, marked
