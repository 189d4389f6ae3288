"""Scores of saliency maps: deletion and insertion (Petsiuk, Das and Saenko, BMVC 2018), the
pointing game (Zhang et al., ECCV 2016), and conciseness-preciseness and hallucination (Kolek et
al., CVPR 2023). The functions of one image are pure.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.checks import (
    check_boxes,
    check_count,
    check_ids,
    check_images,
    check_key,
    check_number,
)
from jaxperturb.engine.loop import make_tasks
from jaxperturb.engine.method import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import blend, blur, gaussian_blur, min_max_scale, resize
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.windows import ceil_div
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.schedule import plan
from jaxperturb.types import Progress

SCORES = ("insertion", "deletion", "pointing", "conciseness", "hallucination")
MAX_CURVE_STEPS = 4096
# Insertion starts from the published blur, which grows with images of over 224 pixels.
_BLUR_SIGMA = 5
# An edge is where the smoothed brightness changes by this much from one pixel to the next.
_EDGE_SLOPE = 0.04
_POINTING_TOLERANCE = 15 / 224


@pytree
class Scores:
    """One row for each image in every array.

    Attributes:
        insertion, deletion: (N,) areas under the curves. A good map has high and low ones.
        pointing: (N,) 1 for a hit and 0 for a miss. NaN for an image without a box.
        conciseness: (N,) the share of p that saliency·image keeps, over the share of the image
            that it keeps. NaN for a flat map.
        hallucination: (N,) edges that saliency·image adds, over the image's own. Low is good.
        insertion_curve, deletion_curve: (N, steps + 1) of p, from no pixels to all.
    """

    insertion: Array
    deletion: Array
    pointing: Array
    conciseness: Array
    hallucination: Array
    insertion_curve: Array
    deletion_curve: Array


def ranks(saliency: Array) -> Array:
    """(H, W) places from 0, the most salient first. Ties fall in a fixed random order."""
    shuffled = np.random.default_rng(0).permutation(saliency.size)
    order = jnp.asarray(shuffled)[jnp.argsort(-saliency.ravel()[shuffled], stable=True)]
    places = jnp.arange(saliency.size, dtype=jnp.int32)
    return jnp.zeros_like(places).at[order].set(places).reshape(saliency.shape)


def pointing(saliency: Array, boxes: Array, tolerance: Any = 15) -> Array:
    """The share of the map's maxima within `tolerance` pixels of one of the (K, 4) boxes.

    A box is top, left, bottom and right, half-open. An empty one does not count.
    """

    def squared_gaps(axis: int) -> Array:
        lines = jnp.arange(saliency.shape[axis])[None]
        first, last = boxes[:, axis, None], boxes[:, axis + 2, None] - 1
        return jnp.square(jnp.maximum(first - lines, lines - last).clip(0))

    counts = (boxes[:, 2:] > boxes[:, :2]).all(1)
    near = squared_gaps(0)[:, :, None] + squared_gaps(1)[:, None] <= tolerance**2
    peaks = saliency == saliency.max()
    hits = ((near & counts[:, None, None]).any(0) & peaks).sum()
    return jnp.where(counts.any(), hits / peaks.sum(), jnp.nan)


def edges(image: Array) -> Array:
    """(H, W) booleans: central differences of the mean channel after a blur of σ = 1."""
    grey = jnp.pad(gaussian_blur(image.mean(2), 1.0), 1, "edge")
    slope = jnp.hypot(grey[2:, 1:-1] - grey[:-2, 1:-1], grey[1:-1, 2:] - grey[1:-1, :-2]) / 2
    return slope > _EDGE_SLOPE


def hallucination(image: Array, explanation: Array) -> Array:
    """The explanation's edge pixels over a pixel away from the image's, over the image's."""
    own = edges(image)
    is_far = blur(jnp.float32(own), np.ones(3)) == 0
    return (edges(explanation) & is_far).sum() / jnp.maximum(own.sum(), 1)


