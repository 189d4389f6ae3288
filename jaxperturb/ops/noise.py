"""Random draws of the size of an image.

They come from the Philox generator, since JAX's default one is seven times slower on a CPU.
"""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

# The constants of Philox 2×32 (Salmon et al., 2011).
_PHILOX_MULTIPLIER = 0xD256D193
_PHILOX_KEY_INCREMENT = 0x9E3779B9
_PHILOX_ROUNDS = 10
# A uniform draw is a multiple of 2⁻²³, since a float32 has this many bits after the point.
_MANTISSA_BITS = 23


def sample_keys(key: Array, indices: Array) -> Array:
    """Return a key for each index. Unlike with `split`, it does not depend on the other indices."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def _multiply_high(factor: int, x: Array) -> Array:
    """Return the upper 32 bits of factor·x, by long multiplication of their 16-bit halves."""
    factor_high, factor_low = np.uint32(factor >> 16), np.uint32(factor & 0xFFFF)
    x_high, x_low = x >> 16, x & 0xFFFF
    middle = factor_high * x_low + ((factor_low * x_low) >> 16)
    upper = factor_high * x_high + (middle >> 16)
    carry = (factor_low * x_high + (middle & 0xFFFF)) >> 16
    return upper + carry


def _philox_uniform(seed: Array, count: int) -> Array:
    """Return the draws of JAX's Philox generator, computed by plain arithmetic."""
    left = jnp.zeros(count, jnp.uint32)
    right = jnp.arange(count, dtype=jnp.uint32)
    for _ in range(_PHILOX_ROUNDS):
        mixed = _multiply_high(_PHILOX_MULTIPLIER, left) ^ right ^ seed
        left, right = mixed, np.uint32(_PHILOX_MULTIPLIER) * left
        seed += np.uint32(_PHILOX_KEY_INCREMENT)
    mantissa = (left ^ right) >> (32 - _MANTISSA_BITS)
    return mantissa.astype(jnp.float32) * 2.0**-_MANTISSA_BITS


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw float32 values uniformly from [0, 1). The key may belong to any of JAX's generators."""
    seed = jax.random.bits(key, (1,), jnp.uint32)
    if jax.__version_info__ < (0, 12) and jax.device_count() > 1:
        # JAX 0.10 cannot shard its own Philox over several devices.
        draws = _philox_uniform(seed, prod(shape))
    else:
        philox_key = jax.random.wrap_key_data(seed, impl="philox2x32")
        draws = jax.random.uniform(philox_key, (prod(shape),), jnp.float32)
    # If XLA fuses the generator into the code that reads the draws, it is no longer vectorised.
    return materialize(draws).reshape(shape)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw from the standard normal distribution, by inverting its distribution function."""
    # Moving the draws up by half their spacing keeps them strictly inside (-1, 1).
    centred = 2 * uniform(key, shape) - (1 - 2.0**-_MANTISSA_BITS)
    return float(np.sqrt(2)) * lax.erf_inv(centred)
