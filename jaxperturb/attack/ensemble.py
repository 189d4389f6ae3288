"""Running the attacks of a robustness curve one after another, at one radius."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.best import Best
from jaxperturb.attack.method import AttackMethod
from jaxperturb.attack.norms import NORMS
from jaxperturb.attack.plans import Part
from jaxperturb.attack.result import Attack, succeeds
from jaxperturb.checks import as_floats
from jaxperturb.engine.declaration import Declaration
from jaxperturb.engine.settings import Settings
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import Key, Progress

# An example may lie this far outside its radius, as a fraction of it, and in pixels.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-4, 1e-6


class _Call:
    """An attack that is called as a function. Its examples are checked before they count."""

    def __init__(self, model: Classifier, attack: Declaration, settings: Settings) -> None:
        self.model = model
        self.attack = attack
        self.settings = settings
        # An attack without a radius finds the same example at every one, so it runs only once.
        self.examples: dict[int, Attack] = {}

    def _results(
        self, attacker: Attacker, eps: float, rows: np.ndarray, progress: Progress
    ) -> list[Attack]:
        takes_radius = self.attack.accepts("eps")
        if takes_radius or not self.examples:
            settings = self.attack.for_rows(self.settings, len(attacker.ids), rows)
            result = self.attack.call(
                self.model,
                as_floats(attacker.tasks.image[rows]),
                attacker.tasks.target[rows],
                ids=attacker.ids[rows],
                progress=progress,
                **(settings | {"eps": eps} if takes_radius else settings),
            )
            result = self.attack.check_result(result, Attack, len(rows))
            self.examples = dict(zip(rows.tolist(), result, strict=True))
        return [self.examples[row] for row in rows.tolist()]

    def run(
        self,
        attacker: Attacker,
        norm: str,
        eps: float,
        rows: np.ndarray,
        best: Best,
        progress: Progress,
    ) -> None:
        tasks = attacker.tasks
        if not (len(rows) and eps > 0):
            return
        results = self._results(attacker, eps, rows, progress)
        adversarial = pixels_for(self.model, [result.adversarial for result in results])
        distance = NORMS[norm].sizes(adversarial - as_floats(tasks.image[rows]))
        is_within = distance <= eps * (1 + _RELATIVE_ROUNDING) + _ABSOLUTE_ROUNDING
        # To leave these examples out in silence would make the model look robust.
        if "eps" in self.attack.settings and not is_within.all():
            raise ValueError(
                f"{self.attack.name} was given eps {eps:g}, but moved an image by "
                f"{distance.max():g} in the norm {norm}."
            )
        logits = attacker.logits(adversarial, rows)
        hits = is_within & succeeds(tasks.head, logits, tasks.target[rows], targeted=False)
        best.confirm(rows[hits], adversarial[hits], logits[hits], distance[hits])
        best.nonfinite[rows] |= np.array([result.nonfinite for result in results], bool)
        best.zero_gradient[rows] |= np.array([result.zero_gradient for result in results], bool)


class _Stage(NamedTuple):
    """A part of the plan: attempts on the curve's own queue, or else a call."""

    work: list[AttackMethod] | _Call
    nearness: float


class Ensemble:
    """A list of attacks, of which each gets the images that the ones before have left.

    An attack that declares its `AttackMethod` runs as attempts on the curve's own queue, with one
    compiled program for all radii. Any other is called as a function.

    Attributes:
        attempts: All the attempts on the queue, for one radius.
    """

    def __init__(
        self,
        model: Classifier,
        image_shape: Sequence[int],
        parts: Sequence[Part],
        norm: str,
        settings: Settings,
        key: Key,
    ) -> None:
        self.norm = norm
        self._stages = []
        for attack, nearness in parts:
            accepted = {name: value for name, value in settings.items() if attack.accepts(name)}
            # A plain function may pass its `**settings` on, so it is not sent the default norm.
            if "norm" in attack.settings or (attack.accepts("norm") and norm != "linf"):
                accepted["norm"] = norm
            work = _work_of(model, image_shape, attack, accepted, key)
            self._stages.append(_Stage(work, nearness))
        self.attempts = [a for work, _ in self._stages if isinstance(work, list) for a in work]

    def run(
        self, attacker: Attacker, eps: np.float32, rows: np.ndarray, best: Best, progress: Progress
    ) -> np.ndarray:
        """Attack these rows at one radius.

        Return for each image whether a search without gradients was the first to succeed, after
        one with gradients had failed.
        """
        count = len(attacker.ids)
        # An attempt's score is its best margin, which is negative until it succeeds.
        closest = np.full(count, -np.inf)
        fell_without_gradient, had_gradient = np.zeros(count, bool), False
        number = 0  # of the next attempt, each of which has its own noise
        for index, (work, nearness) in enumerate(self._stages):
            part = part_of(progress, index, 1, len(self._stages))
            chosen = rows = rows[best.survives[rows]]
            if nearness and len(rows):
                chosen = rows[closest[rows] >= (1 - nearness) * attacker.first_margins[rows]]
            if isinstance(work, _Call):
                work.run(attacker, self.norm, float(eps), chosen, best, part)
            else:
                attacker.run(work, np.full(count, eps), chosen, best, part, number)
                number += len(work)
                if had_gradient and not work[0].needs_gradient:
                    fell_without_gradient[chosen] = ~best.survives[chosen]
                had_gradient |= work[0].needs_gradient
            closest = np.fmax(closest, best.score)
            part(1, 1)
        return fell_without_gradient


def _work_of(
    model: Classifier, image_shape: Sequence[int], attack: Declaration, settings: Settings, key: Key
) -> list[AttackMethod] | _Call:
    if attack.search and issubclass(attack.search, AttackMethod):
        method, options = attack.search.from_arguments(attack.resolve(image_shape, settings))
        if method.early_exit and not method.quantize:
            return method.attempts(options.get("restarts", 1), model, image_shape)
    return _Call(model, attack, settings | {"key": key})
