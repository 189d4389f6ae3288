"""Accuracy and flip rate over a list of radii, as the worst case over several attacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.curve import Robustness
from jaxperturb.attack.ensemble import Ensemble
from jaxperturb.attack.judge import attack_tasks, judged_logits, over_many_draws
from jaxperturb.attack.norms import NORMS, AnyNormName
from jaxperturb.attack.plans import (
    AUTO,
    AUTOATTACK,
    AUTOATTACK_SAMPLES,
    AttackChoice,
    as_list,
    check_settings,
    plan_of,
)
from jaxperturb.attack.radii import RadiusSearch
from jaxperturb.attack.run import check_eps, check_samples
from jaxperturb.checks import check_choice, check_ids, check_key
from jaxperturb.engine.result import origin
from jaxperturb.engine.settings import Settings
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels, Progress, PyTree


def robustness(
    model: Classifier,
    images: Images,
    labels: Labels,
    *,
    eps: float | Sequence[float] | AnyArray = (2 / 255, 4 / 255, 8 / 255),
    attack: AttackChoice | Sequence[AttackChoice] = "auto",
    norm: AnyNormName = "linf",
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
    """Measure which images keep their prediction under attack, at each of several radii.

    An example that is found at one radius counts for all larger ones. Every example is checked
    against its radius and classified afresh, whichever attack found it.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: The true classes, as indices or names. A multi-label model also takes (N, labels)
            rows of 1 and 0, and a regression takes (N, outputs) values.
        eps: The radii in any order, with pixels from 0 to 1.
        attack: One attack or a list, which run in turn on the survivors. "autoattack" is the
            standard AutoAttack (Croce and Hein, 2020), or for a stochastic model the randomised
            one. "auto" is as strong and much cheaper: it spends its steps on the images that are
            near to falling, and takes one that survives a radius to survive all smaller ones. The
            others are "pgd-margin", "apgd-ce", "apgd-t", "apgd-dlr", any untargeted attack's name
            or function, and your own as a function or as package.module:name.
        norm: The norm of the radii: "linf", "l2", "l1", or for "min-norm" also "l0".
        steps: The most updates in one attempt with gradients. By default each attack's own.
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
    ids = check_ids(ids, len(pixels))
    labels = model.check_labels("labels", labels, pixels.shape)
    check_choice("norm", norm, NORMS)
    radii = np.atleast_1d(check_eps(eps, norm))
    if radii.ndim != 1 or not len(radii):
        raise ValueError(f"eps is a number or a list of them, not an array of shape {radii.shape}.")
    parts, choices = plan_of(attack, norm, model.stochastic), as_list(attack)
    given: Settings = {"steps": steps, "step_size": step_size, **settings}
    given["restarts"] = None if restarts == 1 else restarts
    named = [name for name, value in given.items() if value is not None]
    check_settings([part.attack for part in parts], named)
    given |= {"noise_samples": noise_samples, "chunk_size": chunk_size}
    given = {name: value for name, value in given.items() if value is not None}
    ensemble = Ensemble(model, pixels.shape[1:], parts, norm, given, key)

    key = check_key(key)
    tasks = attack_tasks(model, pixels, None, key, ids)
    predictions, head = tasks.target, tasks.head
    clean_logits = (
        judged_logits(model, key, pixels, ids, labels) if model.stochastic else tasks.logits
    )
    correct = head.agrees(clean_logits, labels)
    # One attack serves both figures: it leaves the label where that holds, else the prediction.
    to_leave: PyTree = np.array(predictions)
    to_leave[correct] = labels[correct]
    tasks = over_many_draws(model, replace(tasks, target=to_leave), key, ids, has_labels=True)
    if noise_samples is None and AUTOATTACK in choices:
        noise_samples = AUTOATTACK_SAMPLES
    samples, planned = check_samples(noise_samples, model), ensemble.attempts * len(radii)
    attacker = Attacker(model, tasks, key, ids, samples, chunk_size, planned)

    tries_noise = not model.stochastic and norm != "l0"
    search = RadiusSearch(attacker, ensemble, np.unique(radii), tries_noise=tries_noise)
    search.run(progress, downward=choices == [AUTO])
    flipped = search.flipped_at <= radii[:, None]
    nonfinite = (search.nonfinite_at <= radii[:, None]) & ~flipped
    curve = Robustness(
        eps=radii,
        robust=correct & ~flipped & ~nonfinite,
        flipped=flipped,
        correct=correct,
        predictions=predictions,
        adversarial=search.examples.adversarial,
        adversarial_predictions=head.predict(search.examples.logits),
        nonfinite=nonfinite,
        zero_gradient=search.zero_gradient,
        flipped_by_noise=search.flipped_by_noise,
        flipped_by_square=search.flipped_by_square,
        norm=norm,
        **origin(model, pixels),
    )
    return curve.as_jax()
