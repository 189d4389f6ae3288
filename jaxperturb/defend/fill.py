"""Filling a hole without weights: push-pull (Gortler, Grzeszczuk, Szeliski and Cohen, 1996)."""

import jax.numpy as jnp
from jax import Array, lax


def _halved(planes: Array, axis: int) -> Array:
    length = planes.shape[axis]
    padding = [(1, 1 + length % 2) if a == axis else (0, 0) for a in range(planes.ndim)]
    padded = lax.optimization_barrier(jnp.pad(planes, padding))
    a, b, c, d = (
        lax.slice_in_dim(padded, k, k + length - 1 + length % 2, 2, axis) for k in range(4)
    )
    return (a + d + 3 * (b + c)) / 8


def _doubled(planes: Array, axis: int, length: int) -> Array:
    padding = [(1, 1) if a == axis else (0, 0) for a in range(planes.ndim)]
    padded, count = lax.optimization_barrier(jnp.pad(planes, padding, "edge")), planes.shape[axis]
    before, own, after = (lax.slice_in_dim(padded, k, k + count, axis=axis) for k in range(3))
    pairs = jnp.stack([before + 3 * own, after + 3 * own], axis + 1) / 4
    merged = pairs.reshape(*planes.shape[:axis], -1, *planes.shape[axis + 1 :])
    return lax.slice_in_dim(merged, 0, length, axis=axis)


def _complete(planes: Array) -> Array:
    """(C + 1, H, W) of weight·colour and then the weight, to (C, H, W) colours everywhere."""
    _, height, width = planes.shape
    if height == width == 1:
        return jnp.where(planes[-1:] > 0, planes[:-1] / jnp.maximum(planes[-1:], 1e-30), 0.5)
    coarse = _complete(_halved(_halved(planes, 1), 2))
    guess = _doubled(_doubled(coarse, 2, width), 1, height)
    # A cell that is a tenth known trusts its own mean, and one that is less so leans on the guess.
    trust = 1 / jnp.maximum(planes[-1:], 0.1)
    return trust * planes[:-1] + (1 - trust * planes[-1:]) * guess


def smooth_fill(image: Array, hole: Array) -> Array:
    """One (H, W, C) image with its (H, W) hole filled by a smooth blend of the surroundings.

    It is linear in the known pixels, which it returns bit for bit, and never reads the hole's.
    """
    known = jnp.where(hole[None], 0, jnp.moveaxis(image, 2, 0))
    filled = _complete(jnp.concatenate([known, ~hole[None]], dtype=image.dtype))
    return jnp.where(hole[..., None], jnp.moveaxis(filled, 0, 2).clip(0, 1), image)
