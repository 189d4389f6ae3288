"""How adversarial examples carry over to models that the attack has not seen."""

from __future__ import annotations

import jax
import numpy as np

from jaxperturb.attack.result import Attack, succeeds
from jaxperturb.checks import check_images, to_numpy
from jaxperturb.engine.result import Result, origin
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import check_model, pixels_for
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels


@pytree
class Transfer(Result):
    """What another model makes of adversarial examples, with one row for each image.

    Attributes:
        already: (N,) whether the untouched image was wrong, or had the target, on that model.
        success: (N,) the same for the example.
        predictions: That model's predictions on the examples.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> jp.Transfer(np.array([True, False, False]), np.array([True, True, False]), np.zeros(3))
        Transfer(3 images: 1 of 2 carried over)
    """

    already: AnyArray
    success: AnyArray
    predictions: AnyArray

    @property
    def rate(self) -> float:
        """The fraction of successes among the images that were none `already`, or NaN."""
        counted = np.ravel(self.success)[~np.ravel(self.already)]
        return float(counted.mean()) if len(counted) else np.nan

    def _row_shape(self) -> tuple[int, ...]:
        return self.success.shape

    def _summary(self) -> str:
        counted = np.ravel(self.success)[~np.ravel(self.already)]
        return f"{counted.sum():,} of {len(counted):,} carried over"


@pytree
class _Size:
    shape: tuple[int, ...] = static(default=())


@jax.jit
def _resize_chunk(size: _Size, images: jax.Array) -> jax.Array:
    return jax.image.resize(images, (len(images), *size.shape), "bilinear").clip(0, 1)


def _fitted(judge: Classifier, images: Images) -> np.ndarray:
    """Resize images of another height or width to the judge's."""
    shape, given = judge.input_shape, to_numpy(images)
    if shape is None or given.ndim != 4 or given.shape[3] != shape[2] or given.shape[1:] == shape:
        return pixels_for(judge, images)
    return map_chunks(_resize_chunk, _Size(shape), check_images(given, None), judge.capacity(shape))


def transfer(
    judge: Classifier,
    images: Images,
    adversarial: Images,
    labels: Labels,
    *,
    targeted: bool = False,
    key: Key = 0,
    ids: Ids | None = None,
) -> Transfer:
    """Try adversarial examples on another model with the same classes.

    Args:
        judge: That model. Images of another size are resized to its own, bilinearly.
        images: (N, H, W, C) the untouched images, as floats in [0, 1] or uint8.
        adversarial: Their examples.
        labels: The true classes, or with `targeted` those that the attack aimed at.
        targeted: Whether success means reaching the labels, and not leaving them.
        key: A seed or a JAX key, for the noise of a stochastic judge.
        ids: (N,) numbers that select each image's noise. By default the images' positions.

    Returns:
        The judge's verdicts. Its `rate` leaves out the images that needed no attack there.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> judge = jp.Classifier(lambda x: 8 * x.max((1, 2)), input_shape=(4, 4, 3))
        >>> attack = jp.pgd(model, images, 0, eps=0.1, momentum=1, early_exit=False)
        >>> jp.transfer(judge, images, attack.adversarial, 0).rate
        1.0
    """
    check_model(judge)
    pixels, attacked = _fitted(judge, images), _fitted(judge, adversarial)
    after = Attack.from_images(judge, pixels, attacked, labels, targeted=targeted, key=key, ids=ids)
    goals = judge.check_labels("labels", labels, pixels.shape)
    already = succeeds(after.head, np.asarray(after.input_logits), goals, targeted)
    return Transfer(already, after.success, after.predictions, **origin(judge, pixels)).as_jax()
