"""Functions with a chosen derivative at their non-smooth points.

The choice matters because a mask starts on those points: it is constant, and lies on a bound.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def absolute(x: Array) -> Array:
    """Return |x|, with derivative 0 at 0."""
    return x * lax.stop_gradient(jnp.sign(x))


def clamp(x: Array, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> Array:
    """Clip to [low, high], with derivative 1 where `x` is exactly on a bound."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def absolute_power(x: Array, exponent: ArrayLike) -> Array:
    """Return |x|^exponent, with derivative 0 at 0 even if the exponent is below 1."""
    at_zero = x == 0
    # An infinite derivative in the branch that is not taken would still make the gradient NaN.
    nonzero_x = jnp.where(at_zero, 1, x)
    return jnp.where(at_zero, 0, jnp.abs(nonzero_x) ** exponent)


def straight_through(x: Array, value: Array) -> Array:
    """Return exactly `value`, with the derivative that `x` has."""
    return lax.stop_gradient(value) + (x - lax.stop_gradient(x))
