"""Indexing whose gradient is no scatter. On a GPU a scatter is a kernel of atomic additions."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def pick(values: Array, index: ArrayLike) -> Array:
    """Return `values[index]`, for (K,) values and one index."""
    count = len(values)
    return jnp.where(jnp.arange(count) == jnp.mod(index, count), values, 0).sum()
