"""Finding adversarial patches without knowing their classes, and painting them out."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import as_pixels, check_ids, check_key, is_traced
from jaxperturb.defend.boxes import union_mask
from jaxperturb.defend.guard import Guard
from jaxperturb.defend.inpainter import Inpainter, fill_holes
from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.result import Result, origin
from jaxperturb.engine.settings import Range
from jaxperturb.explain.grad_cam import class_evidence
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.backend import full_float32
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import AnyArray, Ids, Images, Key, Progress

Threshold: TypeAlias = Annotated[float, Range(0)]
PatchCount: TypeAlias = Annotated[int, Range(1, 64)]
# The published code has no test of whether a patch is there.
PRESETS: Presets = {
    "default": {},
    "published": {"threshold": 0.0, "confirm": False, "max_patches": 1},
}


@pytree
class Defence(Result):
    """Defended images, with one row for each image in every array.

    Attributes:
        found: (N,) whether a patch was found, and so the image changed.
        score: (N,) which is compared with the threshold. 0 where there is no confirmed candidate.
        box: (N, 4) top, left, bottom and right of the first patch, half-open. Zeros where nothing
            was found.
        boxes: (N, max_patches, 4) the same of every patch, and zeros after the last.
        restored: (N, H, W, C). Outside the boxes it is the input, bit for bit.
        predictions, logits: On `restored`.
        input_logits: (N, classes) on the image as it came.
        candidate: (N, 4) the first box that was scored, whether it counted or not.
        stages: If they were asked for, (N, H, W) maps of the steps to that box, in [0, 1].

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> from jax.ad_checkpoint import checkpoint_name
        >>> def network(x):
        ...     return 8 * checkpoint_name(x, "features").mean((1, 2))
        >>> model = jp.Classifier(network, input_shape=(32, 32, 3))
        >>> images = np.full((2, 32, 32, 3), [0.55, 0.5, 0.45], np.float32)  # of class 0, red
        >>> images[1, 4:16, 8:20] = np.random.default_rng(0).random((12, 12, 3)) + [-0.6, 0, 0.4]
        >>> images = images.clip(0, 1)
        >>> jp.remove_patch(model, images)
        Defence(2 images: a patch found in 1)
    """

    found: AnyArray
    score: AnyArray
    box: AnyArray
    restored: AnyArray
    predictions: AnyArray
    logits: AnyArray
    input_logits: AnyArray
    candidate: AnyArray
    stages: dict[str, AnyArray]
    boxes: AnyArray | None = None

    def patch_boxes(self) -> np.ndarray:
        """Return the (patches, 4) boxes of one image's result, without the empty ones."""
        boxes = np.reshape(self.box if self.boxes is None else self.boxes, (-1, 4))
        return boxes[boxes[:, 2] > boxes[:, 0]]

    def _row_shape(self) -> tuple[int, ...]:
        return self.found.shape

    def _summary(self) -> str:
        return f"a patch found in {np.count_nonzero(self.found):,}"


def _defend(
    shared: tuple[Guard, Classifier, Array],
    chunk: tuple[Array, Array],
    *,
    with_stages: bool,
    needs_gradient: bool = False,
) -> Defence:
    (guard, model, key), (images, ids) = shared, chunk
    keys = sample_keys(key, ids)
    with full_float32():
        seen = guard.inspect(model, images, keys)
        restored = guard.restore(images, seen)
        logits = model.apply(restored, keys) if needs_gradient else seen.filled_logits
    box, score, stages = seen.candidate
    return Defence(
        found=seen.found,
        score=score,
        box=seen.boxes[:, 0],
        boxes=seen.boxes,
        restored=restored,
        predictions=model.head(images.shape[1:]).predict(logits),
        logits=logits,
        input_logits=seen.logits,
        candidate=box,
        stages=jax.tree.map(jnp.float32, stages) if with_stages else {},
    )


