"""RISE (Petsiuk, Das and Saenko, BMVC 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import jax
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
from jaxperturb.ops.filters import blend
from jaxperturb.ops.windows import ceil_div
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Classes, Ids, Images, Key, Progress


def _enlarging_matrix(length: int, cells: int, offset: Array) -> Array:
    """Enlarge `cells` values bilinearly to one cell more than `length`, and crop at `offset`."""
    enlarged = (cells + 1) * ceil_div(length, cells)
    places = jnp.abs(
        (jnp.arange(length, dtype=jnp.float32) + offset + 0.5) * cells / enlarged - 0.5
    )
    mirrored = jnp.minimum(places, 2 * (cells - 1) - places)
    return jnp.maximum(1 - jnp.abs(mirrored[:, None] - np.arange(cells, dtype=np.float32)[None]), 0)


def enlarged_mask(grid: Array, offset: Array, size: Sequence[int]) -> Array:
    """Make the (H, W) mask of a square grid. `offset` is in pixels, down and across."""
    rows, columns = (_enlarging_matrix(size[axis], len(grid), offset[axis]) for axis in (0, 1))
    return rows @ grid @ columns.T


@pytree
class _Rise(AttributionMethod):
    masks: int
    keep: float
    by_coverage: bool
    cells: int = static(default=7)

    def _mask(self, task: Task, key: Array) -> Array:
        size, (grid_key, offset_key) = task.image.shape[:2], jax.random.split(key)
        grid = jax.random.bernoulli(grid_key, self.keep, (self.cells, self.cells))
        cell_size = np.array([ceil_div(length, self.cells) for length in size])
        offset = jax.random.randint(offset_key, (2,), 0, cell_size, jnp.int32)
        return enlarged_mask(jnp.float32(grid), offset, size)

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        return blend(self._mask(task, key), task.image, task.data["baseline"])

    def contribution(self, task: Task, variant: Variant) -> tuple[Array, Array]:
        mask = self._mask(task, variant.key)
        return task.head.value(variant.logits, task.target) * mask, mask

    def draw(self, total: tuple[Array, Array], task: Task) -> Drawn:
        weighted, coverage = total
        divisor = jnp.where(self.by_coverage, jnp.maximum(coverage, 1e-6), self.masks * self.keep)
        return draw_signed(task.image, weighted / divisor)


@declare(presets={"default": {}, "published": {"masks": 4000, "by_coverage": False}})
def rise(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    preset: str | None = None,
    masks: Samples = 1000,
    cells: Annotated[int, Range(2, 256)] = 7,
    keep: Annotated[float, Range(0.001, 1)] = 0.5,
    by_coverage: bool = True,
    baseline: Baseline = "mean",
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Average random masks, each weighted by the target's probability on what it leaves visible.

    This is RISE (Petsiuk, Das and Saenko, 2018). It needs no gradient.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        preset: "default" or "published". A setting that you give overrides it.
        masks: The number of random masks.
        cells: A mask is a grid of this many cells a side, which is enlarged and shifted.
        keep: The probability that a cell is visible.
        by_coverage: Divide each pixel by how much the masks did show of it, and not by how much
            they were expected to. That takes the masks' own noise out of the map.
        baseline: What stands for a missing pixel: the model's "mean" colour, which is Captum's
            zero after normalisation; "black"; a number, a colour, an image, or one for each image.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the images that are done, and the images in all.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        As the (N, H, W, 1) `attribution`, the target's mean probability given that a pixel is
        visible. `saliency` is that, scaled to [0, 1].

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> jp.rise(model, images, masks=50, cells=4).saliency.shape
        (2, 8, 8)
    """
    method, options = _Rise(masks, keep, bool(by_coverage), cells), (key, ids, progress, chunk_size)
    return method.explain(model, images, targets, masks, baseline, *options)
