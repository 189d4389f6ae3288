"""Losses for one image. All are pure, and work under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.ops.nonsmooth import absolute, absolute_power


def without(logits: Array, target: ArrayLike) -> Array:
    """The logits with the target at −∞."""
    return jnp.where(jnp.arange(len(logits)) == target, -jnp.inf, logits)


def probability(logits: Array, target: ArrayLike) -> Array:
    """softmax(logits)[target]."""
    return jax.nn.softmax(logits)[target]


def log_odds(logits: Array, target: ArrayLike) -> Array:
    """log(p / (1 − p)) of the target, exact even where p rounds to 0 or 1."""
    return logits[target] - jax.nn.logsumexp(without(logits, target))


def margin(logits: Array, target: ArrayLike) -> Array:
    """The target's logit minus the largest other one: positive where the target is predicted."""
    return logits[target] - logits[without(logits, target).argmax()]


def targeted_dlr(logits: Array, label: ArrayLike, rival: ArrayLike) -> Array:
    """(z_rival − z_label) / (z_1st − (z_3rd + z_4th) / 2), from Croce and Hein (2020).

    With fewer than four classes, or four that tie, it is the difference alone.
    """
    gap = logits[rival] - logits[label]
    if len(logits) < 4:
        return gap
    first, _, third, fourth = logits[jax.lax.top_k(jax.lax.stop_gradient(logits), 4)[1]]
    spread = first - (third + fourth) / 2
    return gap / jnp.where(spread > 0, spread, 1)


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
