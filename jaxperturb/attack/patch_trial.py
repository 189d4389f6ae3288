"""Trying a patch on images, at random places or at given ones."""

from __future__ import annotations

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.patch import Patch
from jaxperturb.attack.placement import (
    Corners,
    check_corners,
    check_rotation_and_scale,
    covered_box,
    draw_placement,
    paste,
)
from jaxperturb.checks import check_ids, check_key, round_to_8_bit
from jaxperturb.engine.result import Result, origin
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import AnyArray, Ids, Images, Key, PyTree


@pytree
class PatchTrial(Result):
    """Patched images, with one row for each image in every array.

    Attributes:
        patched: (N, H, W, C) on the 8-bit grid, so that a PNG holds them exactly.
        box: (N, 4) top, left, bottom and right of the patch, half-open.
        logits, predictions: From a forward pass on `patched`.
        success: (N,) whether `predictions` is the patch's target.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> jp.try_patch(model, images, jp.train_patch(model, images, 2, size=4, steps=10))
        PatchTrial(2 images: 2 succeeded)
    """

    patched: AnyArray
    box: AnyArray
    logits: AnyArray
    predictions: AnyArray
    success: AnyArray

    def _row_shape(self) -> tuple[int, ...]:
        return self.success.shape

    def _summary(self) -> str:
        return f"{np.count_nonzero(self.success):,} succeeded"


@jax.jit
def _place_chunk(shared: PyTree, chunk: PyTree) -> tuple[Array, Array]:
    (mask, moves, key), (images, patches, corners, ids) = shared, chunk
    size = images.shape[1], images.shape[2]

    def place(image: Array, patch: Array, corner: Array | None, key: Array) -> tuple[Array, Array]:
        placement = draw_placement(key, mask, size, *moves)
        placement = placement if corner is None else placement._replace(corner=corner)
        return paste(image, patch, mask, placement), covered_box(mask, placement, size)

    return jax.vmap(place)(images, patches, corners, sample_keys(key, ids))


def try_patch(
    model: Classifier,
    images: Images,
    patch: Patch,
    *,
    corners: Corners | None = None,
    max_angle: float = 0.0,
    scales: tuple[float, float] = (1.0, 1.0),
    key: Key = 0,
    ids: Ids | None = None,
) -> PatchTrial:
    """Put a patch on each image, and classify it.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        patch: One patch, or one for each image.
        corners: (row, column), one or one for each image. By default uniformly random.
        max_angle: The patch is turned by up to this many degrees either way.
        scales: The least and the most that the patch is scaled by.
        key: A seed or a JAX key. A placement depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.

    Returns:
        The patched images, where the patch lies, and whether it brought about its target.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> blue = np.tile(np.float32([0, 0, 1]), (4, 4, 1))
        >>> patch = jp.Patch(blue, np.ones((4, 4), np.float32), np.array(2), {})
        >>> trial = jp.try_patch(model, images, patch, corners=(1, 2))
        >>> trial.box[0].tolist(), trial.success.tolist()
        ([1, 2, 5, 6], [True, True])
    """
    pixels = pixels_for(model, images)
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
    moves = check_rotation_and_scale(sides, pixels.shape[1:3], max_angle, scales)
    corners = None if corners is None else check_corners(corners, sides, pixels.shape)
    patches = np.broadcast_to(patch.pixels, (count, *patch.pixels.shape[-3:]))
    shared, rows = (patch.mask, moves, key), (pixels, patches, corners, ids)
    patched, box = map_chunks(_place_chunk, shared, rows, model.capacity(pixels.shape[1:]))
    patched = round_to_8_bit(patched.clip(0, 1))
    logits = np.asarray(model(patched, key=key, ids=ids))
    head = model.head(pixels.shape[1:])
    predictions, success = head.predict(logits), head.agrees(logits, targets)
    trial = PatchTrial(patched, box, logits, predictions, success, **origin(model, pixels))
    return trial.as_jax()
