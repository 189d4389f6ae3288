"""Indexing whose gradient is no scatter. On a GPU a scatter is a kernel of atomic additions."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def pick(values: Array, index: ArrayLike) -> Array:
    """Return `values[index]`, for (K,) values and one index."""
    count = len(values)
    is_chosen = jnp.arange(count) == jnp.where(jnp.less(index, 0), jnp.add(index, count), index)
    return jnp.where(is_chosen, values, 0).sum()
