"""The patches that the defence is measured on, trained once and kept in a folder."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxperturb as jp


class Recipe(NamedTuple):
    group: str
    target: int
    size: int
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.group}-{self.size}-{self.target}"

    @property
    def max_angle(self) -> float:
        return self.settings.get("max_angle", 0)


# The 66-pixel patches have the default settings. The defence was tuned on other classes.
_SHORT = {"steps": 250}
RECIPES = [
    Recipe("square", 879, 66, {}),  # umbrella
    Recipe("square", 340, 66, {}),  # zebra
    Recipe("square", 805, 32, {"steps": 400}),  # soccer ball
    Recipe("square", 988, 48, _SHORT),  # acorn
    Recipe("round", 9, 80, _SHORT | {"shape": "round", "max_angle": 30}),  # ostrich
    Recipe("rotated", 937, 56, _SHORT | {"max_angle": 45}),  # broccoli
    Recipe("smooth", 949, 60, _SHORT | {"smoothness": 60}),  # strawberry
    Recipe("smooth", 323, 72, _SHORT | {"smoothness": 60}),  # monarch
]
# Trained against the defence.
_HIDDEN = _SHORT | {"smoothness": 30, "stealth": 3}
ADAPTIVE = [
    Recipe("adaptive", 949, 66, _HIDDEN),
    Recipe("adaptive-round", 949, 74, _HIDDEN | {"shape": "round"}),  # of the same area
]


def trained(recipe: Recipe, model: jp.Classifier, images: np.ndarray, folder: Path) -> jp.Patch:
    if not (path := folder / f"{recipe.name}.png").exists():
        model = jp.defended(model) if recipe in ADAPTIVE else model
        patch = jp.train_patch(model, images, recipe.target, size=recipe.size, **recipe.settings)
        folder.mkdir(parents=True, exist_ok=True)
        jp.save_patch(patch, path)
    return jp.load_patch(path)