@jax.jit
def _defend_chunk(shared: tuple[Guard, Classifier, Array], chunk: tuple[Array, Array]) -> Defence:
    return _defend(shared, chunk, with_stages=False)


@jax.jit
def _defend_chunk_with_stages(
    shared: tuple[Guard, Classifier, Array], chunk: tuple[Array, Array]
) -> Defence:
    return _defend(shared, chunk, with_stages=True)


@declare(presets=PRESETS)
def remove_patch(
    model: Classifier,
    images: Images,
    *,
    inpainter: Inpainter | None = None,
    threshold: Threshold = 1.0,
    preset: str | None = None,
    confirm: bool = True,
    max_patches: PatchCount = 4,
    layer: str | None = None,
    stages: bool = False,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
) -> Defence:
    """Look for patches in each image, fill their boxes, and classify again.

    The function also runs under `jit`, `vmap` and `grad`, where it checks only shapes.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        inpainter: DeepFill or LaMa, from `torch_bridge.load_inpainter`. By default a smooth fill
            that needs no weights.
        threshold: The least score that counts as a patch.
        preset: "default", or "published", whose score is the density of the Grad-CAM map.
        confirm: Count an image's boxes only if filling them smoothly changes the prediction.
        max_patches: The most patches to remove from one image.
        layer: Grad-CAM's layer, such as layer4. By default the last feature map.
        stages: Also return the maps of the steps.
        key: A seed or a JAX key, for the noise of a stochastic model.
        ids: (N,) numbers that select each image's noise. By default the images' positions.
        progress: Called with the images that are done, and the images in all.

    Returns:
        Where a patch was found, the restored images, and the predictions on them.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> from jax.ad_checkpoint import checkpoint_name
        >>> def network(x):
        ...     return 8 * checkpoint_name(x, "features").mean((1, 2))
        >>> model = jp.Classifier(network, input_shape=(32, 32, 3))
        >>> images = np.full((2, 32, 32, 3), [0.55, 0.5, 0.45], np.float32)  # of class 0, red
        >>> images[1, 4:16, 8:20] = np.random.default_rng(0).random((12, 12, 3)) + [-0.6, 0, 0.4]
        >>> images = images.clip(0, 1)
        >>> defence = jp.remove_patch(model, images)
        >>> defence.box[1].tolist(), defence.predictions.tolist()
        ([4, 8, 16, 20], [0, 0])
    """
    key = check_key(key)
    traced = is_traced(model, images, threshold, key, ids)
    pixels = as_pixels(images) if traced else pixels_for(model, images)
    count, shape = len(pixels), pixels.shape[1:]
    guard = Guard.for_model(model, shape, preset, layer, threshold, confirm, max_patches)
    if traced:
        guard = replace(guard, network=inpainter.network(shape) if inpainter else None)
        rows = jnp.asarray(pixels), jnp.asarray(ids if is_traced(ids) else check_ids(ids, count))
        result = _defend((guard, model, key), rows, with_stages=stages, needs_gradient=True)
        return replace(result, **origin(model, pixels))

    defend = _defend_chunk_with_stages if stages else _defend_chunk
    head, ids = model.head(shape), check_ids(ids, count)
    shared = guard, model.frozen(long_job=count >= LONG_JOB, layers=[guard.layer]), key
    result = map_chunks(defend, shared, (pixels, ids), model.capacity(shape), progress)
    head.check_logits(result.input_logits)
    # A network costs many times the rest, so it paints only the images that need it.
    if inpainter and result.found.any():
        holes = union_mask(result.boxes[result.found], shape, np)
        painted = fill_holes(pixels[result.found], holes, inpainter)
        result.restored[result.found] = painted
        result.logits[result.found] = model(painted, key=key, ids=ids[result.found])
        result.predictions[:] = head.predict(result.logits)
    return replace(result, **origin(model, pixels)).as_jax()


