"""Trying a patch on images, at random places or at given ones."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.patch import Patch
from jaxperturb.attack.placement import (
    check_corners,
    check_moves,
    covered_box,
    draw_placement,
    paste,
)
from jaxperturb.checks import check_ids, check_images, check_key, round_to_8_bit
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import map_chunks


@pytree
class PatchTrial:
    """One row for each image in every array.

    Attributes:
        patched: (N, H, W, C) on the 8-bit grid, so that a PNG holds them exactly.
        box: (N, 4) top, left, bottom and right of the patch, half-open.
        logits, predictions: From a forward pass on `patched`.
        success: (N,) whether `predictions` is the patch's target.
    """

    patched: Array
    box: Array
    logits: Array
    predictions: Array
    success: Array


@jax.jit
def _place_chunk(shared: tuple[Any, ...], chunk: tuple[Any, ...]) -> tuple[Array, Array]:
    (mask, moves, key), (images, patches, corners, ids) = shared, chunk
    size = images.shape[1], images.shape[2]

    def place(image: Array, patch: Array, corner: Array | None, key: Array) -> tuple[Array, Array]:
        placement = draw_placement(key, mask, size, *moves)
        placement = placement if corner is None else placement._replace(corner=corner)
        return paste(image, patch, mask, placement), covered_box(mask, placement, size)

    return jax.vmap(place)(images, patches, corners, sample_keys(key, ids))


def try_patch(
    model: Classifier,
    images: Any,
    patch: Patch,
    *,
    corners: Any = None,
    max_angle: float = 0,
    scales: tuple[float, float] = (1, 1),
    key: Array | int = 0,
    ids: Any = None,
) -> PatchTrial:
    """Put the patch on each image, and classify it. `patch` is one, or one for each image.

    Args:
        corners: (row, column), one or one for each image. By default uniformly random.
        max_angle, scales: As in `train_patch`.
        key, ids: An image's placement depends only on them, as in `optimize`.
    """
    pixels = check_images(images, model.input_shape)
    count, key, ids = len(pixels), check_key(key), check_ids(ids, len(pixels))
    targets = np.asarray(patch.target)
    if patch.pixels.ndim == 3:
        targets = np.broadcast_to(targets, (count, *targets.shape))
    targets = model.check_labels("the patch's target", targets, pixels.shape)
    sides = patch.mask.shape[0], patch.mask.shape[1]
    if patch.pixels.shape[-1] != pixels.shape[-1] or np.greater(sides, pixels.shape[1:3]).any():
        raise ValueError(
            f"A {patch.pixels.shape[-3:]} patch does not fit {pixels.shape[1:]} images."
        )
    moves = check_moves(sides, pixels.shape[1:3], max_angle, scales)
    corners = None if corners is None else check_corners(corners, sides, pixels.shape)
    patches = np.broadcast_to(patch.pixels, (count, *patch.pixels.shape[-3:]))
    shared, rows = (patch.mask, moves, key), (pixels, patches, corners, ids)
    patched, box = map_chunks(_place_chunk, shared, rows, model.capacity(pixels.shape[1:]))
    patched = round_to_8_bit(patched.clip(0, 1))
    logits = np.asarray(model(patched, key=key, ids=ids))
    head = model.head(pixels.shape[1:])
    success = head.agrees(logits, targets)
    fields: tuple[Any, ...] = patched, box, logits, head.predict(logits), success
    return jax.device_put(PatchTrial(*fields))
