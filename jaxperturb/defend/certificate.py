"""Certificates against patches, by PatchCleanser (Xiang, Mahloujifar and Mittal, 2022)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Annotated, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import NotFiniteError
from jaxperturb.defend.double_masking import DoubleMasking
from jaxperturb.defend.mask_set import (
    MAX_MASKS,
    check_maskable,
    mask_set,
    masked_logits,
    patch_bound,
)
from jaxperturb.defend.mask_table import NOT_NEEDED, UNKNOWN, MaskTable, answers
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.result import Result, origin
from jaxperturb.engine.settings import Range
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.ops.windows import Pair, ceil_div
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import Joined, map_chunks, part_of, take_chunk, take_rows
from jaxperturb.runtime.devices import MEGABYTE, check_memory, power_of_two_within
from jaxperturb.runtime.transfers import upload
from jaxperturb.types import AnyArray, Images, Labels, Progress

MaskCount: TypeAlias = Annotated[int, Range(1, MAX_MASKS)]
# Takes the indices of images in a block, their (rows, boxes, 4) boxes and a progress callback, and
# returns the logits of those masked images.
Classify: TypeAlias = Callable[[np.ndarray, np.ndarray, Progress | None], np.ndarray]

# A block of images stays on the device while their tables are filled.
_BLOCK_BYTES = 32 * MEGABYTE
_MAX_BLOCK = 256
# Each round computes this many times the last one's entries for an image. So there are few rounds,
# and at most a third of the passes come after the entry that decides.
_GROWTH = 1.5
# Ranking a table's entries holds about this many copies of it.
_TABLE_COPIES = 8


@pytree
class Certificate(Result):
    """What double masking answers and guarantees, with one row for each image in every array.

    Attributes:
        certified: (N,) whether `predictions` is the label, and stays so under any patch within
            the bound.
        predictions, logits: The defence's, on the images as they came.
        input_logits: (N, classes) of the model without the defence.
        labels: What was to be certified.
        failed_masks: (N, 2 · patches, 4) top, left, bottom and right of two masks under which the
            model is wrong. They are equal if one mask is enough, and zeros for a certified image.
        passes: (N,) how many masked copies were classified.
        size: The (height, width) of the largest patch that the certificates hold for.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(16, 16, 3))
        >>> images = np.full((2, 16, 16, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> jp.certify_patch(model, images, [0, 1], size=4)
        Certificate(2 images: 1 certified against a patch of 4 × 4 pixels)
    """

    certified: AnyArray
    predictions: AnyArray
    logits: AnyArray
    input_logits: AnyArray
    labels: AnyArray
    failed_masks: AnyArray
    passes: AnyArray
    size: Pair = static(default=(0, 0))
    patches: int = static(default=1)

    def _row_shape(self) -> tuple[int, ...]:
        return self.certified.shape

    def _summary(self) -> str:
        threat = describe_threat(self.size, self.patches)
        return f"{np.count_nonzero(self.certified):,} certified against {threat}"


def describe_threat(size: Pair, patches: int) -> str:
    """Such as "a patch of 32 × 32 pixels"."""
    return f"{'a patch' if patches == 1 else f'{patches} patches'} of {size[0]} × {size[1]} pixels"


@jax.jit
def _classify_chunk(shared: tuple[Classifier, Array], chunk: tuple[Array, Array]) -> Array:
    (model, block), (indices, boxes) = shared, chunk
    return masked_logits(model, block[indices], boxes)


def _classifier_of_block(model: Classifier, block: np.ndarray, first: int) -> Classify:
    """Put a block of images on the device. `first` is the index of its first in the whole batch."""
    capacity = model.capacity(block.shape[1:])
    shared = model.frozen(), jax.device_put(upload(block, capacity.device), capacity.device)

    def classify(indices: np.ndarray, boxes: np.ndarray, progress: Progress | None) -> np.ndarray:
        rows = indices.astype(np.int32), boxes
        # With one size of chunk, one program serves every round.
        logits = map_chunks(_classify_chunk, shared, rows, capacity, progress, capacity.batch)
        is_finite = np.isfinite(logits.max(1))
        if not is_finite.all():
            image = first + indices[is_finite.argmin()]
            raise NotFiniteError("The model's logits are NaN or infinite under a mask", image)
        return logits

    return classify


def _needed_entries(table: MaskTable, labels: np.ndarray) -> np.ndarray:
    """Return the (N, K · K) order of the entries that are needed, each above the diagonal."""
    order = np.minimum(table.prediction_order(), table.certificate_order(labels))
    is_above = ~np.tri(order.shape[1], dtype=bool)
    return np.where(is_above, np.minimum(order, order.mT), NOT_NEEDED).reshape(len(order), -1)


def _passes(table: MaskTable) -> np.ndarray:
    return np.triu(table.classes[:, 0] != UNKNOWN).sum((1, 2), np.int32)


def _fill(
    table: MaskTable,
    head: Head,
    labels: np.ndarray,
    masks: np.ndarray,
    classify: Classify,
    wave: int,
    progress: Progress,
) -> None:
    """Compute entries in rounds of at least a `wave`, until every image is decided."""
    count, whole_table = len(labels), len(masks) * (len(masks) + 1) // 2
    classes, quota = np.asarray(table.classes), 1.0
    while True:
        order = _needed_entries(table, labels)
        is_open = order.min(1) < NOT_NEEDED
        if not is_open.any():
            return
        quota = max(quota, ceil_div(wave, int(is_open.sum())))
        next_entries = order.argsort(1, kind="stable")[:, : round(quota)]
        images, ranks = np.nonzero(np.take_along_axis(order, next_entries, 1) < NOT_NEEDED)
        first, second = np.divmod(next_entries[images, ranks], len(masks))

        done = np.where(is_open, _passes(table) / whole_table, 1).sum()
        in_round = part_of(progress, done, len(images) / whole_table, count)
        logits = classify(images, np.hstack([masks[first], masks[second]]), in_round)
        classes[images, :, first, second] = answers(head, logits)
        classes[images, :, second, first] = classes[images, :, first, second]
        quota *= _GROWTH


def _certify_block(
    head: Head,
    masks: np.ndarray,
    wave: int,
    classify: Classify,
    count: int,
    labels: np.ndarray | None,
    progress: Progress,
) -> Certificate:
    # An empty mask gives the model's own answer, from the same compiled program.
    single_masks = np.concatenate([np.zeros_like(masks[:1]), masks])
    boxes = np.tile(single_masks, (count, 2, 1))
    images = np.arange(count).repeat(len(single_masks))
    logits = classify(images, boxes, None).reshape(count, len(single_masks), -1)
    input_logits, diagonal_logits = logits[:, 0], logits[:, 1:]

    table = MaskTable.from_diagonal(head, diagonal_logits)
    # Without labels, only the majority's class can be certified.
    wanted = np.asarray(table.majority() if labels is None else labels).reshape(count, -1)
    _fill(table, head, wanted, masks, classify, wave, progress)

    is_wrong = np.asarray(table.wrong_entries(wanted))
    certified = np.asarray(~is_wrong.any((1, 2)))
    # One mask that is wrong by itself says more than a pair.
    blame = is_wrong * (1 + np.eye(len(masks), dtype=np.int8))
    first, second = np.divmod(blame.reshape(count, -1).argmax(1), len(masks))
    failed_masks = np.where(certified[:, None, None], 0, np.hstack([masks[first], masks[second]]))
    defended_logits = table.deciding_logits(diagonal_logits)
    predictions = head.predict(defended_logits)
    return Certificate(
        certified,
        predictions,
        defended_logits,
        input_logits,
        predictions if labels is None else labels,
        failed_masks,
        _passes(table),
    )


@declare()
def certify_patch(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    size: int | Pair | None = None,
    masks: MaskCount = 6,
    patches: MaskCount = 1,
    progress: Progress | None = None,
) -> Certificate:
    """Prove for each image that no patch up to a size can change the answer of `DoubleMasking`.

    An image is certified if the model gives its label under every two masks of the set. The proof
    holds for a patch of any content and at any place, and for the model behind `DoubleMasking`
    with the same settings. It says nothing of the model without that defence.

    Work on an image stops at its first wrong answer. All passes are in full float32.

    Args:
        model: The classifier, without the defence. It must not be stochastic.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: The right answers, one or one for each image. By default the defence's own.
        size: The largest patch, as its side or (height, width). By default 32 pixels for every
            224 of the image.
        masks: The number of masks along each side. A certificate takes 666 passes with 6, and 45
            with 3, which certifies fewer images.
        patches: How many patches an image may have.
        progress: Called with the images that are done, and the images in all.

    Returns:
        Which images are certified, and the defence's predictions.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(16, 16, 3))
        >>> images = np.full((2, 16, 16, 3), [0, 0.02, 0], np.float32)
        >>> images[0, :, :, 0] = 1  # red all over
        >>> images[1, :5, :5, 0] = 1  # red only in a corner, which a mask can hide
        >>> jp.certify_patch(model, images, 0, size=4).certified.tolist()
        [True, False]
    """
    pixels = compact_pixels_for(model, images)
    count, shape = len(pixels), pixels.shape[1:]
    check_maskable(model, shape)
    if isinstance(model.defender, DoubleMasking):
        raise ValueError("A certificate applies the masks itself, so give the undefended model.")
    head, bound = model.head(shape), patch_bound(size, shape)
    boxes = mask_set(shape, bound, masks, patches)
    rows = None if labels is None else model.check_labels("labels", labels, pixels.shape)

    tables = model.class_count(shape) if head.task == "multilabel" else 1
    table_bytes = 4 * tables * len(boxes) ** 2
    check_memory("The table of one image's masks", _TABLE_COPIES * table_bytes)
    block_size = power_of_two_within(_BLOCK_BYTES / (4 * prod(shape) + table_bytes), _MAX_BLOCK)
    capacity = model.capacity(shape)
    certify = partial(_certify_block, head, boxes, capacity.batch * capacity.lanes)
    results = Joined(count)
    for first in range(0, count, block_size):
        classify = _classifier_of_block(model, take_chunk(pixels, first, block_size), first)
        in_block = min(block_size, count - first)
        block_labels = take_rows(rows, slice(first, first + in_block))
        block_progress = part_of(progress, first, in_block, count)
        results.add(certify(classify, in_block, block_labels, block_progress))
        block_progress(in_block, in_block)
    return replace(results.arrays, size=bound, patches=patches, **origin(model, pixels)).as_jax()
