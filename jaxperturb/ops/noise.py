"""Image-sized random draws. JAX's default generator is seven times slower than Philox on a CPU."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sample_keys(key: Array, indices: Array) -> Array:
    """A key for each index. Unlike with `split`, it does not depend on the other indices."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """U[0, 1), from any kind of key."""
    philox = jax.random.wrap_key_data(jax.random.bits(key, (1,), jnp.uint32), impl="philox2x32")
    # Fused into its users, the generator is no longer vectorised.
    return lax.optimization_barrier(
        jax.random.uniform(philox, (prod(shape),), jnp.float32)
    ).reshape(shape)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """N(0, 1), by the inverse distribution function."""
    # Uniform draws are multiples of 2^-23; half a step keeps them strictly inside (-1, 1).
    centred = 2 * uniform(key, shape) - (1 - 2.0**-23)
    return float(np.sqrt(2)) * lax.erf_inv(centred)
