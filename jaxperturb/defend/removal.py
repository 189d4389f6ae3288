"""`remove_patch`: find an adversarial patch without knowing its class, and paint it out."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import as_pixels, check_ids, check_images, check_key, check_logits, is_traced
from jaxperturb.defend.boxes import inside
from jaxperturb.defend.guard import Guard, restore
from jaxperturb.defend.inpainter import Inpainter, fill_holes
from jaxperturb.model.classifier import LONG_JOB, Classifier
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import Progress


@pytree
class Defence:
    """One row for each image in every array.

    Attributes:
        found: (N,) whether a patch was found, and so the image changed.
        score: (N,) which is compared with the threshold. 0 where there is no confirmed candidate.
        box: (N, 4) top, left, bottom and right, half-open. Zeros where nothing was found.
        restored: (N, H, W, C). Outside the box it is the input, bit for bit.
        predictions, logits: On `restored`.
        input_logits: On the image as it came.
        candidate: (N, 4) the box that was scored, found or not.
        stages: If asked for, (N, H, W) maps of the steps, in [0, 1].
    """

    found: Array
    score: Array
    box: Array
    restored: Array
    predictions: Array
    logits: Array
    input_logits: Array
    candidate: Array
    stages: dict[str, Array]


def _defend(stages: bool, shared: tuple[Any, ...], chunk: tuple[Array, Array]) -> Defence:
    (guard, model, network, key), (images, ids) = shared, chunk
    keys = sample_keys(key, ids)
    seen = guard.inspect(model, images, keys)
    restored, logits = restore(model, network, images, seen, keys)
    box, score, maps = seen.candidate
    return Defence(
        found=seen.found,
        score=score,
        box=jnp.where(seen.found[:, None], box, 0),
        restored=restored,
        predictions=model.head(images.shape[1:]).predict(logits),
        logits=logits,
        input_logits=seen.logits,
        candidate=box,
        stages=jax.tree.map(jnp.float32, maps) if stages else {},
    )


_DEFEND_CHUNK = {stages: jax.jit(partial(_defend, stages)) for stages in (False, True)}


def remove_patch(
    model: Classifier,
    images: Any,
    *,
    inpainter: Inpainter | None = None,
    threshold: float | None = None,
    preset: str | None = None,
    confirm: bool | None = None,
    layer: str | None = None,
    stages: bool = False,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
) -> Defence:
    """Look for one patch in each image, fill its box, and classify again.

    It also runs under `jit`, `vmap` and `grad`, where it checks only shapes.

    Args:
        inpainter: From `torch_bridge.load_inpainter`. By default the fill of `fill_holes`.
        threshold: The least score that counts as a patch: 1 by default, and 0 as published.
        preset: "default", or "published", whose score is the density of the Grad-CAM map.
        confirm: Count a candidate only if the default fill of it changes the prediction. On by
            default, and off as published.
        layer: Grad-CAM's layer.
        stages: Also return the maps of the steps.
        key, ids: The noise of a stochastic model, as in `optimize`.
    """
    key = check_key(key)
    traced = is_traced(model, images, threshold, key, ids)
    pixels: Any = as_pixels(images) if traced else check_images(images, model.input_shape)
    count, shape = len(pixels), pixels.shape[1:]
    guard = Guard.checked(model, shape, preset, layer, threshold=threshold, confirm=confirm)
    ids = ids if is_traced(ids) else check_ids(ids, count)
    defend = _DEFEND_CHUNK[bool(stages)]
    if traced:
        network = inpainter and inpainter.network(shape)
        return defend((guard, model, network, key), (pixels, ids))

    shared = guard, model.frozen(long_job=count >= LONG_JOB, layers=[guard.layer]), None, key
    result = map_chunks(defend, shared, (pixels, ids), model.capacity(shape), progress)
    check_logits(result.input_logits, model.head(shape))
    # A network costs many times the rest, so it paints only the images that need it.
    if inpainter and len(rows := np.flatnonzero(result.found)):
        result.restored[rows] = fill_holes(
            pixels[rows], inside(result.box[rows], shape, np), inpainter
        )
        result.logits[rows] = model(result.restored[rows], key=key, ids=ids[rows])
        result.predictions[:] = model.head(shape).predict(result.logits)
    return jax.device_put(result)


@jax.jit
def _locate_chunk(shared: tuple[Any, ...], chunk: tuple[Array, Array]) -> tuple[Array, Array]:
    (guard, model, key), (images, ids) = shared, chunk
    seen = guard.inspect(model, images, sample_keys(key, ids))
    return seen.candidate.box, seen.logits


def locate_patch(
    model: Classifier, images: Any, *, preset: str | None = None, layer: str | None = None
) -> Array:
    """(N, 4) boxes of `Defence.candidate` alone, for one pass through the model instead of two."""
    pixels = check_images(images, model.input_shape)
    count, shape = len(pixels), pixels.shape[1:]
    guard = Guard.checked(model, shape, preset, layer, confirm=False)
    shared = guard, model.frozen(long_job=count >= LONG_JOB, layers=[guard.layer]), check_key(0)
    rows = pixels, check_ids(None, count)
    boxes, logits = map_chunks(_locate_chunk, shared, rows, model.capacity(shape))
    check_logits(logits, model.head(shape))
    return jax.device_put(boxes)
