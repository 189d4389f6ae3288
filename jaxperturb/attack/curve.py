"""The result of `robustness`: which images withstand each radius."""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np

from jaxperturb.attack.masking import signs_of_masking
from jaxperturb.engine.result import Result
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import AnyArray, PyTree


@pytree
class Robustness(Result):
    """A robustness curve over E radii, in the order given, and N images.

    Its length is N, and indexing selects images. Accuracies are fractions, not percent.

    Attributes:
        eps: (E,) the radii.
        robust: (E, N) whether an image is right when clean and under every attack.
        flipped: (E, N) whether an attack changed its prediction from the clean one.
        correct, predictions: (N,) on the clean images.
        adversarial: (N, H, W, C) the example at the smallest eps that flips it, or the image.
        adversarial_predictions: (N,) on `adversarial`.
        nonfinite: (E, N) whether a NaN or infinite gradient kept it from counting as robust.
        zero_gradient: (N,) whether an attack that it survived ended on a gradient of zero.
        flipped_by_noise: (N,) whether random noise flipped it after every attack had failed.
        flipped_by_square: (N,) whether a search without gradients flipped it after one with them
            had failed.
        norm: The norm of the radii.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> curve = jp.robustness(model, images, [0, 1], eps=[0.01, 0.1], attack="pgd")
        >>> curve
        Robustness(2 images: accuracy 50.0% clean, 50.0% at 0.01, 0.0% at 0.1)
        >>> curve[curve.correct].accuracy.tolist()
        [1.0, 0.0]
    """

    eps: AnyArray
    robust: AnyArray
    flipped: AnyArray
    correct: AnyArray
    predictions: AnyArray
    adversarial: AnyArray
    adversarial_predictions: AnyArray
    nonfinite: AnyArray
    zero_gradient: AnyArray
    flipped_by_noise: AnyArray
    flipped_by_square: AnyArray
    norm: str = static(default="linf")

    def _by_radius(self, flags: AnyArray) -> np.ndarray:
        """(E, N), also for the result of one image."""
        return np.asarray(flags).reshape(len(self.eps), -1)

    @property
    def accuracy(self) -> np.ndarray:
        """(E,) the robust accuracy."""
        return self._by_radius(self.robust).mean(1)

    @property
    def flip_rate(self) -> np.ndarray:
        """(E,) the fraction of all images that were flipped."""
        return self._by_radius(self.flipped).mean(1)

    @property
    def clean_accuracy(self) -> float:
        """The accuracy without an attack."""
        return float(np.asarray(self.correct).mean())

    @property
    def warnings(self) -> list[str]:
        """Signs that the gradients are masked, and so that the accuracy may be too high."""
        return signs_of_masking(
            self.norm,
            np.asarray(self.eps),
            self._by_radius(self.robust),
            self._by_radius(self.nonfinite),
            np.asarray(self.zero_gradient),
            np.asarray(self.flipped_by_noise),
            np.asarray(self.flipped_by_square),
        )

    def _row_shape(self) -> tuple[int, ...]:
        return self.correct.shape

    def _take(self, rows: int | slice | np.ndarray) -> Self:
        by_radius: PyTree = {"robust": self.robust, "flipped": self.flipped}
        by_radius["nonfinite"] = self.nonfinite
        others = replace(self, **dict.fromkeys(["eps", *by_radius]))  # type: ignore[arg-type]
        columns = {name: flags[:, rows] for name, flags in by_radius.items()}
        return replace(Result._take(others, rows), eps=self.eps, **columns)

    def _summary(self) -> str:
        shown = 4
        points = [f"{a:.1%} at {eps:.3g}" for a, eps in zip(self.accuracy, self.eps, strict=True)]
        if len(points) > shown:
            points[shown - 1 : -1] = ["..."]
        return f"accuracy {self.clean_accuracy:.1%} clean, {', '.join(points)}"
