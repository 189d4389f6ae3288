"""The result of every attack with noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxperturb.attack.judge import attack_tasks, judged_logits, success_rates
from jaxperturb.attack.norms import NORMS, AnyNormName
from jaxperturb.checks import check_choice, check_ids, check_key
from jaxperturb.engine.result import Result, origin
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Arr, Head
from jaxperturb.model.inputs import pixels_for
from jaxperturb.pytrees import pytree
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels


def has_nan(logits: Arr) -> Arr:
    """For each row of NumPy or JAX logits, whether it holds a NaN."""
    return logits.__array_namespace__().isnan(logits).any(-1)


def succeeds(head: Head, logits: Arr, labels: AnyArray, targeted: bool) -> Arr:
    """Whether the logits reach the labels, or untargeted, leave them. NaN is never a success."""
    return (head.agrees(logits, labels) == targeted) & ~has_nan(logits)


@pytree
class Attack(Result):
    """Adversarial images, with one row for each image in every array.

    Attributes:
        adversarial: (N, H, W, C) within eps of the image, and in [0, 1].
        success: (N,) whether `predictions` is the target, or untargeted, is not the label.
        predictions, logits: From a fresh forward pass on `adversarial`. The predictions of a
            multi-label model or a regression have a row for each image.
        input_logits: (N, classes) on the image as it came.
        distance: (N,) from the image, in the attack's norm.
        steps: (N,) the updates that were taken, over all restarts.
        nonfinite: (N,) whether a loss or gradient was not finite. A failure then shows nothing.
        zero_gradient: (N,) whether a failed attempt ended on a gradient of zero.
        success_rate: For a stochastic model, (N,) the fraction of 33 draws that succeed. `success`
            is then the majority's verdict, and the logits are those of the median draw.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> result = jp.Attack.from_images(model, images, [images[0], 1 - images[1]])
        >>> result
        Attack(2 images: 1 succeeded, median distance 0.1)
        >>> result[result.success].adversarial.shape
        (1, 8, 8, 3)
    """

    adversarial: AnyArray
    success: AnyArray
    predictions: AnyArray
    logits: AnyArray
    input_logits: AnyArray
    distance: AnyArray
    steps: AnyArray
    nonfinite: AnyArray
    zero_gradient: AnyArray
    success_rate: AnyArray | None = None

    @classmethod
    def from_images(
        cls,
        model: Classifier,
        images: Images,
        adversarial: Images,
        labels: Labels | None = None,
        *,
        targeted: bool = False,
        norm: AnyNormName = "linf",
        key: Key = 0,
        ids: Ids | None = None,
    ) -> Attack:
        """Make a whole result from adversarial images, such as your own method's or Foolbox's.

        Args:
            model: The classifier that was attacked.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            adversarial: The attacked images, in the same shape and range.
            labels: Class indices or names, one or one for each image. By default the predictions
                on `images`. With `targeted` they are the classes to reach.
            targeted: Whether success means reaching the labels, and not leaving them.
            norm: The norm of `distance`: "linf", "l2", "l1" or "l0".
            key: A seed or a JAX key, for the noise of a stochastic model.
            ids: (N,) numbers that select each image's noise. By default the images' positions.

        Returns:
            An Attack whose verdicts come from a forward pass. Its `steps` are 0.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
            >>> jp.Attack.from_images(model, images, 1 - images, labels=0).predictions.tolist()
            [2, 2]
        """
        pixels, attacked = pixels_for(model, images), pixels_for(model, adversarial)
        if attacked.shape != pixels.shape:
            raise ValueError(f"adversarial has shape {attacked.shape}, not {pixels.shape}.")
        if targeted and labels is None:
            raise ValueError("A targeted attack needs the classes to aim at.")
        check_choice("norm", norm, NORMS)
        key, ids = check_key(key), check_ids(ids, len(pixels))
        tasks = attack_tasks(model, pixels, labels, key, ids)
        logits = judged_logits(model, key, attacked, ids, tasks.target)
        result = cls(
            adversarial=attacked.copy(),  # a JAX array may share the memory that it is made from
            success=succeeds(tasks.head, logits, tasks.target, targeted),
            predictions=tasks.head.predict(logits),
            logits=logits,
            input_logits=tasks.logits,
            distance=NORMS[norm].sizes(attacked - pixels),
            steps=np.zeros(len(pixels), np.int32),
            nonfinite=has_nan(logits),
            zero_gradient=np.zeros(len(pixels), bool),
            success_rate=success_rates(model, key, attacked, ids, tasks.target, targeted),
            **origin(model, pixels),
        )
        return result.as_jax()

    def accuracy_at(self, eps: float | Sequence[float] | AnyArray) -> np.ndarray:
        """Read a robustness curve from the distances, as those of `min_norm` allow.

        Args:
            eps: One radius or several, in the attack's norm.

        Returns:
            For each radius, the fraction of the images with no success within it.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
            >>> jp.min_norm(model, images, [0, 1]).accuracy_at([0.01, 0.1]).tolist()
            [0.5, 0.0]
        """
        least = np.where(self.success, self.distance, np.inf).ravel()
        return (least > np.asarray(eps, np.float32)[..., None]).mean(-1)

    def _row_shape(self) -> tuple[int, ...]:
        return self.success.shape

    def _summary(self) -> str:
        successes, distance = np.count_nonzero(self.success), np.median(self.distance)
        return f"{successes:,} succeeded, median distance {distance:.3g}"
