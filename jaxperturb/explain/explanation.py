"""The result of every explanation method."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import NotFiniteError, check_ids, check_key, is_traced
from jaxperturb.engine.result import Result, origin
from jaxperturb.engine.task import make_tasks
from jaxperturb.explain.maps import Maps, check_maps
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.filters import min_max_scale, resize
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import AnyArray, Classes, Ids, Images, Key

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Empty(IntEnum):
    """Why a map is all zeros."""

    NO = 0
    FILL_IS_AS_GOOD = 1
    NO_REGION = 2
    NO_EVIDENCE = 3
    FLAT = 4


_NOTES = {
    Empty.NO: "",
    Empty.FILL_IS_AS_GOOD: (
        "The map is empty: with every pixel replaced by the fill, the model favours the target as "
        "much as it does on the image."
    ),
    Empty.NO_REGION: (
        "The map is empty: the mask came out the same everywhere, so no region stood out. A lower "
        "l1 or more steps may find one."
    ),
    Empty.NO_EVIDENCE: (
        "The map is empty: at this layer, no position speaks for the target more than another."
    ),
    Empty.FLAT: "The map is empty: the method gave every pixel the same value.",
}


class Drawn(NamedTuple):
    """What a method has made of an image, or of a batch. `Explanation` documents the fields."""

    mask: AnyArray
    saliency: AnyArray
    perturbed: AnyArray
    empty: AnyArray
    attribution: AnyArray | None = None
    gap: AnyArray | None = None
    retained: AnyArray | None = None


@pytree
class Explanation(Result):
    """Saliency maps, with one row for each image in every array.

    Attributes:
        mask: (N, h, w) at the method's own resolution, or a value for each coefficient of its
            transform. 1 keeps a pixel or coefficient, and 0 replaces it.
        saliency: (N, H, W) in [0, 1], high where the image matters to the class.
        perturbed: (N, H, W, C) the image under the final mask, without noise or jitter.
        targets: (N,) the explained classes, or outputs of another head.
        history: (N, steps) for "loss" and each unweighted term, before each step's update.
        predictions: What the model says of the untouched images: (N,) classes, or a row of labels
            or values for each.
        probability: (N,) of the target, on the untouched image. For a regression, its value.
        empty: (N,) 0 where the map shows something. Elsewhere it is zeros, and `notes` says why.
        attribution: (N, h, w, channels) the unscaled, signed values of an attribution method, or
            those that were given to `from_maps`. It is None for a mask.
        gap: (N,) for Integrated Gradients, the sum of `attribution` minus the change in the logit.
        retained: (N, 2) for a mask on coefficients, the fractions that it keeps of their L1 norm
            and of the exponential of their entropy. `perturbed` is then the explanation itself.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3))
        >>> result = jp.Explanation.from_maps(model, images, images[..., 0], targets=0)
        >>> len(result), result[0].saliency.shape
        (2, (8, 8))
    """

    mask: AnyArray
    saliency: AnyArray
    perturbed: AnyArray
    targets: AnyArray
    history: dict[str, AnyArray]
    predictions: AnyArray
    probability: AnyArray
    empty: AnyArray | None = None
    attribution: AnyArray | None = None
    gap: AnyArray | None = None
    retained: AnyArray | None = None

    @classmethod
    def from_maps(
        cls,
        model: Classifier,
        images: Images,
        maps: Maps,
        targets: Classes | None = None,
        *,
        key: Key = 0,
        ids: Ids | None = None,
    ) -> Explanation:
        """Make a whole result from saliency maps, such as those of your own method or Captum's.

        Channels are summed. The saliency is the map, resized bilinearly to the image and scaled to
        [0, 1], and `perturbed` is the image times that. `attribution` keeps the values as given.

        Args:
            model: The classifier that the maps explain.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            maps: (N, h, w), (N, C, h, w) or (N, h, w, C) numbers of any range and sign, high where
                the image speaks for the target.
            targets: Class indices or names, one or one for each image. By default the predictions.
            key: A seed or a JAX key, for the noise of a stochastic model.
            ids: (N,) numbers that select each image's noise. By default the images' positions.

        Returns:
            An Explanation with an empty history.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> maps = np.array([[[-2.0, 0.0], [1.0, 2.0]]])
            >>> jp.Explanation.from_maps(model, np.ones((1, 8, 8, 3)), maps).mask.tolist()
            [[[0.0, 0.5], [0.75, 1.0]]]
        """
        pixels = pixels_for(model, images)
        attribution = check_maps(maps, pixels.shape)
        tasks = make_tasks(model, pixels, targets, check_key(key), check_ids(ids, len(pixels)))
        rows = pixels, attribution.sum(3)
        drawn = map_chunks(_draw_chunk, None, rows, model.capacity(pixels.shape[1:]))
        result = make_explanation(model, pixels, drawn, tasks.target, tasks.logits)
        return replace(result, attribution=as_jax(attribution))

    @property
    def notes(self) -> list[str]:
        """For each image, a sentence that says why its map is empty, or "" if it is not."""
        causes = np.zeros_like(self.targets) if self.empty is None else self.empty
        return [_NOTES[Empty(cause)] for cause in np.ravel(causes).tolist()]

    def plot_history(self) -> Figure:
        """Draw the loss and each of its terms over the steps, with a line for each image.

        Returns:
            A Matplotlib figure.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> result = jp.pixel_mask(model, np.ones((1, 8, 8, 3)), preset="quick", steps=3)
            >>> result.plot_history().axes[0].get_title()
            'loss'
        """
        from jaxperturb.viz.plots import history_plot  # Matplotlib takes half a second to import

        return history_plot(self.history)

    def _row_shape(self) -> tuple[int, ...]:
        return self.targets.shape

    def _summary(self) -> str:
        shown = 3
        pairs = zip(np.ravel(self.targets)[:shown], np.ravel(self.probability), strict=False)
        captions = [self.head.caption(target, value, self.class_names) for target, value in pairs]
        return ", ".join([*captions, "..."] if self.targets.size > shown else captions)


def draw_scaled(image: Array, heat_map: Array, cause_if_flat: Empty) -> Drawn:
    """Scale one image's (h, w) map to [0, 1], and enlarge it. A flat map becomes zeros."""
    mask = min_max_scale(heat_map)
    saliency = min_max_scale(resize(mask, (image.shape[0], image.shape[1])))
    empty = jnp.where(mask.max() == 0, cause_if_flat, Empty.NO)
    return Drawn(mask, saliency, saliency[..., None] * image, empty)


@jax.jit
def _draw_chunk(shared: None, chunk: tuple[Array, Array]) -> Drawn:
    return jax.vmap(lambda image, heat_map: draw_scaled(image, heat_map, Empty.FLAT))(*chunk)


def make_explanation(
    model: Classifier,
    images: AnyArray,
    drawn: Drawn,
    targets: AnyArray,
    logits: AnyArray,
    history: dict[str, AnyArray] | None = None,
) -> Explanation:
    """Put a batch's result together, from a method's maps and the untouched images' logits.

    Outside `jit` the arguments are NumPy arrays, since JAX would compile for every image count.
    """
    head, is_concrete = model.head(images.shape[1:]), not is_traced(drawn)
    if is_concrete:
        values = drawn.mask if drawn.attribution is None else drawn.attribution
        is_finite = np.isfinite(values).reshape(len(images), -1).all(1)
        if not is_finite.all():
            raise NotFiniteError("The model's gradient is NaN or infinite", is_finite.argmin())
    result = Explanation(
        **drawn._asdict(),
        targets=targets,
        history=history or {},
        predictions=head.predict(logits),
        probability=head.value(logits, targets),
        **origin(model, images),
    )
    return result.as_jax() if is_concrete else result
