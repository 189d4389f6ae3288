"""The texture cues, which find a patch of any shape: rough colour, and mixed hues."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.defend.boxes import peak
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.filters import blur

# Detail well below this is rounding and noise.
_SMALLEST_DETAIL = 0.004
# Photographs have much detail in their brightness, so in a grey image it counts for less.
_GREY_WEIGHT = 0.6
# A grey image is taken for a drawing if at least this fraction of it is perfectly flat.
_FLAT_IN_DRAWING = 0.25
# Hues are compared over this many pixels, which JPEG's coarse colour still resolves.
_HUE_WINDOW = 9
# Photographs are about this sharp or sharper. Blur lowers a patch's texture as this power of the
# sharpness, and is made up for by at most this factor.
_USUAL_SHARPNESS, _BLUR_EXPONENT, _MAX_ALLOWANCE = 1.2, 2.5, 2.6

# The sides of two windows, as fractions of the image's side. The first finds the core of a patch,
# and the second measures its surroundings.
_CORE_WINDOW = 21 / 224
_SURROUNDINGS_WINDOW = 2 / 3
# A map is smoothed over this many pixels before it is thresholded.
_SMOOTHING_WINDOW = 5
# The threshold lies at least this far below the map's value at the core.
_MIN_DROP = 0.2
# The box ends at a row or column with fewer marked pixels than this.
_MIN_MARKED = 4
# How many times the box's rows, and then its columns, are fitted to the marked pixels.
_FITTING_ROUNDS = 3


def _box_filter(side: int, image_size: Sequence[int]) -> np.ndarray:
    """Return equal weights for an odd `side`, narrowed to about an eighth of a small image."""
    return np.ones(min(side, max(3, min(image_size) // 16 * 2 - 1)))


def log_roughness(planes: Array) -> Array:
    """Map how far each pixel's colour is from its neighbours' in a (C, H, W) image, as a logarithm.

    Brightness is left out, except in a grey image, which has nothing else. In a grey drawing, such
    as a digit, every stroke is as rough as a patch, so the map is flat.
    """
    is_grey = len(planes) == 1
    colour = _GREY_WEIGHT * planes if is_grey else planes - planes.mean(0, keepdims=True)
    colour = materialize(colour)
    detail = colour - jax.vmap(lambda plane: blur(plane, np.ones(3)))(colour)
    squares = jnp.square(detail).sum(0)
    if is_grey:
        is_photograph = jnp.mean(squares < 1e-10) < _FLAT_IN_DRAWING
        squares *= is_photograph
    return materialize(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_DETAIL))


def log_mixture(planes: Array) -> Array:
    """Map how mixed the hues are around each pixel of a (C, H, W) image, as a logarithm.

    This is the local standard deviation of the colour, along the direction in which it varies
    least. An edge or a natural texture goes back and forth between two colours, so it has little.
    An image that is not RGB gets a flat map.
    """
    if len(planes) != 3:
        return jnp.full(planes.shape[1:], np.log(_SMALLEST_DETAIL), planes.dtype)
    red, green, blue = planes
    # Two orthonormal colour axes, both at right angles to brightness.
    colour = jnp.stack([(red - blue) / 2**0.5, (2 * green - red - blue) / 6**0.5])
    local_mean = jax.vmap(lambda plane: blur(plane, _box_filter(_HUE_WINDOW, plane.shape)))
    a, b = materialize(colour - local_mean(colour))
    # The local covariance matrix [[aa, ab], [ab, bb]], and its smaller eigenvalue.
    aa, bb, ab = materialize(local_mean(jnp.stack([a * a, b * b, a * b])))
    least_variance = (aa + bb) / 2 - jnp.sqrt(jnp.square(aa - bb) / 4 + ab * ab + 1e-12)
    return materialize(jnp.log(jnp.sqrt(least_variance.clip(1e-12)) + _SMALLEST_DETAIL))


def blur_allowance(planes: Array) -> Array:
    """Return the factor by which a (C, H, W) image's blur has lowered its textures, from 1 up.

    The sharpness is the mean second difference of the brightness over its mean first difference.
    """
    steps = materialize(jnp.diff(planes.mean(0), axis=0))
    sharpness = (abs(jnp.diff(steps, axis=0)).mean() + 1e-9) / (abs(steps).mean() + 1e-9)
    return jnp.clip((_USUAL_SHARPNESS / sharpness) ** _BLUR_EXPONENT, 1, _MAX_ALLOWANCE)


class Region(NamedTuple):
    """Where a texture map is strongest.

    Attributes:
        box: (4,) the region's box.
        level: The map's mean at the region's core.
        surroundings: Its mean in a large window around the core.
        marked: (H, W), 1 where the smoothed map is above the threshold and 0 elsewhere.
    """

    box: Array
    level: Array
    surroundings: Array
    marked: Array


def _interval_around(is_kept: Array, seed: Array) -> tuple[Array, Array]:
    """Return the start and end of the unbroken stretch of kept rows or columns around `seed`."""
    lines = jnp.arange(len(is_kept))
    start = jnp.where(~is_kept & (lines < seed), lines + 1, 0).max()
    end = jnp.where(~is_kept & (lines > seed), lines, len(lines)).min()
    return start, end


def _interval_mask(length: int, start: Array, end: Array) -> Array:
    """Return a vector with 1 from `start` up to `end`, and 0 elsewhere."""
    return ((start <= jnp.arange(length)) & (jnp.arange(length) < end)).astype(jnp.float32)


def strongest_region(log_texture: Array, max_drop: ArrayLike, weights: Array) -> Region:
    """Find the region in which an (H, W) texture, times the (H, W) `weights`, is strongest.

    The region is the pixels above a threshold. That lies halfway between the texture at the core
    and in the surroundings, but at most `max_drop` below the core.
    """
    height, width = log_texture.shape
    radius = max(2, int(_CORE_WINDOW * min(height, width) / 2))
    local_mean = materialize(blur(log_texture, np.ones(2 * radius + 1)))
    row, column = peak(jnp.exp(local_mean) * weights)

    def window_around(centre: Array, length: int) -> Array:
        half = _SURROUNDINGS_WINDOW * length / 2
        return _interval_mask(length, centre - half, centre + half)

    rows, columns = window_around(row, height), window_around(column, width)
    window_sum = ((log_texture * columns[None]).sum(1) * rows).sum()
    surroundings = window_sum / (rows.sum() * columns.sum())
    level = local_mean[row, column]
    threshold = level - ((level - surroundings) / 2).clip(_MIN_DROP, max_drop)
    smoothed = blur(log_texture, _box_filter(_SMOOTHING_WINDOW, log_texture.shape))
    marked = materialize(jnp.float32(smoothed > threshold))

    min_marked = min(_MIN_MARKED, radius)
    left, right = column - radius, column + radius + 1
    for _ in range(_FITTING_ROUNDS):
        marked_in_rows = marked @ _interval_mask(width, left, right)
        top, bottom = _interval_around(marked_in_rows >= min_marked, row)
        marked_in_columns = _interval_mask(height, top, bottom) @ marked
        left, right = _interval_around(marked_in_columns >= min_marked, column)
    return Region(jnp.stack([top, left, bottom, right]), level, surroundings, marked)
