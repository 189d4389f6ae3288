"""How much of an image's information a mask retains (Kolek et al., CVPR 2023)."""

import jax.numpy as jnp
from jax import Array


def _entropy(coefficients: Array) -> Array:
    energy = jnp.square(coefficients)
    shares = energy / jnp.maximum(energy.sum(), 1e-30)
    return -(shares * jnp.log(shares + 1e-7)).sum()


def retained_information(kept: Array, coefficients: Array) -> Array:
    """Two fractions: of the coefficients' L1 norm, and of the exponential of their entropy."""
    by_l1 = jnp.abs(kept).sum() / jnp.maximum(jnp.abs(coefficients).sum(), 1e-30)
    return jnp.stack([by_l1, jnp.exp(_entropy(kept) - _entropy(coefficients))])
