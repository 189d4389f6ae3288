"""Image-sized random draws. JAX's default generator is seven times slower than Philox on a CPU."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FACTOR, _KEY_STEP = 0xD256D193, 0x9E3779B9


def sample_keys(key: Array, indices: Array) -> Array:
    """A key for each index. Unlike with `split`, it does not depend on the other indices."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def _high_word(factor: int, x: Array) -> Array:
    """Of the 64-bit product, from halves of 16 bits."""
    (high, low), x_high, x_low = map(np.uint32, divmod(factor, 2**16)), x >> 16, x & 0xFFFF
    middle = high * x_low + (low * x_low >> 16)
    return high * x_high + (middle >> 16) + (low * x_high + (middle & 0xFFFF) >> 16)


def _uniform_by_hand(word: Array, count: int) -> Array:
    """The same Philox 2×32 (Salmon et al., 2011), since JAX 0.10 cannot shard its own."""
    left, right = jnp.zeros(count, jnp.uint32), jnp.arange(count, dtype=jnp.uint32)
    for _ in range(10):
        left, right = _high_word(_FACTOR, left) ^ right ^ word, np.uint32(_FACTOR) * left
        word += np.uint32(_KEY_STEP)
    return ((left ^ right) >> 9).astype(jnp.float32) * 2.0**-23


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """U[0, 1), from any kind of key."""
    word = jax.random.bits(key, (1,), jnp.uint32)
    if jax.__version_info__ < (0, 12) and jax.device_count() > 1:
        draws = _uniform_by_hand(word, prod(shape))
    else:
        philox = jax.random.wrap_key_data(word, impl="philox2x32")
        draws = jax.random.uniform(philox, (prod(shape),), jnp.float32)
    # Fused into its users, the generator is no longer vectorised.
    return lax.optimization_barrier(draws).reshape(shape)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """N(0, 1), by the inverse distribution function."""
    # Uniform draws are multiples of 2^-23; half a step keeps them strictly inside (-1, 1).
    centred = 2 * uniform(key, shape) - (1 - 2.0**-23)
    return float(np.sqrt(2)) * lax.erf_inv(centred)
