"""Scores of saliency maps: deletion and insertion (Petsiuk, Das and Saenko, BMVC 2018), the
pointing game (Zhang et al., ECCV 2016), ROAD, and conciseness-preciseness and hallucination (Kolek
et al., CVPR 2023). The functions of one image are pure.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import check_boxes, check_count, check_number
from jaxperturb.engine.result import Result
from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import Variant, VariantMethod
from jaxperturb.explain import road
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.information import retained_information
from jaxperturb.explain.maps import Maps, check_maps, ranks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.filters import blend, blur, gaussian_blur, min_max_scale, resize
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import AnyArray, Classes, Ids, Images, Key, Progress

# One image's boxes: (K, 4), or one box.
Boxes: TypeAlias = AnyArray | Sequence[float] | Sequence[Sequence[float]]
# Each score, and what it means.
SCORES = {
    "insertion": (
        "How soon the target returns as the most salient pixels are restored. Higher is better."
    ),
    "deletion": (
        "How much of the target stays as the most salient pixels are removed. Lower is better."
    ),
    "road": (
        "How much more of the target goes with the most salient pixels than with the least salient "
        "ones, if the holes are filled in. Higher is better."
    ),
    "pointing": "Whether the map's maximum lies at a box of the object. Higher is better.",
    "conciseness": (
        "How much of the target the map keeps, for the pixels that it keeps. Higher is better."
    ),
    "conciseness_l1": "The same, for the L1 norm of the pixels or coefficients. Higher is better.",
    "conciseness_entropy": "The same, for their entropy. Higher is better.",
    "hallucination": "Edges that the map adds to the image's own. Lower is better.",
}
MAX_CURVE_STEPS = 4096
# Insertion starts from the published blur, which grows with images of over 224 pixels.
_BLUR_SIGMA = 5
# An edge is where the smoothed brightness changes by this much from one pixel to the next.
_EDGE_SLOPE = 0.04
_POINTING_TOLERANCE = 15 / 224


@pytree
class Scores(Result):
    """The scores of saliency maps, with one row for each image in every array.

    Attributes:
        insertion, deletion: (N,) areas under the curves. A good map has a high and a low one.
        pointing: (N,) 1 for a hit and 0 for a miss. NaN for an image without a box.
        conciseness: (N,) the fraction of the probability that the masked image keeps, over the
            fraction of the image that it keeps. NaN for a flat map. The masked image is
            saliency·image, or `perturbed` for a mask on coefficients.
        hallucination: (N,) edges that the masked image adds, over the image's own. Low is good.
        insertion_curve, deletion_curve: (N, steps + 1) the probability, from no pixels to all.
        road: (N,) half of the mean probability after removing the least salient 10 to 90% of the
            pixels, minus that after removing the most salient. High is good.
        conciseness_l1, conciseness_entropy: (N,) as `conciseness`, over the fractions that are kept
            of the L1 norm and of the entropy's exponential, of the pixels or the coefficients.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> scores = jp.score_maps(model, images, images[..., 0], targets=0, steps=4)
        >>> scores[0].deletion_curve.shape
        (5,)
    """

    insertion: AnyArray
    deletion: AnyArray
    pointing: AnyArray
    conciseness: AnyArray
    hallucination: AnyArray
    insertion_curve: AnyArray
    deletion_curve: AnyArray
    road: AnyArray
    conciseness_l1: AnyArray
    conciseness_entropy: AnyArray

    def _row_shape(self) -> tuple[int, ...]:
        return self.insertion.shape

    def _summary(self) -> str:
        insertion, deletion = np.asarray(self.insertion).mean(), np.asarray(self.deletion).mean()
        return f"mean insertion {insertion:.3f}, mean deletion {deletion:.3f}"


def pointing(saliency: Array, boxes: Array, tolerance: ArrayLike = 15) -> Array:
    """The fraction of the map's maxima within `tolerance` pixels of one of the (K, 4) boxes.

    A box is top, left, bottom and right, half-open. An empty one does not count.
    """

    def squared_gaps(axis: int) -> Array:
        lines = jnp.arange(saliency.shape[axis])[None]
        first, last = boxes[:, axis, None], boxes[:, axis + 2, None] - 1
        return jnp.square(jnp.maximum(first - lines, lines - last).clip(0))

    is_real = (boxes[:, 2:] > boxes[:, :2]).all(1)
    near = squared_gaps(0)[:, :, None] + squared_gaps(1)[:, None] <= tolerance**2
    peaks = saliency == saliency.max()
    hits = ((near & is_real[:, None, None]).any(0) & peaks).sum()
    return jnp.where(is_real.any(), hits / peaks.sum(), jnp.nan)


def edges(image: Array) -> Array:
    """(H, W) booleans: central differences of the mean channel after a blur of σ = 1."""
    grey = jnp.pad(gaussian_blur(image.mean(2), 1.0), 1, "edge")
    slope = jnp.hypot(grey[2:, 1:-1] - grey[:-2, 1:-1], grey[1:-1, 2:] - grey[1:-1, :-2]) / 2
    return slope > _EDGE_SLOPE


def hallucination(image: Array, explanation: Array) -> Array:
    """Count the explanation's edge pixels that touch none of the image's, per one of those."""
    true_edges = edges(image)
    is_far = blur(jnp.float32(true_edges), np.ones(3)) == 0
    return (edges(explanation) & is_far).sum() / jnp.maximum(true_edges.sum(), 1)


@pytree
class _Scorer(VariantMethod):
    """The variants are the insertions from none, the deletions to all, and the masked image."""

    tolerance: float
    steps: int = static(default=1)

    @property
    def variants(self) -> int:
        return 2 * self.steps + 1

    def prepare(self, model: Classifier, task: Task) -> Task:
        image = task.image
        height, width, _ = image.shape
        saliency = resize(task.data["map"], (height, width))
        sigma = round(_BLUR_SIGMA * max(1, min(height, width) / 224))
        masked = task.data.get("masked", min_max_scale(saliency)[..., None] * image)
        prepared = {
            "saliency": saliency,
            "ranks": ranks(saliency),
            "masked": masked,
            "retained": task.data.get("retained", retained_information(masked, image)),
            "blurred": gaussian_blur(image, sigma, 2 * sigma + 1),
            "blank": model.blank(image),
        }
        return replace(task, data=task.data | prepared)

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        data, inserts = task.data, number < self.steps
        fraction = jnp.where(inserts, number, number - self.steps + 1) / self.steps
        is_salient = data["ranks"] < jnp.round(fraction * data["ranks"].size)
        fill = jnp.where(inserts, data["blurred"], data["blank"])
        mixed = blend(jnp.float32(is_salient == inserts), task.image, fill)
        return jnp.where(number < 2 * self.steps, mixed, data["masked"])

    def contribution(self, task: Task, variant: Variant) -> Array:
        """The target's probability, at this variant's place in a row of zeros."""
        is_own_place = jnp.arange(self.variants) == variant.number
        return jnp.where(is_own_place, task.head.value(variant.logits, task.target), 0)

    def finish(self, total: Array, task: Task) -> Scores:
        head, masked = task.head, task.data["masked"]
        inserted, deleted, of_masked = jnp.split(total, [self.steps, 2 * self.steps])
        whole = head.value(task.logits, task.target)[None]
        rising = head.curve(jnp.concatenate([inserted, whole]), whole, inserted[:1])
        falling = head.curve(jnp.concatenate([whole, deleted]), whole, deleted[-1:])
        probability_kept = head.curve(of_masked, whole, deleted[-1:])[0] / falling[0]
        image_kept = masked.sum() / task.image.sum()
        kept = jnp.append(image_kept, task.data["retained"])
        by_pixels, by_l1, by_entropy = jnp.where(image_kept > 0, probability_kept / kept, jnp.nan)
        most_first, least_first = jnp.split(head.curve(task.data["road"], whole, deleted[-1:]), 2)
        return Scores(
            insertion=jnp.trapezoid(rising, dx=1 / self.steps),
            deletion=jnp.trapezoid(falling, dx=1 / self.steps),
            pointing=pointing(task.data["saliency"], task.data["boxes"], self.tolerance),
            conciseness=by_pixels,
            conciseness_l1=by_l1,
            conciseness_entropy=by_entropy,
            road=(least_first - most_first).mean() / 2,
            hallucination=hallucination(task.image, masked),
            insertion_curve=rising,
            deletion_curve=falling,
            head=head,
        )


def padded_boxes(boxes: Sequence[Boxes] | None, count: int) -> np.ndarray:
    """(N, K, 4) boxes, padded with empty ones. K is a power of two, so few programs serve."""
    if boxes is None:
        return np.zeros((count, 1, 4), np.float32)
    order = "top, left, bottom, right"
    if len(boxes) != count:
        raise ValueError(f"boxes are ({order}), in one list for each of {count} images.")
    lists = [check_boxes(f"image {row}", boxes[row], order) for row in range(count)]
    most = max(1, *map(len, lists))
    padded = np.zeros((count, 2 ** (most - 1).bit_length(), 4), np.float32)
    for row, image_boxes in zip(padded, lists, strict=True):
        row[: len(image_boxes)] = image_boxes
    return padded


def score_maps(
    model: Classifier,
    images: Images,
    maps: Explanation | Maps,
    targets: Classes | None = None,
    *,
    boxes: Sequence[Boxes] | None = None,
    steps: int = 32,
    tolerance: float | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
) -> Scores:
    """Score saliency maps from anywhere. It takes 2·steps + 21 forward passes for each image.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        maps: An `Explanation`, or numbers of any range that are high where the image matters:
            (N, h, w), (N, C, h, w) as Captum gives them, or (N, h, w, C). Channels are summed, and
            the maps are resized bilinearly to the images.
        targets: Class indices or names. By default the explanation's, or else the predictions.
        boxes: For each image, the (top, left, bottom, right) boxes of the target class, in the
            pixels of `images`. `fit_boxes` makes them. Without them `pointing` is NaN.
        steps: The points on each curve, after the first.
        tolerance: How far from a box a hit may lie, in pixels. By default 15 for every 224 of
            the short side.
        key: A seed or a JAX key, for ROAD's noise and that of a stochastic model.
        ids: (N,) numbers that select each image's noise. By default the images' positions.
        progress: Called with the images that are done, and the images in all.

    Returns:
        The scores of each image, and its insertion and deletion curves.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> red = images[..., 0]  # which is what class 0 of this model looks at
        >>> good, bad = (jp.score_maps(model, images, m, targets=0, steps=4) for m in (red, -red))
        >>> (good.insertion > bad.insertion).tolist()
        [True, True]
    """
    pixels = pixels_for(model, images)
    data: dict[str, AnyArray] = {}
    if isinstance(maps, Explanation):
        targets = maps.targets if targets is None else targets
        if maps.retained is not None:
            data = {"masked": pixels_for(model, maps.perturbed), "retained": maps.retained}
        maps = maps.saliency
    data |= {
        "map": check_maps(maps, pixels.shape).sum(3),
        "boxes": padded_boxes(boxes, len(pixels)),
    }
    if tolerance is None:
        tolerance = _POINTING_TOLERANCE * min(pixels.shape[1:3])
    scorer = _Scorer(
        check_number("tolerance", tolerance), check_count("steps", steps, 1, MAX_CURVE_STEPS)
    )
    count = len(pixels)
    data["road"] = road.Road().sum(
        model,
        pixels,
        targets,
        variants=road.VARIANTS,
        data=data["map"],
        key=key,
        ids=ids,
        progress=part_of(progress, 0, count / 2, count),
    )
    return scorer.sum(
        model,
        pixels,
        targets,
        variants=scorer.variants,
        data=data,
        key=key,
        ids=ids,
        progress=part_of(progress, count / 2, count / 2, count),
    )
