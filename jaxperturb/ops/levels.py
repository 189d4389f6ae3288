"""Thresholds by bisection. It takes the place of a sort, which XLA is slow at."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_LARGEST = np.finfo(np.float32).max.view(np.int32)


def least_level(is_enough: Callable[[Array], Array]) -> Array:
    """Return the least float32 from 0 up that `is_enough`, which must hold for all above it too.

    Such floats are in the order of their bits, so it settles one bit at a time, at any scale.
    """

    def as_float(bits: Array) -> Array:
        return lax.bitcast_convert_type(jnp.minimum(bits, _LARGEST), jnp.float32)

    def settle(number: Array, too_low: Array) -> Array:
        trial = too_low | jnp.int32(1) << jnp.int32(30 - number)
        return jnp.where(is_enough(as_float(trial)), too_low, trial)

    too_low = jnp.minimum(lax.fori_loop(0, 31, settle, jnp.int32(0)), _LARGEST)
    return jnp.where(is_enough(jnp.float32(0)), 0, as_float(too_low + 1))


def is_among_largest(sizes: Array, count: ArrayLike) -> Array:
    """Mark at most `count` of these sizes, the largest, and no zeros. Of equal ones, the first."""
    flat = sizes.ravel()
    level = least_level(lambda level: (flat > level).sum() <= count)
    is_tied = (flat == level) & (level > 0)
    fits = (flat > level).sum() + jnp.cumsum(is_tied) <= count
    return ((flat > level) | (is_tied & fits)).reshape(sizes.shape)
