"""Resizing, blurring and shifting one image: (H, W) or (H, W, C)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.windows import Pair, total


def resize(image: Array, size: Pair) -> Array:
    """Bilinear with half-pixel centres: PyTorch's `align_corners=False`, without antialiasing."""
    return jax.image.resize(image, (*size, *image.shape[2:]), "bilinear", antialias=False)


def _lanczos_weights(source: int, goal: int) -> np.ndarray:
    centres = (np.arange(goal)[:, None] + 0.5) * source / goal - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-3, 5)
    weights = np.sinc(taps - centres) * np.sinc((taps - centres) / 4)
    matrix = np.einsum("gt,gts->gs", weights, np.eye(source)[taps.clip(0, source - 1)])
    return (matrix / weights.sum(1, keepdims=True)).astype(np.float32)


def resize_lanczos(image: Array, size: Pair) -> Array:
    """An (h, w) map by OpenCV's `INTER_LANCZOS4`: eight taps, and the edge repeated."""
    rows, columns = map(_lanczos_weights, image.shape, size)
    return jnp.linalg.multi_dot([rows, image, columns.T], precision="highest")


def gaussian_blur(image: Array, sigma: float, size: int | None = None) -> Array:
    """Blur with `size` taps a side (by default out to 3σ), mirroring without repeating the edge."""
    if sigma == 0:
        return image
    radius = int(np.ceil(3 * sigma)) if size is None else size // 2
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return blur(image, weights)


def blur(image: Array, weights: np.ndarray) -> Array:
    """The weighted mean along rows and then columns, by an odd number of taps. Edges mirror."""
    weights, radius = weights / weights.sum(), len(weights) // 2
    for axis in (0, 1):
        length = image.shape[axis]
        mirrored = np.pad(np.arange(length), radius, "reflect")
        padded = lax.optimization_barrier(jnp.take(image, mirrored, axis, mode="clip"))
        taps = [lax.slice_in_dim(padded, k, k + length, axis=axis) for k in range(len(weights))]
        image = total([tap * float(weight) for tap, weight in zip(taps, weights, strict=True)])
    return image


def blur_on_black(image: Array, sigma: float) -> Array:
    """A Gaussian blur out to 4σ with zeros beyond the edges, as products, since it is wide."""
    if sigma == 0:
        return image
    radius = int(np.ceil(4 * sigma))
    scale = float(np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).sum())
    for axis in (0, 1):
        lines = jnp.arange(image.shape[axis], dtype=image.dtype)
        gaps = jnp.abs(lines[:, None] - lines[None])
        matrix = jnp.where(
            gaps <= radius, jnp.exp(-0.5 * jnp.square(gaps / float(sigma))) / scale, 0
        )
        image = jnp.moveaxis(jnp.tensordot(matrix, image, (1, axis), precision="highest"), 0, axis)
    return image


def blur_within(image: Array, sigma: float) -> Array:
    """`blur_on_black` as a mean over the image alone, so that its border does not darken."""
    ones = jnp.ones((*image.shape[:2], *[1] * (image.ndim - 2)), image.dtype)
    return blur_on_black(image, sigma) / blur_on_black(ones, sigma)


def shift(image: Array, offset: Array) -> Array:
    """Move the content by whole pixels (down, right), repeating the edge."""
    for axis in (0, 1):
        image = jnp.take(image, jnp.arange(image.shape[axis]) - offset[axis], axis, mode="clip")
    return image


def min_max_scale(x: Array) -> Array:
    """Scale to [0, 1]. An array that is flat up to rounding becomes zeros."""
    low, span = x.min(), jnp.ptp(x)
    flat = span <= 8 * jnp.finfo(x.dtype).eps * jnp.abs(x).max()
    return jnp.where(flat, 0, (x - low) / jnp.where(flat, 1, span))


def repeat(x: Array, count: int, axis: int) -> Array:
    """`count` copies along a new axis. A few are stacked: XLA is slow to sum over a short axis."""
    if count <= 8:
        return jnp.stack([x] * count, axis)
    return jnp.repeat(jnp.expand_dims(x, axis), count, axis)


def blend(mask: Array, image: Array, fill: Array) -> Array:
    """mask·image + (1 − mask)·fill, with one (H, W) mask for all channels."""
    # Loops and sums over an axis of 3 are many times slower than over flat arrays.
    flat = lax.optimization_barrier(repeat(mask, image.shape[2], 2).ravel())
    mixed = flat * image.ravel() + (1 - flat) * jnp.broadcast_to(fill, image.shape).ravel()
    return mixed.reshape(image.shape)
