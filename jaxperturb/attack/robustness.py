"""Accuracy and flip rate over a list of radii, as the worst case over several attacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.best import Best
from jaxperturb.attack.curve import Robustness
from jaxperturb.attack.ensemble import AttackChoice, Ensemble, check_settings, find_attacks
from jaxperturb.attack.masking import noise_flips
from jaxperturb.attack.norms import NORMS, NormName
from jaxperturb.attack.run import check_eps, check_samples
from jaxperturb.checks import check_choice, check_ids, check_key
from jaxperturb.engine.result import origin
from jaxperturb.engine.settings import Settings
from jaxperturb.engine.task import make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels, Progress, PyTree


def robustness(
    model: Classifier,
    images: Images,
    labels: Labels,
    *,
    eps: float | Sequence[float] | AnyArray = (2 / 255, 4 / 255, 8 / 255),
    attack: AttackChoice | Sequence[AttackChoice] = "auto",
    norm: NormName = "linf",
    steps: int | None = None,
    step_size: float | None = None,
    restarts: int = 1,
    noise_samples: int | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
    **settings: object,
) -> Robustness:
    """Attack every image at each radius from the smallest up, until its prediction changes.

    An example that is found at one radius counts for all larger ones. Every example is checked
    against its radius and classified afresh, whichever attack found it.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: The true classes, as indices or names. A multi-label model also takes (N, labels)
            rows of 1 and 0, and a regression takes (N, outputs) values.
        eps: The radii in any order, with pixels from 0 to 1.
        attack: One attack or a list, which run in turn on the survivors. "auto" is "apgd-ce" and
            then "apgd-t". The others are "pgd", "pgd-margin", any untargeted attack's name or
            function, and your own as a function or as package.module:name.
        norm: The norm of the radii: "linf" or "l2".
        steps: The most updates in one attempt. By default each attack's own: 100 for APGD and 40
            for PGD.
        step_size: PGD's constant step. By default it falls from eps toward 0.
        restarts: The number of attempts of each attack, each from a new random start.
        noise_samples: The draws that a stochastic model's gradient is averaged over (EOT). By
            default 16.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the radii that are done, and the radii in all.
        chunk_size: The images that run together. By default chosen for the model and device.
        **settings: More settings, for those of the attacks that take them.

    Returns:
        Which images stay right at each radius, the accuracies, and any sign of masked gradients.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> jp.robustness(model, images, 0, eps=[0.01, 0.1], attack="pgd").accuracy.tolist()
        [1.0, 0.0]
    """
    pixels = compact_pixels_for(model, images)
    count, ids = len(pixels), check_ids(ids, len(pixels))
    labels = model.check_labels("labels", labels, pixels.shape)
    check_choice("norm", norm, NORMS)
    radii = np.atleast_1d(check_eps(eps, norm))
    if radii.ndim != 1 or not len(radii):
        raise ValueError(f"eps is a number or a list of them, not an array of shape {radii.shape}.")
    attacks = find_attacks(attack)
    given: Settings = {"steps": steps, "step_size": step_size, **settings}
    given["restarts"] = None if restarts == 1 else restarts
    check_settings(attacks, [name for name, value in given.items() if value is not None])
    given |= {"noise_samples": noise_samples, "chunk_size": chunk_size}
    given = {name: value for name, value in given.items() if value is not None}
    ensemble = Ensemble(model, pixels.shape[1:], attacks, norm, given, key)

    key = check_key(key)
    tasks = make_tasks(model, pixels, None, key, ids, are_labels=True)
    predictions, correct = tasks.target, tasks.head.agrees(tasks.logits, labels)
    # One attack serves both figures: it leaves the label where that holds, else the prediction.
    to_leave: PyTree = np.array(predictions)
    to_leave[correct] = labels[correct]
    tasks = replace(tasks, target=to_leave)
    samples, planned = check_samples(noise_samples, model), ensemble.attempts * len(radii)
    attacker = Attacker(model, tasks, key, ids, samples, chunk_size, planned)

    best, rising_radii = Best.untouched(tasks), np.unique(radii)
    # The least radius at which each image flipped, and at which it had a NaN or infinite gradient.
    flipped_at, nonfinite_at = np.full((2, count), np.inf)
    zero_gradient, flipped_by_noise = np.zeros((2, count), bool)
    for index, radius in enumerate(rising_radii):
        best.score[best.survives] = -np.inf
        best.zero_gradient[:] = False
        ensemble.run(attacker, radius, best, part_of(progress, index, 1, len(rising_radii)))
        zero_gradient |= best.zero_gradient & best.survives
        if radius == rising_radii[-1] and radius > 0 and not model.stochastic:
            flipped_by_noise = noise_flips(attacker, norm, radius, best)
        flipped_at = np.where(best.survives, np.inf, np.minimum(flipped_at, radius))
        nonfinite_at = np.where(best.nonfinite, np.minimum(nonfinite_at, radius), np.inf)

    best.restore(tasks, best.survives)
    flipped = flipped_at <= radii[:, None]
    nonfinite = (nonfinite_at <= radii[:, None]) & ~flipped
    curve = Robustness(
        eps=radii,
        robust=correct & ~flipped & ~nonfinite,
        flipped=flipped,
        correct=correct,
        predictions=predictions,
        adversarial=best.adversarial,
        adversarial_predictions=tasks.head.predict(best.logits),
        nonfinite=nonfinite,
        zero_gradient=zero_gradient,
        flipped_by_noise=flipped_by_noise,
        norm=norm,
        **origin(model, pixels),
    )
    return curve.as_jax()
