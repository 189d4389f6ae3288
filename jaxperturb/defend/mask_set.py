"""A set of masks, one of which hides a patch wherever it lies.

This is the R-covering set of PatchCleanser (Xiang, Mahloujifar and Mittal, USENIX Security 2022).
"""

from collections.abc import Sequence
from itertools import combinations, product
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.patch import patch_sides
from jaxperturb.checks import check_count
from jaxperturb.defend.boxes import union_mask
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import Pair, ceil_div

# The default bound on a patch's side, as a fraction of the image's. It is 2% of the area.
_DEFAULT_SIDE = 32 / 224
# With this many masks, one certificate takes half a million passes through the model.
MAX_MASKS = 1024


def patch_bound(size: int | Sequence[int] | None, image_shape: Sequence[int]) -> Pair:
    """Return the checked (height, width) of the largest patch to defend against."""
    image_size = image_shape[:2]
    if size is None:
        size = max(1, round(_DEFAULT_SIDE * min(image_size)))
    return patch_sides(size, image_size)


def mask_intervals(length: int, patch: int, count: int) -> list[Pair]:
    """Return the start and end of at most `count` masks along one axis of an image."""
    stride = ceil_div(length - patch + 1, count)
    side = min(patch + stride - 1, length)
    starts = [*range(0, length - side, stride), length - side]
    return [(start, start + side) for start in starts]


def mask_set(image_shape: Sequence[int], bound: Pair, masks: int, patches: int) -> np.ndarray:
    """Return the (K, boxes, 4) masks. Against several patches, a mask is a union of boxes."""
    masks = check_count("masks", masks, 1, MAX_MASKS)
    patches = check_count("patches", patches, 1, MAX_MASKS)
    rows, columns = (mask_intervals(image_shape[axis], bound[axis], masks) for axis in (0, 1))
    box_count = len(rows) * len(columns)
    boxes_in_mask = min(patches, box_count)
    if max(box_count, comb(box_count, boxes_in_mask)) > MAX_MASKS:
        raise ValueError(
            f"With {masks} masks a side and {patches} patch(es), the set has over {MAX_MASKS:,} "
            "masks, which is the limit. Lower `masks`."
        )
    boxes = [(top, left, bottom, right) for (top, bottom), (left, right) in product(rows, columns)]
    return np.array(list(combinations(boxes, boxes_in_mask)), np.int32)


def masked_logits(model: Classifier, images: Array, boxes: Array) -> Array:
    """Classify (N, H, W, C) images whose (N, boxes, 4) boxes have the model's mean colour."""
    is_hidden = union_mask(boxes, images.shape[1:3])
    return model.apply(jnp.where(is_hidden[..., None], jax.vmap(model.blank)(images), images))


def check_maskable(model: Classifier, image_shape: Sequence[int] | None) -> None:
    """Refuse a model for which the proof of double masking does not hold."""
    if model.stochastic:
        raise ValueError(
            "Double masking needs a model that always gives an image the same answer, and this "
            "one is stochastic."
        )
    if image_shape and model.head(image_shape).task == "regression":
        raise ValueError("Double masking compares classes or labels, and a regression has none.")
