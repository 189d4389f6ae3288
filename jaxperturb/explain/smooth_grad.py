"""SmoothGrad (Smilkov, Thorat, Kim, Viégas and Wattenberg, 2017)."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxperturb.engine.declaration import declare
from jaxperturb.engine.settings import Range, Samples
from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import Variant
from jaxperturb.explain.attribution import AttributionMethod, draw_sizes
from jaxperturb.explain.explanation import Drawn, Explanation
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import normal
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Classes, Ids, Images, Key, Progress

Statistic: TypeAlias = Literal["mean", "square", "variance"]


@pytree
class _SmoothGrad(AttributionMethod):
    samples: int
    sigma: float
    statistic: Statistic = static(default="mean")

    needs_gradient = True

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        return task.image + self.sigma * normal(key, task.image.shape)

    def contribution(self, task: Task, variant: Variant) -> list[Array]:
        assert variant.gradient is not None
        powers = {"mean": [1], "square": [2], "variance": [1, 2]}[self.statistic]
        return [variant.gradient**power / self.samples for power in powers]

    def draw(self, total: list[Array], task: Task) -> Drawn:
        if self.statistic != "variance":
            return draw_sizes(task.image, total[0])
        mean, square = total
        return draw_sizes(task.image, jnp.maximum(square - mean**2, 0))


@declare()
def smooth_grad(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    noise_samples: Samples = 50,
    sigma: Annotated[float, Range(0, 10)] = 0.15,
    statistic: Statistic = "mean",
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Average the gradient of the target's logit over noisy copies of the image.

    This is SmoothGrad (Smilkov et al., 2017). With `sigma=0` it is the plain gradient.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        noise_samples: The number of noisy copies.
        sigma: The standard deviation of the Gaussian noise, with pixels from 0 to 1.
        statistic: The gradients' "mean", their mean "square", or their "variance" (VarGrad).
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the images that are done, and the images in all.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The (N, H, W, C) statistic as `attribution`, and its size as `saliency`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> result = jp.smooth_grad(model, np.ones((1, 8, 8, 3)), 0, noise_samples=4)
        >>> result.attribution[0, 0, 0].tolist()
        [0.125, 0.0, 0.0]
    """
    samples = noise_samples if sigma else 1
    method, options = _SmoothGrad(samples, sigma, statistic), (key, ids, progress, chunk_size)
    return method.explain(model, images, targets, samples, 0.0, *options)
