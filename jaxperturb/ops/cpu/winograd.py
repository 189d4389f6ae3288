"""Winograd convolution on 6×6 tiles (Lavin and Gray, 2016): F(4, 3) and F(2, 5).

The input is cut into overlapping tiles. The tiles and the weights are each transformed to 36
values, and multiplied value by value, which over the channels is 36 matrix products. A last
transform turns each tile's products into 4×4 outputs for a 3×3 window, or 2×2 for a 5×5 one.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import Pair, Window, ceil_div, merge_blocks, pad, total
from jaxperturb.types import AnyArray

TILE = 6
# The interpolation points, of which the sixth is infinity. Their rounding error is half of that
# of the usual 0, ±1, ±2.
_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])


def _evaluation_matrix(coefficients: int) -> np.ndarray:
    """Return the (6, coefficients) matrix that evaluates a polynomial at the six points."""
    at_finite_points = np.vander(_POINTS, coefficients, increasing=True)
    at_infinity = np.eye(coefficients)[-1]  # the leading coefficient
    return np.vstack([at_finite_points, at_infinity])


_INTERPOLATION = np.linalg.inv(_evaluation_matrix(TILE)).T.round(12)
# Each row is divided by its last non-zero entry, and the weights are multiplied by it instead.
# That saves a multiplication for every transformed value.
_ROW_SCALES = np.array([row[np.flatnonzero(row)[-1]] for row in _INTERPOLATION])
_INPUT_TRANSFORM = _INTERPOLATION / _ROW_SCALES[:, None]


def _tile_stride(window: Window) -> int:
    """Return the distance between tiles, which is also the side of a tile's block of outputs."""
    return TILE + 1 - window.size[0]


def tile_counts(window: Window, output_size: Pair) -> Pair:
    """Return how many rows and columns of tiles cover an output of this size."""
    stride = _tile_stride(window)
    return ceil_div(output_size[0], stride), ceil_div(output_size[1], stride)


def _weight_transform(size: int) -> np.ndarray:
    """Return the (36, size²) matrix that transforms a flattened filter."""
    transform = _ROW_SCALES[:, None] * _evaluation_matrix(size)
    return np.kron(transform, transform).astype(np.float32)


def transform_weights(weight: AnyArray) -> AnyArray:
    """Transform (k, k, ...) weights to (36, ...), in NumPy or in JAX."""
    size = len(weight)
    return (_weight_transform(size) @ weight.reshape(size**2, -1)).reshape(-1, *weight.shape[2:])


def weight_gradient(gradient: Array, size: int) -> Array:
    """Apply the transpose of `transform_weights`: (36, C, K) to (size², C·K)."""
    return _weight_transform(size).T @ gradient.reshape(TILE * TILE, -1)


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Compute `matrix @ parts`, and stack its rows along `axis`.

    For so small a matrix, elementwise sums are faster than a matrix product.
    """
    sums = []
    for row in matrix:
        terms = []
        for coefficient, part in zip(row, parts, strict=True):
            if coefficient == 1:
                terms.append(part)
            elif coefficient != 0:
                terms.append(part * float(coefficient))
        sums.append(total(terms))
    # Otherwise XLA computes this stage again inside each term of the next.
    return materialize(jnp.stack(sums, axis))


def to_tiles(x: Array, window: Window) -> Array:
    """Cut (N, H, W, C) into tiles and transform them, which gives (36, tiles, C)."""
    stride = _tile_stride(window)
    counts = tile_counts(window, window.output_size(x.shape[1:3]))
    padding = [
        (before, (count - 1) * stride + TILE - before - length)
        for (before, _), count, length in zip(window.padding, counts, x.shape[1:3], strict=True)
    ]
    x = materialize(pad(x, padding))
    # Each stage adds a leading axis, so axis 2 holds the columns at first and then the rows.
    for count in reversed(counts):
        last_tile = (count - 1) * stride
        parts = [lax.slice_in_dim(x, k, last_tile + k + 1, stride, axis=2) for k in range(TILE)]
        x = _combine(_INPUT_TRANSFORM, parts, axis=0)
    return x.reshape(TILE * TILE, -1, x.shape[-1])


def from_tiles(products: Array, window: Window, output_size: Pair) -> Array:
    """Transform the (36, ..., K) matrix products to the output, (N, *output_size, K)."""
    transform = _evaluation_matrix(_tile_stride(window)).T
    y = products.reshape(TILE, TILE, -1, *tile_counts(window, output_size), products.shape[-1])
    y = _combine(transform, jnp.unstack(y), axis=3)  # the rows within each block of outputs
    y = _combine(transform, jnp.unstack(y), axis=4)  # and its columns
    return merge_blocks(y, output_size)


def gradient_tiles(gradient: Array, window: Window) -> Array:
    """Apply the transpose of `from_tiles`: (N, h, w, K) to (36, tiles, K)."""
    stride = _tile_stride(window)
    up_to_whole_blocks = [(0, -length % stride) for length in gradient.shape[1:3]]
    y = materialize(pad(gradient, up_to_whole_blocks))
    for _ in range(2):  # the columns and then the rows, as in `to_tiles`
        parts = [lax.slice_in_dim(y, k, None, stride, axis=2) for k in range(stride)]
        y = _combine(_evaluation_matrix(stride), parts, axis=0)
    return y.reshape(TILE * TILE, -1, y.shape[-1])
