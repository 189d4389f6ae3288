"""The patches that the defence is measured on, trained once and kept in a folder."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxperturb as jp
from benchmarks.camera import MAX_ANGLE, SCALES
from jaxperturb.types import Json


class PatchRecipe(NamedTuple):
    """How to train one patch. `group` names its style, and `settings` go to `train_patch`."""

    group: str
    target: int
    size: int
    settings: dict[str, Json]

    @property
    def name(self) -> str:
        return f"{self.group}-{self.size}-{self.target}"

    @property
    def max_angle(self) -> float:
        return self.settings.get("max_angle", 0)


# The defence was tuned on other classes.
_SHORT = {"steps": 200}
ORDINARY = [
    PatchRecipe("square", 340, 66, _SHORT),  # zebra
    PatchRecipe("square", 988, 48, _SHORT),  # acorn
    PatchRecipe("round", 9, 80, _SHORT | {"shape": "round", "max_angle": 30}),  # ostrich
]
# As one would be trained for printing: at many angles and sizes, and without fine detail.
PRINTABLE = PatchRecipe(
    "printable", 323, 72, _SHORT | {"max_angle": MAX_ANGLE, "scales": SCALES, "smoothness": 30}
)  # monarch
RECIPES = [*ORDINARY, PatchRecipe("smooth", 949, 60, _SHORT | {"smoothness": 60}), PRINTABLE]
# These are trained against the defence.
_STEALTHY = _SHORT | {"smoothness": 30, "stealth": 3}
ADAPTIVE = [
    PatchRecipe("adaptive-round", 949, 74, _STEALTHY | {"shape": "round"}),  # strawberry
    PatchRecipe("adaptive-turned", 949, 66, _STEALTHY | {"max_angle": 45}),
]


def trained(
    recipe: PatchRecipe, model: jp.Classifier, images: np.ndarray, folder: Path
) -> jp.Patch:
    """Load the recipe's patch from `folder`, after training it if it is not there."""
    path = folder / f"{recipe.name}.png"
    if not path.exists():
        model = jp.defended(model) if "stealth" in recipe.settings else model
        patch = jp.train_patch(model, images, recipe.target, size=recipe.size, **recipe.settings)
        folder.mkdir(parents=True, exist_ok=True)
        jp.save_patch(patch, path)
    return jp.load_patch(path)