@declare(presets=PRESETS)
def defended(
    model: Classifier,
    *,
    inpainter: Inpainter | None = None,
    threshold: Threshold = 1.0,
    preset: str | None = None,
    confirm: bool = True,
    max_patches: PatchCount = 4,
    layer: str | None = None,
) -> Classifier:
    """Put a model behind `remove_patch`, as one Classifier for attacks to adapt to.

    Gradients pass through the fill, with the boxes held fixed. `train_patch` adapts to the defence.

    Args:
        model: The classifier. It needs an `input_shape`.
        inpainter: DeepFill or LaMa, from `torch_bridge.load_inpainter`. By default a smooth fill
            that needs no weights.
        threshold: The least score that counts as a patch.
        preset: "default", or "published", whose score is the density of the Grad-CAM map.
        confirm: Count an image's boxes only if filling them smoothly changes the prediction.
        max_patches: The most patches to remove from one image.
        layer: Grad-CAM's layer, such as layer4. By default the last feature map.

    Returns:
        The Classifier whose logits are those of `remove_patch` with the same settings.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> from jax.ad_checkpoint import checkpoint_name
        >>> def network(x):
        ...     return 8 * checkpoint_name(x, "features").mean((1, 2))
        >>> model = jp.Classifier(network, input_shape=(32, 32, 3))
        >>> images = np.full((2, 32, 32, 3), [0.55, 0.5, 0.45], np.float32)  # of class 0, red
        >>> images[1, 4:16, 8:20] = np.random.default_rng(0).random((12, 12, 3)) + [-0.6, 0, 0.4]
        >>> images = images.clip(0, 1)
        >>> model(images).argmax(1).tolist(), jp.defended(model)(images).argmax(1).tolist()
        ([0, 1], [0, 0])
    """
    shape = model.input_shape
    if shape is None:
        raise ValueError("Give the Classifier an input_shape.")
    guard = Guard.for_model(model, shape, preset, layer, threshold, confirm, max_patches)
    return replace(guard, network=inpainter.network(shape) if inpainter else None)(model)


@jax.jit
def _locate_chunk(
    shared: tuple[Guard, Classifier, Array], chunk: tuple[Array, Array]
) -> tuple[Array, Array]:
    (guard, model, key), (images, ids) = shared, chunk
    evidence, _, logits = class_evidence(model, guard.layer, images, sample_keys(key, ids))
    return guard.candidates(images, evidence).box, logits


@declare(presets=PRESETS)
def locate_patch(
    model: Classifier, images: Images, *, preset: str | None = None, layer: str | None = None
) -> Array:
    """Find each image's likeliest box for a patch, in only one pass through the model.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        preset: "default" or "published".
        layer: Grad-CAM's layer, such as layer4. By default the last feature map.

    Returns:
        (N, 4) top, left, bottom and right: the `candidate` of `remove_patch`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> from jax.ad_checkpoint import checkpoint_name
        >>> def network(x):
        ...     return 8 * checkpoint_name(x, "features").mean((1, 2))
        >>> model = jp.Classifier(network, input_shape=(32, 32, 3))
        >>> images = np.full((2, 32, 32, 3), [0.55, 0.5, 0.45], np.float32)  # of class 0, red
        >>> images[1, 4:16, 8:20] = np.random.default_rng(0).random((12, 12, 3)) + [-0.6, 0, 0.4]
        >>> images = images.clip(0, 1)
        >>> jp.locate_patch(model, images)[1].tolist()
        [4, 8, 16, 20]
    """
    pixels = pixels_for(model, images)
    count, shape = len(pixels), pixels.shape[1:]
    guard = Guard.for_model(model, shape, preset, layer, threshold=0, confirm=False, max_patches=1)
    shared = guard, model.frozen(long_job=count >= LONG_JOB, layers=[guard.layer]), check_key(0)
    rows = pixels, check_ids(None, count)
    boxes, logits = map_chunks(_locate_chunk, shared, rows, model.capacity(shape))
    model.head(shape).check_logits(logits)
    return as_jax(boxes)
