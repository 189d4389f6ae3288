"""The result of every explanation method."""

from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import NotFiniteError
from jaxperturb.model.heads import Head
from jaxperturb.pytrees import pytree


class Empty(IntEnum):
    """Why a map is all zeros."""

    NO = 0
    FILL_IS_AS_GOOD = 1
    NO_REGION = 2
    NO_EVIDENCE = 3


_NOTES = {
    Empty.NO: "",
    Empty.FILL_IS_AS_GOOD: (
        "The map is empty: with every pixel replaced by the fill, the model favours the target as "
        "much as it does on the image."
    ),
    Empty.NO_REGION: (
        "The map is empty: the mask came out the same everywhere, so no region stood out. A lower "
        "l1 or more steps may find one."
    ),
    Empty.NO_EVIDENCE: (
        "The map is empty: at this layer, no position speaks for the target more than another."
    ),
}


def note_on(empty: Any) -> str:
    return _NOTES[Empty(int(empty))]


@pytree
class Explanation:
    """One row for each image in every array.

    Attributes:
        mask: (N, h, w) at the method's own resolution. 1 keeps a pixel and 0 replaces it.
        saliency: (N, H, W) in [0, 1], high where the image matters to the class.
        perturbed: (N, H, W, C), the image under the final mask, without noise or jitter.
        targets: (N,) explained classes, or outputs of another head.
        history: (N, steps) for "loss" and each unweighted term, before each step's update.
        predictions: What the model says of the untouched images: (N,) classes, or a row of labels
            or values for each.
        probability: (N,) of the target, on the untouched image. For a regression, its value.
        empty: (N,) 0 where the map shows something. Elsewhere it is zeros, and `notes` says why.
    """

    mask: Array
    saliency: Array
    perturbed: Array
    targets: Array
    history: dict[str, Array]
    predictions: Array
    probability: Array
    empty: Array | None = None

    @property
    def notes(self) -> list[str]:
        """For each image, a sentence that says why its map is empty, or "" if it is not."""
        causes = np.zeros(len(self.targets)) if self.empty is None else np.asarray(self.empty)
        return [note_on(cause) for cause in causes]


def explanation_of(
    maps: dict[str, Any], targets: Any, logits: Any, history: Any, head: Head
) -> Explanation:
    """From a method's "mask", "saliency", "perturbed" and "empty", and the images' own logits."""
    predictions, probability = head.predict(logits), head.value(logits, targets)
    return Explanation(
        **maps, targets=targets, history=history, predictions=predictions, probability=probability
    )


def make_explanation(
    maps: dict[str, Any], targets: Any, logits: Any, history: Any, head: Head
) -> Explanation:
    """`explanation_of` on the host, in NumPy: JAX would compile for every new number of images."""
    if not (finite := np.isfinite(maps["mask"]).reshape(len(logits), -1).all(1)).all():
        raise NotFiniteError("The model's gradient is NaN or infinite", finite.argmin())
    found = explanation_of(maps, np.asarray(targets), np.asarray(logits), history, head)
    return jax.device_put(found)
