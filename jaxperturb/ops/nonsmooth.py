"""Functions whose derivative at a kink is pinned. Mask methods start on these kinks."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def absolute(x: Array) -> Array:
    """|x|, with derivative 0 at 0."""
    return x * lax.stop_gradient(jnp.sign(x))


def clamp(x: Array, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> Array:
    """Clip to [low, high], passing the whole gradient where `x` is exactly on a bound."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def absolute_power(x: Array, exponent: ArrayLike) -> Array:
    """|x|^exponent, with derivative 0 at 0 even where the exponent is below 1."""
    at_zero = x == 0
    return jnp.where(at_zero, 0, jnp.abs(jnp.where(at_zero, 1, x)) ** exponent)
