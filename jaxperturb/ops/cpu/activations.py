"""Activations and normalisations whose custom VJPs save only one array of the input's size.

Left alone, XLA saves several. It also fuses whatever feeds a reduction into that reduction, where
it runs many times more slowly. The calls of `materialize` prevent both.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

Axes = tuple[int, ...]
Elementwise = Callable[[Array], Array]


def silu(x: Array) -> Array:
    """Return x·sigmoid(x) by way of tanh, which costs less than an exponential and a division."""
    half = x / 2
    return half + half * jnp.tanh(half)


def _slope(function: Elementwise, x: Array) -> Array:
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def gate(function: Elementwise, x: Array) -> Array:
    """Apply a function that passes a value or clips it, such as ReLU. Its slope takes one byte."""
    return function(x)


def _gate_forward(function: Elementwise, x: Array) -> tuple[Array, Array]:
    y = materialize(function(x))
    # A gate has the same slope at `y` as at `x`, and `y` is already in the cache.
    return materialize((y, _slope(function, y) != 0))


def _gate_backward(function: Elementwise, is_open: Array, gradient: Array) -> tuple[Array]:
    return (jnp.where(is_open, gradient, 0),)


gate.defvjp(_gate_forward, _gate_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def soft_gate(function: Elementwise, x: Array) -> Array:
    """Apply a function with f(x) − f(−x) = x, such as SiLU or GELU, and save only its input."""
    return function(x)


def _soft_gate_forward(function: Elementwise, x: Array) -> tuple[Array, Array]:
    return function(x), x


def _soft_gate_backward(function: Elementwise, x: Array, gradient: Array) -> tuple[Array]:
    # XLA would store and reload the terms that f′(x) shares with f(x). Those of f′(−x) it computes
    # in the loop that needs them, which is faster.
    return (gradient * (1 - _slope(function, -x)),)


soft_gate.defvjp(_soft_gate_forward, _soft_gate_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def standardize(axes: Axes, eps: float, x: Array) -> Array:
    """Return (x − mean) / √(variance + eps) over `axes`, as in LayerNorm and GroupNorm."""
    y, _ = _standardize_forward(axes, eps, x)
    return y


def _standardize_forward(axes: Axes, eps: float, x: Array) -> tuple[Array, tuple[Array, Array]]:
    x = materialize(x)
    mean = materialize(x.mean(axes, keepdims=True))
    centred = materialize(x - mean)
    variance = (centred * centred).mean(axes, keepdims=True)
    inverse_std = materialize(lax.rsqrt(variance + eps))
    return centred * inverse_std, (centred, inverse_std)


def _standardize_backward(
    axes: Axes, eps: float, saved: tuple[Array, Array], gradient: Array
) -> tuple[Array]:
    """With y the output, the input's gradient is (g − mean(g) − y·mean(g·y)) / σ."""
    centred, inverse_std = saved
    gradient = materialize(gradient)
    mean_gradient = materialize(gradient.mean(axes, keepdims=True))
    covariance = (gradient * centred).mean(axes, keepdims=True)
    projection = materialize(covariance * inverse_std * inverse_std)
    return (inverse_std * (gradient - mean_gradient - centred * projection),)


standardize.defvjp(_standardize_forward, _standardize_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def softmax(axis: int, x: Array) -> Array:
    """Compute `jax.nn.softmax`, and save only its result for the backward pass."""
    x = materialize(x)
    maximum = materialize(x.max(axis, keepdims=True))
    exponentials = materialize(jnp.exp(x - maximum))
    inverse_sum = materialize(1 / exponentials.sum(axis, keepdims=True))
    return materialize(exponentials * inverse_sum)


def _softmax_forward(axis: int, x: Array) -> tuple[Array, Array]:
    y = softmax(axis, x)
    return y, y


def _softmax_backward(axis: int, y: Array, gradient: Array) -> tuple[Array]:
    gradient = materialize(gradient)
    weighted_mean = materialize((gradient * y).sum(axis, keepdims=True))
    return (y * (gradient - weighted_mean),)


softmax.defvjp(_softmax_forward, _softmax_backward)
