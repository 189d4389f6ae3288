"""The attacks of a robustness curve: finding them by name, and running them one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jaxperturb import registry
from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.best import Best
from jaxperturb.attack.method import AttackMethod
from jaxperturb.attack.norms import NORMS
from jaxperturb.attack.result import Attack, succeeds
from jaxperturb.checks import as_floats, check_choice
from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import Key, Progress

AttackChoice: TypeAlias = str | Callable[..., Attack]
AUTO = "auto"
# What "auto" stands for: the gradient attacks of the standard AutoAttack.
AUTO_ATTACKS = ("apgd-ce", "apgd-t")
# The curve sets these itself.
_NOT_SETTINGS = ("eps", "targeted")
# An example may lie this far outside its radius, as a fraction of it, and in pixels.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 1e-4, 1e-6


def _named_attacks() -> dict[str, Declaration]:
    """Every built-in untargeted attack, and each of its variants."""
    named = {}
    for name in registry.ATTACKS:
        attack = declaration_of(registry.load_method(name))
        if not attack.always_targeted:
            named[name] = attack
            named |= {v: replace(attack, bound=fixed) for v, fixed in attack.variants.items()}
    return named


def find_attacks(attack: AttackChoice | Sequence[AttackChoice]) -> list[Declaration]:
    """Look up the `attack` argument of `robustness`."""
    choices = [attack] if isinstance(attack, str) or callable(attack) else list(attack)
    if not choices:
        raise ValueError("The list of attacks is empty.")
    named, attacks = _named_attacks(), []
    for choice in choices:
        if not isinstance(choice, str):
            attacks.append(declaration_of(choice))
        elif ":" in choice:
            attacks.append(declaration_of(registry.load_method(choice)))
        else:
            check_choice("attack", choice, [AUTO, *named])
            attacks += [named[name] for name in (AUTO_ATTACKS if choice == AUTO else [choice])]
    for found in attacks:
        if found.always_targeted or found.bound.get("targeted"):
            raise ValueError(f"A robustness curve needs untargeted attacks, and {found.name} aims.")
    return attacks


def check_settings(attacks: Sequence[Declaration], settings: Sequence[str]) -> None:
    """Refuse a setting that none of the attacks takes."""
    for name in settings:
        if name in _NOT_SETTINGS or not any(attack.accepts(name) for attack in attacks):
            names = " or ".join(dict.fromkeys(attack.name for attack in attacks))
            raise ValueError(f"`{name}` is not a setting of {names}.")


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
        self, attacker: Attacker, norm: str, eps: float, best: Best, progress: Progress
    ) -> None:
        rows, tasks = np.flatnonzero(best.survives), attacker.tasks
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
        best.confirm(rows[hits], adversarial[hits], logits[hits])
        best.nonfinite[rows] |= np.array([result.nonfinite for result in results], bool)
        best.zero_gradient[rows] |= np.array([result.zero_gradient for result in results], bool)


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
        attacks: Sequence[Declaration],
        norm: str,
        settings: Settings,
        key: Key,
    ) -> None:
        self.norm = norm
        # Neighbouring attempts form one stage, so that the queue can plan for all of them.
        self._stages: list[list[AttackMethod] | _Call] = []
        for attack in attacks:
            accepted = {name: value for name, value in settings.items() if attack.accepts(name)}
            # A plain function may pass its `**settings` on, so it is not sent the default norm.
            if "norm" in attack.settings or (attack.accepts("norm") and norm != "linf"):
                accepted["norm"] = norm
            stage = _stage_of(model, image_shape, attack, accepted, key)
            last = self._stages[-1] if self._stages else None
            if isinstance(stage, list) and isinstance(last, list):
                last.extend(stage)
            else:
                self._stages.append(stage)
        self.attempts = [a for stage in self._stages if isinstance(stage, list) for a in stage]

    def run(self, attacker: Attacker, eps: np.float32, best: Best, progress: Progress) -> None:
        """Attack the survivors in `best` at one radius."""
        number = 0  # of the next attempt, each of which has its own noise
        for index, stage in enumerate(self._stages):
            part = part_of(progress, index, 1, len(self._stages))
            if isinstance(stage, _Call):
                stage.run(attacker, self.norm, float(eps), best, part)
            else:
                radii, rows = np.full(len(attacker.ids), eps), np.flatnonzero(best.survives)
                attacker.run(stage, radii, rows, best, part, number)
                number += len(stage)
            part(1, 1)


def _stage_of(
    model: Classifier, image_shape: Sequence[int], attack: Declaration, settings: Settings, key: Key
) -> list[AttackMethod] | _Call:
    if attack.search and issubclass(attack.search, AttackMethod):
        method, options = attack.search.from_arguments(attack.resolve(image_shape, settings))
        if method.early_exit and not method.quantize:
            return method.attempts(options.get("restarts", 1), model, image_shape)
    return _Call(model, attack, settings | {"key": key})
