"""What the methods share that attribute the target's score to pixels, by a sum over variants."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import check_choice, to_numpy
from jaxperturb.engine.settings import EachImage
from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import VariantMethod
from jaxperturb.explain.explanation import Drawn, Empty, Explanation, draw_scaled, make_explanation
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.pytrees import pytree
from jaxperturb.types import AnyArray, Classes, Ids, Images, Key, Progress, PyTree

Baseline: TypeAlias = Annotated[Literal["mean", "black"] | float | AnyArray, EachImage(rank=3)]
# A gradient of this many times the mean size gets half the brightness of an infinite one.
_HALF_BRIGHT = 3


@pytree
class AttributionMethod(VariantMethod):
    """A subclass defines `variant`, `contribution` and `draw`. It may read the "baseline"."""

    def draw(self, total: PyTree, task: Task) -> Drawn:
        """Make one image's maps of its sum."""
        raise NotImplementedError

    def prepare(self, model: Classifier, task: Task) -> Task:
        return replace(task, data={"baseline": jnp.broadcast_to(task.data, task.image.shape)})

    def finish(self, total: PyTree, task: Task) -> tuple[Drawn, Array, Array]:
        return self.draw(total, task), task.target, task.logits

    def explain(
        self,
        model: Classifier,
        images: Images,
        targets: Classes | None,
        variants: int,
        baseline: Baseline,
        key: Key,
        ids: Ids | None,
        progress: Progress | None,
        chunk_size: int | None,
    ) -> Explanation:
        pixels = compact_pixels_for(model, images)
        found = self.sum(
            model,
            pixels,
            targets,
            variants=variants,
            data=_baselines(model, baseline, pixels.shape),
            key=key,
            ids=ids,
            progress=progress,
            chunk_size=chunk_size,
        )
        return make_explanation(model, pixels, *jax.device_get(found))


def _baselines(model: Classifier, baseline: Baseline, shape: tuple[int, ...]) -> np.ndarray:
    """For each of (N, H, W, C) images, a colour or a whole image."""
    given: PyTree = baseline
    if isinstance(baseline, str):
        check_choice("baseline", baseline, ("mean", "black"))
        given = np.clip(model.mean, 0, 1) if baseline == "mean" else 0
    array = to_numpy(given)
    is_image = array.shape in (shape[1:], shape)
    if not is_image and array.shape not in ((), (1,), shape[3:]):
        raise ValueError(
            f"baseline is a number, a colour, an image of {shape[1:]}, or one for each image. "
            f"It cannot have the shape {array.shape}."
        )
    array = array / np.float32(255) if array.dtype == np.uint8 else array.astype(np.float32)
    if not ((array >= 0) & (array <= 1)).all():
        raise ValueError('baseline must lie in [0, 1]. Zero after normalisation is "mean".')
    return np.broadcast_to(array, shape if is_image else (shape[0], 1, 1, shape[3]))


def draw_signed(image: Array, attribution: Array) -> Drawn:
    """The saliency rises with the (H, W) attribution, so evidence against the target is darkest."""
    return draw_scaled(image, attribution, Empty.FLAT)._replace(attribution=attribution[..., None])


def draw_sizes(image: Array, attribution: Array) -> Drawn:
    """The saliency rises with the size of the (H, W, C) attribution, whatever its sign.

    A few pixels have far larger gradients than the rest. So sizes are compressed, in their order.
    """
    sizes = jnp.abs(attribution).sum(2)
    compressed = jnp.where(sizes == 0, 0, sizes / (sizes + _HALF_BRIGHT * sizes.mean()))
    return draw_scaled(image, compressed, Empty.FLAT)._replace(attribution=attribution)
