"""Dropout and BatchNorm in training mode."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.noise import uniform


def dropout(x: Array, key: Array, *, rate: float, stream: int) -> Array:
    """Set values to zero with probability `rate`, and scale the rest by 1 / (1 − rate).

    A network's dropout layers share one key, so each has its own `stream` number.
    """
    kept = uniform(jax.random.fold_in(key, stream), x.shape) >= rate
    return jnp.where(kept, x / (1 - rate), 0)


class NormalizedRows(NamedTuple):
    """BatchNorm's result for (M, C) rows, and the values that its gradient depends on."""

    output: Array  # (M, C)
    moments: Array  # (2, C): the mean and the unbiased variance, without gradients
    centred: Array  # (M, C): the rows minus their mean
    inverse_std: Array  # (1, C)


def normalize_rows(
    rows: Array,
    gain: Array,
    offset: Array,
    eps: float,
    store: Callable[[Array], Array] = lambda x: x,
) -> NormalizedRows:
    """Apply BatchNorm to (M, C) rows. The CPU form passes `materialize` as `store`."""
    rows = store(rows)
    mean = store(rows.mean(0, keepdims=True))
    centred = store(rows - mean)
    variance = store((centred * centred).mean(0, keepdims=True))
    inverse_std = lax.rsqrt(variance + eps)
    unbiased_variance = variance * (len(rows) / max(len(rows) - 1, 1))
    output = centred * store(inverse_std * gain[None]) + offset[None]
    moments = lax.stop_gradient(jnp.concatenate([mean, unbiased_variance]))
    return NormalizedRows(output, moments, centred, inverse_std)


def batch_norm(x: Array, gain: Array, offset: Array, *, eps: float) -> tuple[Array, Array]:
    """Normalise each channel of a (..., C) batch by the batch's own statistics.

    Returns:
        The output, and the (2, C) mean and unbiased variance that update the running statistics.
    """
    normalized = normalize_rows(x.reshape(-1, x.shape[-1]), gain, offset, eps)
    return normalized.output.reshape(x.shape), normalized.moments
