"""ReLU and ReLU6 in the form that cuDNN computes within the convolution before them."""

from functools import partial
from math import inf

import jax
import jax.numpy as jnp
from jax import Array, lax


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def gate(low: float, high: float, x: Array) -> Array:
    """Clip to [low, high], with derivative 0 on the bounds.

    The backward pass needs only the result, so `x` is never written to memory.
    """
    y = jnp.maximum(x, low) if high == inf else jnp.clip(x, low, high)
    # XLA adds a last operation to a convolution only if it has a single reader, as it then does.
    return lax.optimization_barrier(y)


def _forward(low: float, high: float, x: Array) -> tuple[Array, Array]:
    y = gate(low, high, x)
    return y, y


def _backward(low: float, high: float, y: Array, gradient: Array) -> tuple[Array]:
    is_open = y > low if high == inf else (y > low) & (y < high)
    return (jnp.where(is_open, gradient, 0),)


gate.defvjp(_forward, _backward)
