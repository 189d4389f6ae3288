"""Accuracy and flip rate over a list of eps, as the worst case over several attacks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.apgd import APGD
from jaxperturb.attack.masking import noise_flips, signs_of_masking
from jaxperturb.attack.method import AttackMethod
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.pgd import PGD
from jaxperturb.attack.search import (
    Attacker,
    Found,
    attempts_of,
    check_eps,
    check_samples,
)
from jaxperturb.checks import check_choice, check_ids, check_images, check_key
from jaxperturb.engine.loop import make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import share_of
from jaxperturb.types import Progress

ATTACKS: dict[str, Sequence[tuple[AttackMethod, str]]] = {
    "auto": [(APGD(), "cross-entropy"), (APGD(), "dlr")],
    "pgd": [(PGD(), "cross-entropy")],
    "pgd-margin": [(PGD(), "margin")],
    "apgd-ce": [(APGD(), "cross-entropy")],
    "apgd-t": [(APGD(), "dlr")],
}


@pytree
class Robustness:
    """E radii in the order given, and N images. Shares are fractions, not percent.

    Attributes:
        eps: (E,).
        robust: (E, N) whether an image is right when clean and under every attack.
        flipped: (E, N) whether an attack changed its prediction from the clean one.
        correct, predictions: (N,) on the clean images.
        adversarial: (N, H, W, C), the example at the smallest eps that flips it, or the image.
        adversarial_predictions: (N,) of `adversarial`.
        nonfinite: (E, N) whether a NaN or infinite gradient kept it from counting as robust.
        zero_gradient: (N,) whether an attack that it survived ended on a gradient of zero.
        flipped_by_noise: (N,) whether random noise flipped it after every attack had failed.
    """

    eps: Array
    robust: Array
    flipped: Array
    correct: Array
    predictions: Array
    adversarial: Array
    adversarial_predictions: Array
    nonfinite: Array
    zero_gradient: Array
    flipped_by_noise: Array
    norm: str = static(default="linf")

    @property
    def accuracy(self) -> np.ndarray:
        """(E,) robust accuracy."""
        return np.asarray(self.robust).mean(1)

    @property
    def flip_rate(self) -> np.ndarray:
        """(E,) the share of all images that were flipped."""
        return np.asarray(self.flipped).mean(1)

    @property
    def clean_accuracy(self) -> float:
        return float(np.asarray(self.correct).mean())

    @property
    def warnings(self) -> list[str]:
        """Signs that the gradients are masked, and so that the accuracy may be too high."""
        flags = self.robust, self.nonfinite, self.zero_gradient, self.flipped_by_noise
        return signs_of_masking(self.norm, *map(np.asarray, (self.eps, *flags)))


def without_examples(found: Robustness) -> Robustness:
    """On the host, and small enough to keep for every batch of a long run."""
    nothing: Any = np.empty(0)
    return jax.device_get(replace(found, adversarial=nothing))


def joined(parts: Sequence[Robustness]) -> Robustness:
    """Batches at the same radii, `without_examples`, as one."""
    whole = jax.tree.map(lambda *arrays: np.concatenate(arrays, -1), *parts)
    return replace(whole, eps=parts[0].eps)


def _attempts(
    attack: str | Sequence[str],
    restarts: int,
    model: Classifier,
    shape: Sequence[int],
    **given: Any,
) -> list[AttackMethod]:
    names = [attack] if isinstance(attack, str) else list(attack)
    for name in names or [""]:
        check_choice("attack", name, ATTACKS)
    parts = [part for name in names for part in ATTACKS[name]]
    settings = {name: value for name, value in given.items() if value is not None}
    if "step_size" in settings and not any(isinstance(method, PGD) for method, _ in parts):
        raise ValueError('APGD sets its own step size. For step_size, choose attack="pgd".')
    attempts = []
    for method, loss in parts:
        own = {name: value for name, value in settings.items() if hasattr(method, name)}
        attempts += attempts_of(replace(method, **own), loss, restarts, model, shape)
    return attempts


def robustness(
    model: Classifier,
    images: Any,
    labels: Any,
    *,
    key: Array | int = 0,
    eps: Any = (2 / 255, 4 / 255, 8 / 255),
    attack: str | Sequence[str] = "auto",
    norm: NormName = "linf",
    steps: int | None = None,
    step_size: float | None = None,
    restarts: int = 1,
    noise_samples: int | None = None,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Robustness:
    """Attack every image at each eps from the smallest up, until its prediction changes.

    An example found at one eps counts for all larger ones. The arguments that are not listed are
    those of `pgd`.

    Args:
        labels: The true classes, as indices or names. For other heads, as in `pgd`.
        eps: One radius, or a list in any order.
        attack: "auto" for "apgd-ce" and then "apgd-t"; one of those, "pgd" or "pgd-margin"; or a
            list of them.
        steps: In place of each attack's own: 100 for APGD and 40 for PGD.
    """
    pixels, key = check_images(images, model.input_shape), check_key(key)
    count, labels = len(pixels), model.check_labels("labels", labels, pixels.shape)
    attempts = _attempts(
        attack, restarts, model, pixels.shape[1:], steps=steps, step_size=step_size, norm=norm
    )
    radii = np.atleast_1d(check_eps(eps, norm))
    if radii.ndim != 1 or not len(radii):
        raise ValueError(f"eps is a number or a list of them, not an array of shape {radii.shape}.")
    ids = check_ids(ids, count)
    tasks = make_tasks(model, pixels, None, key, ids, are_labels=True)
    predictions, correct = tasks.target, tasks.head.agrees(tasks.logits, labels)
    # One attack serves both figures: it leaves the label where that holds, else the prediction.
    to_leave: Any = np.array(predictions)
    to_leave[correct] = labels[correct]
    tasks = replace(tasks, target=to_leave)
    samples = check_samples(noise_samples, model)
    attacker = Attacker(model, tasks, key, ids, samples, chunk_size, attempts * len(radii))

    found, levels = Found.nothing(tasks), np.unique(radii)
    flipped_at, nonfinite_at = np.full((2, count), np.inf)
    zero_gradient, by_noise = np.zeros((2, count), bool)
    for index, level in enumerate(levels):
        rows = np.flatnonzero(flipped_at == np.inf)
        found.score[rows], found.flat[:] = -np.inf, False
        part = progress and share_of(progress, index, 1, len(levels))
        attacker.run(attempts, np.full(count, level), rows, found, part)
        zero_gradient |= found.flat & (found.score < np.inf)
        if level == levels[-1] > 0 and not model.stochastic:
            by_noise = noise_flips(attacker, norm, level, found)
        flipped_at = np.where(found.score == np.inf, np.minimum(flipped_at, level), np.inf)
        nonfinite_at = np.where(found.nonfinite, np.minimum(nonfinite_at, level), np.inf)

    survivors = flipped_at == np.inf
    found.adversarial[survivors], found.logits[survivors] = (
        pixels[survivors],
        tasks.logits[survivors],
    )
    flipped = flipped_at <= radii[:, None]
    nonfinite = (nonfinite_at <= radii[:, None]) & ~flipped
    fields: dict[str, Any] = {
        "eps": radii,
        "robust": correct & ~flipped & ~nonfinite,
        "flipped": flipped,
        "correct": correct,
        "predictions": predictions,
        "adversarial": found.adversarial,
        "adversarial_predictions": tasks.head.predict(found.logits),
        "nonfinite": nonfinite,
        "zero_gradient": zero_gradient,
        "flipped_by_noise": by_noise,
    }
    return jax.device_put(Robustness(**fields, norm=norm))
