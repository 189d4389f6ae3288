"""Winograd convolution on 6×6 tiles (Lavin and Gray, 2016): F(4, 3) and F(2, 5)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.windows import Pair, Window, ceil_div, merge_blocks, pad, total

TILE = 6
# With infinity, the six interpolation points. They round half as much as the usual 0, ±1, ±2.
_POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])


def _evaluation(coefficients: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the six points."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


_INTERPOLATION = np.linalg.inv(_evaluation(TILE)).T.round(12)
# Moving each row's scale into the weights saves a multiplication for every transformed value.
_ROW_SCALES = np.array([row[np.flatnonzero(row)[-1]] for row in _INTERPOLATION])
_INPUT_TRANSFORM = _INTERPOLATION / _ROW_SCALES[:, None]


def tile_counts(window: Window, output_size: Pair) -> Pair:
    step = TILE + 1 - window.size[0]
    return ceil_div(output_size[0], step), ceil_div(output_size[1], step)


def _weight_transform(size: int) -> np.ndarray:
    transform = _ROW_SCALES[:, None] * _evaluation(size)
    return np.kron(transform, transform).astype(np.float32)


def transform_weights(weight: Any) -> Any:
    """(k, k, ...) to (36, ...), in NumPy or in JAX."""
    size = len(weight)
    return (_weight_transform(size) @ weight.reshape(size**2, -1)).reshape(-1, *weight.shape[2:])


def weight_gradient(gradient: Array, size: int) -> Array:
    """The transpose of `transform_weights`, to (k·k, values)."""
    return _weight_transform(size).T @ gradient.reshape(TILE * TILE, -1)


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """`matrix @ parts` as elementwise sums, which beat a matrix product this small."""
    sums = [
        total([p if c == 1 else p * float(c) for c, p in zip(row, parts, strict=True) if c])
        for row in matrix
    ]
    # The barrier keeps XLA from recomputing one stage inside each term of the next.
    return lax.optimization_barrier(jnp.stack(sums, axis))


def to_tiles(x: Array, window: Window) -> Array:
    """(N, H, W, C) to (36, tiles, C)."""
    step = TILE + 1 - window.size[0]
    counts = tile_counts(window, window.output_size(x.shape[1:3]))
    padding = [
        (before, (count - 1) * step + TILE - before - length)
        for (before, _), count, length in zip(window.padding, counts, x.shape[1:3], strict=True)
    ]
    x = lax.optimization_barrier(pad(x, padding))
    # Each stage adds a leading axis, so the columns are at 2 first and the rows at 2 next.
    for count in reversed(counts):
        parts = [lax.slice_in_dim(x, k, k + (count - 1) * step + 1, step, 2) for k in range(TILE)]
        x = _combine(_INPUT_TRANSFORM, parts, 0)
    return x.reshape(TILE * TILE, -1, x.shape[-1])


def from_tiles(products: Array, window: Window, output_size: Pair) -> Array:
    """(36, ..., K) to (N, *output_size, K)."""
    transform = _evaluation(TILE + 1 - window.size[0]).T
    y = products.reshape(TILE, TILE, -1, *tile_counts(window, output_size), products.shape[-1])
    y = _combine(transform, jnp.unstack(y), 3)
    return merge_blocks(_combine(transform, jnp.unstack(y), 4), output_size)


def gradient_tiles(gradient: Array, window: Window) -> Array:
    """The transpose of `from_tiles`: (N, h, w, K) to (36, tiles, K)."""
    step = TILE + 1 - window.size[0]
    y = lax.optimization_barrier(pad(gradient, [(0, -side % step) for side in gradient.shape[1:3]]))
    for _ in range(2):
        parts = [lax.slice_in_dim(y, k, None, step, 2) for k in range(step)]
        y = _combine(_evaluation(step), parts, 0)
    return y.reshape(TILE * TILE, -1, y.shape[-1])
