"""What the `attack` argument of a robustness curve stands for: a list of attacks, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from jaxperturb import registry
from jaxperturb.attack.result import Attack
from jaxperturb.checks import check_choice
from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.settings import Settings

AttackChoice: TypeAlias = str | Callable[..., Attack]
AUTO, AUTOATTACK = "auto", "autoattack"
# The randomised AutoAttack averages its gradients over this many draws.
AUTOATTACK_SAMPLES = 20
# The curve sets these itself.
_NOT_SETTINGS = ("eps", "targeted")


class Part(NamedTuple):
    """One attack of a plan.

    Attributes:
        attack: The attack, with the settings that the plan gives it.
        nearness: It gets only images that have lost this fraction of their margin to earlier parts.
    """

    attack: Declaration
    nearness: float = 0


_Recipe: TypeAlias = Sequence[tuple[str, Settings, float]]

# Every image gets short searches, with gradients and without. The long ones are for the images that
# those have brought near to falling.
_AUTO: _Recipe = (
    ("apgd-ce", {"steps": 20}, 0),
    ("square", {"queries": 200}, 0),
    ("apgd-t", {"steps": 10}, 0.3),
    ("square", {"queries": 1000}, 0.35),
    ("apgd-ce", {}, 0.55),
    ("apgd-t", {}, 0.75),
    ("square", {}, 0.75),
)
_STANDARD: _Recipe = (("apgd-ce", {}, 0), ("apgd-t", {}, 0), ("fab-t", {}, 0), ("square", {}, 0))
_STANDARD_L1: _Recipe = (
    ("apgd-ce", {"restarts": 5}, 0),
    ("apgd-t", {"target_classes": 5}, 0),
    *_STANDARD[2:],
)
_RANDOMISED: _Recipe = (("apgd-ce", {}, 0), ("apgd-dlr", {}, 0))


def _named_attacks() -> dict[str, Declaration]:
    """Every built-in untargeted attack, and each of its variants."""
    named = {}
    for name in registry.ATTACKS:
        attack = declaration_of(registry.load_method(name))
        if not attack.always_targeted:
            named[name] = attack
            named |= {v: replace(attack, bound=fixed) for v, fixed in attack.variants.items()}
    return named


def as_list(attack: AttackChoice | Sequence[AttackChoice]) -> list[AttackChoice]:
    return [attack] if isinstance(attack, str) or callable(attack) else list(attack)


def _recipe(name: str, norm: str, is_stochastic: bool) -> _Recipe:
    standard = _STANDARD_L1 if norm == "l1" else _STANDARD
    if name == AUTO:
        # In L2 and L1, short searches show no progress on many an image that a long one flips.
        return _AUTO if norm == "linf" else (_AUTO[0], *standard)
    if name != AUTOATTACK:
        return [(name, {}, 0)]
    return _RANDOMISED if is_stochastic else standard


def plan_of(
    attack: AttackChoice | Sequence[AttackChoice], norm: str = "linf", is_stochastic: bool = False
) -> list[Part]:
    """Look up the `attack` argument of `robustness`."""
    named, parts = _named_attacks(), []
    for choice in as_list(attack):
        if not isinstance(choice, str):
            parts.append(Part(declaration_of(choice)))
        elif ":" in choice:
            parts.append(Part(declaration_of(registry.load_method(choice))))
        else:
            check_choice("attack", choice, [AUTO, AUTOATTACK, *named])
            for name, settings, nearness in _recipe(choice, norm, is_stochastic):
                parts.append(
                    Part(replace(named[name], bound=named[name].bound | settings), nearness)
                )
    if not parts:
        raise ValueError("The list of attacks is empty.")
    for found, _ in parts:
        if found.always_targeted or found.bound.get("targeted"):
            raise ValueError(f"A robustness curve needs untargeted attacks, and {found.name} aims.")
    return parts


def find_attacks(attack: AttackChoice | Sequence[AttackChoice]) -> list[Declaration]:
    """The attacks whose settings can be given beside this `attack` argument."""
    return [part.attack for part in plan_of(attack)]


def check_settings(attacks: Sequence[Declaration], settings: Sequence[str]) -> None:
    """Refuse a setting that none of the attacks takes."""
    for name in settings:
        if name in _NOT_SETTINGS or not any(attack.accepts(name) for attack in attacks):
            names = " or ".join(dict.fromkeys(attack.name for attack in attacks))
            raise ValueError(f"`{name}` is not a setting of {names}.")
