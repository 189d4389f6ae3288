"""Filling a hole without a network, by push-pull (Gortler, Grzeszczuk, Szeliski and Cohen, 1996).

The known pixels are averaged down an image pyramid until no cell is empty. On the way back up,
each level takes what it lacks from the coarser one.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

# A cell with this fraction of known pixels uses only their mean. Below it, the coarser level is
# blended in.
_ENOUGH_KNOWN = 0.1
# The colour of an image that is all hole.
_GREY = 0.5


def _downsample(planes: Array, axis: int) -> Array:
    """Halve one axis, rounding up, with the filter (1, 3, 3, 1) / 8."""
    length = planes.shape[axis]
    padding = [(0, 0)] * planes.ndim
    padding[axis] = (1, 1 + length % 2)
    padded = materialize(jnp.pad(planes, padding))
    span = length - 1 + length % 2
    a, b, c, d = (lax.slice_in_dim(padded, tap, tap + span, 2, axis) for tap in range(4))
    return (a + d + 3 * (b + c)) / 8


def _upsample(planes: Array, axis: int, length: int) -> Array:
    """Double one axis by linear interpolation, and crop it to `length`."""
    count = planes.shape[axis]
    padding = [(0, 0)] * planes.ndim
    padding[axis] = (1, 1)
    padded = materialize(jnp.pad(planes, padding, "edge"))
    before, centre, after = (
        lax.slice_in_dim(padded, tap, tap + count, axis=axis) for tap in range(3)
    )
    pairs = jnp.stack([before + 3 * centre, after + 3 * centre], axis + 1) / 4
    merged = pairs.reshape(*planes.shape[:axis], -1, *planes.shape[axis + 1 :])
    return lax.slice_in_dim(merged, 0, length, axis=axis)


def _push_pull(planes: Array) -> Array:
    """Return (C, H, W) colours for every cell of one level of the pyramid.

    `planes` is (C + 1, H, W): each colour times the cell's known fraction, and then that fraction.
    """
    _, height, width = planes.shape
    weighted_colours, known = planes[:-1], planes[-1:]
    if height == width == 1:
        return jnp.where(known > 0, weighted_colours / jnp.maximum(known, 1e-30), _GREY)
    coarse = _push_pull(_downsample(_downsample(planes, 1), 2))
    guess = _upsample(_upsample(coarse, 2, width), 1, height)
    gain = 1 / jnp.maximum(known, _ENOUGH_KNOWN)
    return gain * weighted_colours + (1 - gain * known) * guess


def smooth_fill(image: Array, hole: Array) -> Array:
    """Fill the (H, W) hole of one (H, W, C) image with a smooth blend of its surroundings.

    The result is linear in the known pixels, which come back bit for bit. The pixels in the hole
    are never read.
    """
    known_colours = jnp.where(hole[None], 0, jnp.moveaxis(image, 2, 0))
    filled = _push_pull(jnp.concatenate([known_colours, ~hole[None]], dtype=image.dtype))
    return jnp.where(hole[..., None], jnp.moveaxis(filled, 0, 2).clip(0, 1), image)
