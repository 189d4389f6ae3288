"""Occlusion (Zeiler and Fergus, ECCV 2014)."""

from __future__ import annotations

from typing import Annotated, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.engine.declaration import declare
from jaxperturb.engine.settings import Range, Samples
from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import Variant
from jaxperturb.explain.attribution import AttributionMethod, Baseline, draw_signed
from jaxperturb.explain.explanation import Drawn, Explanation
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.ops.filters import blend
from jaxperturb.ops.windows import ceil_div
from jaxperturb.pytrees import pytree
from jaxperturb.types import Classes, Ids, Images, Key, Progress

Side: TypeAlias = Annotated[int, Range(1, 65_536)]


@pytree
class _Occlusion(AttributionMethod):
    """The windows are numbered row by row. `layout` is their side, stride and columns."""

    layout: np.ndarray

    def _covered(self, task: Task, number: Array) -> Array:
        """(H, W) ones under this window."""
        side, stride, columns = self.layout
        corner = stride * (number // columns), stride * (number % columns)
        down, across = (
            jnp.arange(length) - start
            for length, start in zip(task.image.shape[:2], corner, strict=True)
        )
        is_covered = jnp.outer((down >= 0) & (down < side), (across >= 0) & (across < side))
        return is_covered.astype(task.image.dtype)

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        return blend(self._covered(task, number), task.data["baseline"], task.image)

    def contribution(self, task: Task, variant: Variant) -> tuple[Array, Array]:
        whole, occluded = (
            task.head.evidence(z, task.target) for z in (task.logits, variant.logits)
        )
        covered = self._covered(task, variant.number)
        return (whole - occluded) * covered, covered

    def draw(self, total: tuple[Array, Array], task: Task) -> Drawn:
        drops, windows = total
        return draw_signed(task.image, drops / windows)


@declare()
def occlusion(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    window: Side | None = None,
    stride: Side | None = None,
    baseline: Baseline = "mean",
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Slide a blank square over the image, and see how far the target's logit drops.

    This is occlusion (Zeiler and Fergus, 2014). The last square of a row or column is cut off at
    the border, as in Captum.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        window: The square's side in pixels. By default a quarter of the image's short side.
        stride: The pixels from one square to the next. By default a quarter of `window`.
        baseline: What stands for a missing pixel: the model's "mean" colour, which is Captum's
            zero after normalisation; "black"; a number, a colour, an image, or one for each image.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the images that are done, and the images in all.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        As the (N, H, W, 1) `attribution`, each pixel's mean drop over the squares that cover it.
        `saliency` is that, scaled to [0, 1].

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> result = jp.occlusion(model, np.ones((1, 8, 8, 3)), 0, window=4, baseline="black")
        >>> float(result.attribution[0, 0, 0, 0])
        2.0
    """
    pixels = compact_pixels_for(model, images)
    size = pixels.shape[1:3]
    window = window or ceil_div(min(size), 4)
    stride = stride or ceil_div(window, 4)
    if window > min(size):
        raise ValueError(f"A window of {window} pixels does not fit in images of {size}.")
    if stride > window:
        raise ValueError(f"A stride of {stride} would leave gaps between windows of {window}.")
    rows, columns = (ceil_div(length - window, stride) + 1 for length in size)
    method = _Occlusion(np.array([window, stride, columns], np.int32))
    options = key, ids, progress, chunk_size
    return method.explain(model, pixels, targets, rows * columns, baseline, *options)
