"""Resizing, blurring, shifting and blending one image, of shape (H, W) or (H, W, C)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import Pair, total

_LANCZOS_RADIUS = 4
_MAX_STACKED_COPIES = 8
# An array counts as constant if its range is within this many rounding errors of its magnitude.
_ROUNDING_ERRORS = 8


def resize(image: Array, size: Pair) -> Array:
    """Resize bilinearly, as PyTorch does with `align_corners=False` and no antialiasing."""
    return jax.image.resize(image, (*size, *image.shape[2:]), "bilinear", antialias=False)


def shrink_and_pad(image: Array, key: Array, least_scale: ArrayLike) -> Array:
    """Shrink (H, W, C) bilinearly to a random whole size, and put it at a random place on black.

    Its shorter side gets at least `least_scale` of its length, and loses at least one pixel.
    """
    size, side = np.array(image.shape[:2], np.float32), min(image.shape[:2])
    draws = jax.random.uniform(key, (3,), jnp.float32)
    least = jnp.clip(jnp.floor(jnp.float32(least_scale) * side), 1, max(1, side - 1))
    new_size = jnp.round(size * jnp.floor(least + draws[0] * (side - least)) / side)
    corner = jnp.floor(draws[1:] * (size - new_size + 1))
    return jax.image.scale_and_translate(
        image, image.shape, (0, 1), new_size / size, corner, "bilinear", antialias=False
    )


def _lanczos_matrix(old_length: int, new_length: int) -> np.ndarray:
    """Return the (new_length, old_length) matrix that resamples one axis."""
    centres = (np.arange(new_length)[:, None] + 0.5) * old_length / new_length - 0.5
    taps = np.floor(centres).astype(int) + np.arange(1 - _LANCZOS_RADIUS, 1 + _LANCZOS_RADIUS)
    weights = np.sinc(taps - centres) * np.sinc((taps - centres) / _LANCZOS_RADIUS)
    one_hot_taps = np.eye(old_length)[taps.clip(0, old_length - 1)]
    matrix = np.einsum("nt,nto->no", weights, one_hot_taps)
    return (matrix / weights.sum(1, keepdims=True)).astype(np.float32)


def resize_lanczos(image: Array, size: Pair) -> Array:
    """Resize an (H, W) map like OpenCV's `INTER_LANCZOS4`: eight taps, with the edge repeated."""
    rows = _lanczos_matrix(image.shape[0], size[0])
    columns = _lanczos_matrix(image.shape[1], size[1])
    return jnp.linalg.multi_dot([rows, image, columns.T], precision="highest")


def _gaussian_weights(sigma: float, radius: int) -> np.ndarray:
    """Return exp(−x² / 2σ²) at the whole numbers from −radius to radius."""
    return np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)


def gaussian_blur(image: Array, sigma: float, size: int | None = None) -> Array:
    """Apply `blur` with a Gaussian that is `size` pixels wide. None cuts it off at 3σ."""
    if sigma == 0:
        return image
    radius = int(np.ceil(3 * sigma)) if size is None else size // 2
    return blur(image, _gaussian_weights(sigma, radius))


def blur(image: Array, weights: np.ndarray) -> Array:
    """Take a moving average with an odd number of `weights`, vertically and then horizontally.

    The image is mirrored at its edges, without repeating the edge pixel.
    """
    weights = weights / weights.sum()
    radius = len(weights) // 2
    for axis in (0, 1):
        length = image.shape[axis]
        mirrored_indices = np.pad(np.arange(length), radius, "reflect")
        # Otherwise XLA repeats the lookup for every tap.
        padded = materialize(jnp.take(image, mirrored_indices, axis, mode="clip"))
        taps = [lax.slice_in_dim(padded, k, k + length, axis=axis) for k in range(len(weights))]
        image = total([tap * float(weight) for tap, weight in zip(taps, weights, strict=True)])
    return image


def blur_on_black(image: Array, sigma: float) -> Array:
    """Blur with a Gaussian that is cut off at 4σ, taking zeros beyond the image's edges.

    This is meant for wide blurs, so it is a matrix product along each axis.
    """
    if sigma == 0:
        return image
    radius = int(np.ceil(4 * sigma))
    normaliser = float(_gaussian_weights(sigma, radius).sum())
    for axis in (0, 1):
        positions = jnp.arange(image.shape[axis], dtype=image.dtype)
        distances = jnp.abs(positions[:, None] - positions[None])
        in_reach = distances <= radius
        weights = jnp.exp(-0.5 * jnp.square(distances / float(sigma))) / normaliser
        matrix = jnp.where(in_reach, weights, 0)
        image = jnp.moveaxis(jnp.tensordot(matrix, image, (1, axis), precision="highest"), 0, axis)
    return image


def blur_within(image: Array, sigma: float) -> Array:
    """Blur like `blur_on_black`, but average only the image's pixels, so no border darkens."""
    one_channel = image.shape[:2] + (1,) * (image.ndim - 2)
    ones = jnp.ones(one_channel, image.dtype)
    return blur_on_black(image, sigma) / blur_on_black(ones, sigma)


def shift(image: Array, offset: Array) -> Array:
    """Move the content by `offset` whole pixels (down, right), repeating the edge."""
    for axis in (0, 1):
        image = jnp.take(image, jnp.arange(image.shape[axis]) - offset[axis], axis, mode="clip")
    return image


def min_max_scale(x: Array) -> Array:
    """Scale to [0, 1]. An array that is constant up to rounding becomes zeros."""
    low = x.min()
    span = jnp.ptp(x)
    is_constant = span <= _ROUNDING_ERRORS * jnp.finfo(x.dtype).eps * jnp.abs(x).max()
    return jnp.where(is_constant, 0, (x - low) / jnp.where(is_constant, 1, span))


def repeat(x: Array, count: int, axis: int) -> Array:
    """Return `count` copies of `x` along a new axis."""
    if count <= _MAX_STACKED_COPIES:
        # The gradient of a broadcast is a sum along the new axis, which is slow if that is short.
        return jnp.stack([x] * count, axis)
    return jnp.repeat(jnp.expand_dims(x, axis), count, axis)


def blend(mask: Array, image: Array, fill: Array) -> Array:
    """Return mask·image + (1 − mask)·fill, with one (H, W) mask for all of an image's channels."""
    # Loops and sums over an axis of 3 are many times slower than over flat arrays.
    flat_mask = materialize(repeat(mask, image.shape[2], 2).ravel())
    kept = flat_mask * image.ravel()
    filled = (1 - flat_mask) * jnp.broadcast_to(fill, image.shape).ravel()
    return (kept + filled).reshape(image.shape)
