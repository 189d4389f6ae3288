"""The result of every explanation method."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.classifier import Classifier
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
        perturbed_probability: (N,) of the target, on `perturbed`.
    """

    mask: Array
    saliency: Array
    perturbed: Array
    targets: Array
    history: dict[str, Array]
    predictions: Array
    probability: Array
    perturbed_probability: Array


def _probability(logits: Any, targets: np.ndarray) -> np.ndarray:
    """In NumPy, since JAX would compile for every new number of images."""
    odds = np.exp(np.asarray(logits) - np.max(logits, 1, keepdims=True))
    return odds[np.arange(len(odds)), targets] / odds.sum(1)


def make_explanation(
    model: Classifier,
    maps: dict[str, Any],
    targets: Any,
    logits: Any,
    history: dict[str, Array],
    *,
    key: Array | int,
    ids: Any,
) -> Explanation:
    """Complete a method's "mask", "saliency" and "perturbed" with what the model says of them."""
    targets, logits = np.asarray(targets), np.asarray(logits)
    if not (finite := np.isfinite(maps["mask"]).all((1, 2))).all():
        raise FloatingPointError(
            f"The model's gradient is NaN or infinite at image {finite.argmin()}."
        )
    after = np.asarray(model(maps["perturbed"], key=key, ids=ids))
    explanation = Explanation(
        **maps,
        targets=targets,
        history=history,
        predictions=logits.argmax(1).astype(np.int32),
        probability=_probability(logits, targets),  # type: ignore[arg-type]
        perturbed_probability=_probability(after, targets),  # type: ignore[arg-type]
    )
    return jax.device_put(explanation)
