"""Integrated Gradients (Sundararajan, Taly and Yan, ICML 2017)."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.engine.declaration import declare
from jaxperturb.engine.settings import Range, Samples
from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import Variant
from jaxperturb.explain.attribution import AttributionMethod, Baseline, draw_sizes
from jaxperturb.explain.explanation import Drawn, Explanation
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Classes, Ids, Images, Key, Progress

MOST_STEPS = 1024


@pytree
class _IntegratedGradients(AttributionMethod):
    """Variant 0 is the baseline, with a weight of 0. The others are the quadrature's nodes."""

    fractions: np.ndarray
    weights: np.ndarray

    needs_gradient = True

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        baseline = task.data["baseline"]
        return baseline + jnp.take(self.fractions, number) * (task.image - baseline)

    def contribution(self, task: Task, variant: Variant) -> tuple[Array, Array]:
        assert variant.gradient is not None
        is_baseline = variant.number == 0
        # A blank image is where a model's gradient is most often not finite.
        gradient = jnp.where(is_baseline, 0, variant.gradient)
        evidence = task.head.evidence(variant.logits, task.target)
        return jnp.take(self.weights, variant.number) * gradient, is_baseline * evidence

    def draw(self, total: tuple[Array, Array], task: Task) -> Drawn:
        mean_gradient, at_baseline = total
        attribution = (task.image - task.data["baseline"]) * mean_gradient
        change = task.head.evidence(task.logits, task.target) - at_baseline
        return draw_sizes(task.image, attribution)._replace(gap=attribution.sum() - change)


@declare()
def integrated_gradients(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    steps: Annotated[int, Range(1, MOST_STEPS)] = 50,
    baseline: Baseline = "mean",
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Divide the change in the target's logit, from a baseline to the image, among the pixels.

    This is Integrated Gradients (Sundararajan, Taly and Yan, 2017): (x − b) times the mean gradient
    on the straight line from the baseline b to the image x.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        steps: The points on the line, which are Gauss-Legendre nodes as in Captum.
        baseline: What stands for a missing pixel: the model's "mean" colour, which is Captum's
            zero after normalisation; "black"; a number, a colour, an image, or one for each image.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the images that are done, and the images in all.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The signed (N, H, W, C) `attribution`, and its size as `saliency`. `gap` is its sum minus
        the change in the logit. More steps bring that closer to 0.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> result = jp.integrated_gradients(model, np.ones((1, 8, 8, 3)), 0, baseline="black")
        >>> round(float(result.attribution.sum()), 3), bool(abs(result.gap[0]) < 1e-3)
        (8.0, True)
    """
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    # Every count of steps gets arrays of one length, and so the same program.
    padding = 1, MOST_STEPS - steps
    method = _IntegratedGradients(
        *(np.pad(values / 2, padding).astype(np.float32) for values in (nodes + 1, weights))
    )
    options = key, ids, progress, chunk_size
    return method.explain(model, images, targets, steps + 1, baseline, *options)
