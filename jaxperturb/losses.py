"""Losses for one image. All are pure, and work under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.ops.kinks import absolute, absolute_power


def probability(logits: Array, target: ArrayLike) -> Array:
    """softmax(logits)[target]."""
    return jax.nn.softmax(logits)[target]


def log_odds(logits: Array, target: ArrayLike) -> Array:
    """log(p / (1 − p)) of the target, exact even where p rounds to 0 or 1."""
    others = jnp.where(jnp.arange(len(logits)) == target, -jnp.inf, logits)
    return logits[target] - jax.nn.logsumexp(others)


def cross_entropy(logits: Array, target: ArrayLike) -> Array:
    """−log p of the target. Through the odds, its gradient survives where p rounds to 1."""
    return jax.nn.softplus(-log_odds(logits, target))


def l1(mask: Array) -> Array:
    """mean |mask|, with derivative 0 at 0."""
    return absolute(mask).mean()


def squared_total_variation(mask: Array) -> Array:
    """(Σ Δrow² + Σ Δcol²) / (H·W) of an (H, W) mask."""
    rows, columns = (jnp.square(jnp.diff(mask, axis=axis)).sum() for axis in (0, 1))
    return (rows + columns) / mask.size


def total_variation(mask: Array, beta: ArrayLike = 1.0) -> Array:
    """mean |Δrow|^β + mean |Δcol|^β of an (H, W) mask, with derivative 0 where it is flat."""
    differences = [jnp.diff(mask, axis=axis) for axis in (0, 1)]
    rows, columns = (absolute_power(d, beta).sum() / max(d.size, 1) for d in differences)
    return rows + columns
