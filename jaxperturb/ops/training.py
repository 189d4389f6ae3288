"""BatchNorm and dropout as they are in training."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import optimization_barrier as barrier

from jaxperturb.ops.noise import uniform


def dropout(x: Array, key: Array, *, rate: float, stream: int) -> Array:
    kept = uniform(jax.random.fold_in(key, stream), x.shape) >= rate
    return jnp.where(kept, x / (1 - rate), 0)


def _mean(rows: Array) -> Array:
    return rows.mean(0, keepdims=True)


def _forward(eps: float, fence: bool, rows: Array, gain: Array, offset: Array) -> tuple:
    hold = barrier if fence else lambda value: value
    rows = hold(rows)
    mean = hold(_mean(rows))
    centred = hold(rows - mean)
    variance = hold(_mean(centred * centred))
    scale = lax.rsqrt(variance + eps)
    unbiased = variance * (len(rows) / max(len(rows) - 1, 1))
    y = centred * hold(scale * gain[None]) + offset[None]
    return (y, lax.stop_gradient(jnp.concatenate([mean, unbiased]))), (centred, scale, gain)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lean(eps: float, rows: Array, gain: Array, offset: Array) -> tuple[Array, Array]:
    return _forward(eps, True, rows, gain, offset)[0]


def _lean_backward(eps: float, kept: tuple, gradients: tuple[Array, Array]) -> tuple:
    (centred, scale, gain), g = kept, barrier(gradients[0])
    level, along = barrier(_mean(g)), barrier(_mean(g * centred) * scale)
    by_input = (g - level - centred * barrier(along * scale)) * barrier(scale * gain[None])
    return by_input, len(g) * along[0], len(g) * level[0]


_lean.defvjp(lambda eps, *arguments: _forward(eps, True, *arguments), _lean_backward)


def batch_norm(x: Array, gain: Array, offset: Array, *, eps: float, lean: bool = False) -> tuple:
    """The output, and the batch's (2, C) mean and unbiased variance. `lean` is the CPU's form."""
    arguments = x.reshape(-1, x.shape[-1]), gain, offset
    y, moments = _lean(eps, *arguments) if lean else _forward(eps, False, *arguments)[0]
    return y.reshape(x.shape), moments
