"""The result of every explanation method."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import NotFiniteError
from jaxperturb.pytrees import pytree


@pytree
class Explanation:
    """One row for each image in every array.

    Attributes:
        mask: (N, h, w) at the method's own resolution. 1 keeps a pixel and 0 replaces it.
        saliency: (N, H, W) in [0, 1], high where the image matters to the class.
        perturbed: (N, H, W, C), the image under the final mask, without noise or jitter.
        targets: (N,) explained classes.
        history: (N, steps) for "loss" and each unweighted term, before each step's update.
        predictions: (N,) classes that the model gives the untouched images.
        probability: (N,) of the target, on the untouched image.
    """

    mask: Array
    saliency: Array
    perturbed: Array
    targets: Array
    history: dict[str, Array]
    predictions: Array
    probability: Array


def target_probability(logits: Any, targets: Any) -> np.ndarray:
    """In NumPy, since JAX would compile for every new number of images."""
    logits = np.asarray(logits)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds[np.arange(len(odds)), np.asarray(targets)] / odds.sum(1)


def make_explanation(maps: dict[str, Any], targets: Any, logits: Any, history: Any) -> Explanation:
    """From a method's "mask", "saliency" and "perturbed", and the untouched images' logits."""
    if not (finite := np.isfinite(maps["mask"]).reshape(len(logits), -1).all(1)).all():
        raise NotFiniteError("The model's gradient is NaN or infinite", finite.argmin())
    fields: dict[str, Any] = maps | {
        "predictions": np.asarray(logits).argmax(1).astype(np.int32),
        "probability": target_probability(logits, targets),
    }
    return jax.device_put(Explanation(targets=targets, history=history, **fields))