@pytree
class _Scorer:
    tolerance: Any
    steps: int = static(default=1)
    group: int = static(default=1)

    def __call__(self, model: Classifier, tasks: Task, keys: Array) -> Scores:
        images, size, steps = tasks.image, tasks.image.shape[1:3], self.steps
        saliency = jax.vmap(lambda m: resize(m, (size[0], size[1])))(tasks.data["maps"])
        scaled, places = jax.vmap(min_max_scale)(saliency), jax.vmap(ranks)(saliency)
        kept = scaled[..., None] * images
        radius = round(_BLUR_SIGMA * max(1, min(size) / 224))
        blurred = jax.vmap(lambda image: gaussian_blur(image, radius, 2 * radius + 1))(images)
        constant = model.blank(images)

        def view(index: Array) -> Array:
            """First the insertions, from none; then the deletions, to all; then `kept`."""
            inserts = index < steps
            share = jnp.where(inserts, index, index - steps + 1) / steps
            masks = jnp.float32((places < jnp.round(share * places[0].size)) == inserts)
            mixed = jax.vmap(blend)(masks, images, jnp.where(inserts, blurred, constant))
            return jnp.where(index < 2 * steps, mixed, kept)

        def probabilities(indices: Array) -> Array:
            logits = model.apply(jax.vmap(view)(indices), jnp.tile(keys, len(indices)))
            return jax.vmap(tasks.head.value, (0, None))(logits, tasks.target)

        indices = jnp.arange(ceil_div(2 * steps + 1, self.group) * self.group)
        found = lax.map(probabilities, indices.reshape(-1, self.group)).reshape(len(indices), -1).T
        whole = tasks.head.value(tasks.logits, tasks.target)[:, None]
        rising = tasks.head.curve(jnp.hstack([found[:, :steps], whole]), whole, found[:, :1])
        later = jnp.hstack([whole, found[:, steps : 2 * steps + 1]])
        later = tasks.head.curve(later, whole, later[:, -2:-1])
        falling, held = later[:, :-1], later[:, -1] / later[:, 0]
        share = kept.sum((1, 2, 3)) / images.sum((1, 2, 3))
        return Scores(
            insertion=jnp.trapezoid(rising, dx=1 / steps),
            deletion=jnp.trapezoid(falling, dx=1 / steps),
            pointing=jax.vmap(pointing, (0, 0, None))(
                saliency, tasks.data["boxes"], self.tolerance
            ),
            conciseness=jnp.where(share > 0, held / share, jnp.nan),
            hallucination=jax.vmap(hallucination)(images, kept),
            insertion_curve=rising,
            deletion_curve=falling,
        )


@jax.jit
def _score_chunk(shared: tuple[_Scorer, Classifier, Array], chunk: tuple[Task, Array]) -> Scores:
    (scorer, model, key), (tasks, ids) = shared, chunk
    return scorer(model, tasks, sample_keys(key, ids))


def _padded_boxes(boxes: Sequence[Any] | None, count: int) -> np.ndarray:
    """(N, K, 4), where K is a power of two so that few programs serve."""
    given = [[]] * count if boxes is None else boxes
    order = "top, left, bottom, right"
    if len(given) != count:
        raise ValueError(f"boxes are ({order}), in one list for each of {count} images.")
    lists = [check_boxes(f"image {number}", own, order) for number, own in enumerate(given)]
    most = max(1, *map(len, lists))
    padded = np.zeros((count, 1 << (most - 1).bit_length(), 4), np.float32)
    for row, own in zip(padded, lists, strict=True):
        row[: len(own)] = own
    return padded


def score_maps(
    model: Classifier,
    images: Any,
    maps: Any,
    targets: Any = None,
    *,
    boxes: Sequence[Any] | None = None,
    steps: int = 32,
    tolerance: float | None = None,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
) -> Scores:
    """Score saliency maps from anywhere. It takes 2·steps + 2 forward passes for each image.

    Args:
        maps: An `Explanation`, or (N, h, w) numbers of any range, high where the image matters.
            They are resized bilinearly to the images.
        targets: By default the explanation's, or else the predictions.
        boxes: For each image, the (top, left, bottom, right) boxes of the target class, in the
            pixels of `images`. `fit_boxes` makes them from a photograph's own.
        steps: The points on each curve, after the first.
        tolerance: How far from a box a hit may lie, in pixels. By default 15 for every 224 of
            the short side.
        key, ids: The noise of a stochastic model, as in `optimize`.
    """
    pixels = check_images(images, model.input_shape)
    count, key, ids = len(pixels), check_key(key), check_ids(ids, len(pixels))
    if hasattr(maps, "saliency"):
        maps, targets = maps.saliency, maps.targets if targets is None else targets
    maps = np.asarray(maps, np.float32)
    if maps.ndim != 3 or len(maps) != count:
        raise ValueError(f"maps are ({count}, h, w), not {maps.shape}. Sum any channels first.")
    if not np.isfinite(maps).all():
        raise ValueError("The maps hold NaN or infinite values.")
    steps = check_count("steps", steps, 1, MAX_CURVE_STEPS)
    data = {"maps": maps, "boxes": _padded_boxes(boxes, count)}
    tasks = make_tasks(model, pixels, targets, key, ids, data)
    chunk, group, _, capacity = plan(count, 2 * steps + 1, model.capacity(pixels.shape[1:]))
    if tolerance is None:
        tolerance = _POINTING_TOLERANCE * min(pixels.shape[1:3])
    scorer = _Scorer(np.float32(check_number("tolerance", tolerance)), steps, group)
    shared = scorer, model.frozen(), key
    return jax.device_put(map_chunks(_score_chunk, shared, (tasks, ids), capacity, progress, chunk))
