"""Losses for one image's logits, and penalties for one mask.

All are pure, and work under `jit`, `vmap` and `grad`. They read logits as the K classes of a
softmax. For other heads, use the methods of `task.head`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.ops.indexing import pick
from jaxperturb.ops.nonsmooth import absolute, absolute_power

# The denominator of the DLR loss reads this many of the largest logits.
_DLR_CLASSES = 4


def without(logits: Array, target: ArrayLike) -> Array:
    """Set one class's logit to −∞, so that a maximum or a softmax ignores it.

    Args:
        logits: (K,) logits of one image.
        target: The index of the class to leave out.

    Returns:
        (K,) logits.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> jp.losses.without(jnp.array([1.0, 3.0, 2.0]), 1).tolist()
        [1.0, -inf, 2.0]
    """
    return jnp.where(jnp.arange(len(logits)) == target, -jnp.inf, logits)


def probability(logits: Array, target: ArrayLike) -> Array:
    """Compute the softmax probability of the target class.

    Args:
        logits: (K,) logits of one image.
        target: The index of the class.

    Returns:
        A scalar in [0, 1].

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> print(jp.losses.probability(jnp.zeros(4), 0))
        0.25
    """
    return jax.nn.softmax(logits)[target]


def log_odds(logits: Array, target: ArrayLike) -> Array:
    """Compute log(p / (1 − p)), where p is the softmax probability of the target class.

    It is computed from the logits, so it stays accurate where p rounds to 0 or 1.

    Args:
        logits: (K,) logits of one image.
        target: The index of the class.

    Returns:
        A scalar, which is positive where p is above one half.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> logits = jnp.array([50.0, 0.0])
        >>> print(jp.losses.probability(logits, 0), jp.losses.log_odds(logits, 0))
        1.0 50.0
    """
    return pick(logits, target) - jax.nn.logsumexp(without(logits, target))


def margin(logits: Array, target: ArrayLike) -> Array:
    """Compute the target's logit minus the largest other logit.

    Args:
        logits: (K,) logits of one image.
        target: The index of the class.

    Returns:
        A scalar, which is positive where the target is the predicted class.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> print(jp.losses.margin(jnp.array([1.0, 3.5, 2.0]), 1))
        1.5
    """
    return pick(logits, target) - pick(logits, without(logits, target).argmax())


def targeted_dlr(logits: Array, label: ArrayLike, target: ArrayLike) -> Array:
    """Compute the targeted difference-of-logits-ratio loss of Croce and Hein (2020).

    It is (z_target − z_label) / (z_1st − (z_3rd + z_4th) / 2), where z_1st is the largest logit.
    So shifting or scaling the logits does not change it. With fewer than four classes, or if the
    four largest logits are equal, it is the numerator alone.

    Args:
        logits: (K,) logits z of one image.
        label: The index of the true class.
        target: The index of the class that the attack aims for.

    Returns:
        A scalar that an attack maximises. It is positive where the target beats the label.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> logits = jnp.array([5.0, 4.0, 2.0, 0.0])
        >>> print(jp.losses.targeted_dlr(logits, label=0, target=1))
        -0.25
    """
    difference = pick(logits, target) - pick(logits, label)
    if len(logits) < _DLR_CLASSES:
        return difference
    _, top_classes = lax.top_k(lax.stop_gradient(logits), _DLR_CLASSES)
    first, _, third, fourth = (pick(logits, index) for index in top_classes)
    spread = first - (third + fourth) / 2
    return difference / jnp.where(spread > 0, spread, 1)


def cross_entropy(logits: Array, target: ArrayLike) -> Array:
    """Compute −log p, where p is the softmax probability of the target class.

    It is computed from the log-odds, so its gradient does not vanish where p rounds to 1.

    Args:
        logits: (K,) logits of one image.
        target: The index of the class.

    Returns:
        A scalar that is at least 0.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> print(f"{jp.losses.cross_entropy(jnp.zeros(2), 0):.3f}")
        0.693
    """
    return jax.nn.softplus(-log_odds(logits, target))


def l1(mask: Array) -> Array:
    """Compute the mean absolute value of a mask, which penalises its area.

    Args:
        mask: An array of any shape. A value of exactly 0 gets the gradient 0.

    Returns:
        A scalar.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> print(jp.losses.l1(jnp.array([[0.0, 1.0], [0.0, 0.5]])))
        0.375
    """
    return absolute(mask).mean()


def squared_total_variation(mask: Array) -> Array:
    """Compute (Σ Δrow² + Σ Δcolumn²) / (H·W), which penalises a rough mask.

    Δrow and Δcolumn are the differences between vertical and between horizontal neighbours.

    Args:
        mask: An (H, W) array.

    Returns:
        A scalar.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> print(jp.losses.squared_total_variation(jnp.array([[0.0, 1.0], [0.0, 1.0]])))
        0.5
    """
    vertical = jnp.square(jnp.diff(mask, axis=0)).sum()
    horizontal = jnp.square(jnp.diff(mask, axis=1)).sum()
    return (vertical + horizontal) / mask.size


def total_variation(mask: Array, beta: ArrayLike = 1.0) -> Array:
    """Compute mean |Δrow|^β + mean |Δcolumn|^β, which penalises a rough mask.

    Δrow and Δcolumn are the differences between vertical and between horizontal neighbours. A
    difference of exactly 0 gets the gradient 0, even if β is below 1.

    Args:
        mask: An (H, W) array.
        beta: The exponent β. The default is 1.

    Returns:
        A scalar.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxperturb as jp
        >>> mask = jnp.array([[0.0, 0.5], [0.0, 0.5]])
        >>> print(jp.losses.total_variation(mask), jp.losses.total_variation(mask, beta=2))
        0.5 0.25
    """

    def mean_power(differences: Array) -> Array:
        # A mask of one row or one column has no differences along that axis.
        return absolute_power(differences, beta).sum() / max(differences.size, 1)

    vertical = jnp.diff(mask, axis=0)
    horizontal = jnp.diff(mask, axis=1)
    return mean_power(vertical) + mean_power(horizontal)
