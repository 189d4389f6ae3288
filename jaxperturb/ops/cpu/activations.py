"""CPU forms of activations and normalisations that keep one array for the backward pass.

Left alone, XLA keeps several, and fuses whatever feeds a reduction into it, where it runs many
times more slowly. The barriers prevent both.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as barrier

Axes = tuple[int, ...]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def activation(function: Callable[[Array], Array], is_gate: bool, x: Array) -> Array:
    """An elementwise function. A gate's slope is 0 or 1, and is kept as one byte."""
    return function(x)


def _activation_forward(function: Callable, is_gate: bool, x: Array) -> tuple[Array, Array]:
    y = barrier(function(x))
    # A gate's result tells its slope as well as its input does, and is already in the cache.
    _, slope = jax.jvp(function, (y if is_gate else x,), (jnp.ones_like(x),))
    return barrier((y, slope != 0 if is_gate else slope))


def _activation_backward(function: Callable, is_gate: bool, slope: Array, g: Array) -> tuple:
    return (jnp.where(slope, g, 0) if is_gate else slope * g,)


activation.defvjp(_activation_forward, _activation_backward)


def _standardize_forward(axes: Axes, eps: float, x: Array) -> tuple[Array, tuple[Array, Array]]:
    x = barrier(x)
    centred = barrier(x - barrier(x.mean(axes, keepdims=True)))
    scale = barrier(jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + eps))
    return centred * scale, (centred, scale)


def _standardize_backward(axes: Axes, eps: float, kept: tuple[Array, Array], g: Array) -> tuple:
    (centred, scale), g = kept, barrier(g)
    level = barrier(g.mean(axes, keepdims=True))
    along = barrier((g * centred).mean(axes, keepdims=True) * scale * scale)
    return (scale * (g - level - centred * along),)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def standardize(axes: Axes, eps: float, x: Array) -> Array:
    return _standardize_forward(axes, eps, x)[0]


standardize.defvjp(_standardize_forward, _standardize_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def softmax(axis: int, x: Array) -> Array:
    x = barrier(x)
    odds = barrier(jnp.exp(x - barrier(x.max(axis, keepdims=True))))
    return barrier(odds * barrier(1 / odds.sum(axis, keepdims=True)))


def _softmax_backward(axis: int, y: Array, g: Array) -> tuple:
    g = barrier(g)
    return (y * (g - barrier((g * y).sum(axis, keepdims=True))),)


softmax.defvjp(lambda axis, x: (softmax(axis, x),) * 2, _softmax_backward)
