"""PixelMask (Kolek, Windesheim, Andrade-Loarca, Kutyniok and Levie, CVPR 2023)."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import check_choice
from jaxperturb.classifier import Classifier
from jaxperturb.engine.loop import Progress
from jaxperturb.engine.method import Task, Terms
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.mask_method import Game, MaskInit, MaskMethod, explain_with
from jaxperturb.ops.noise import normal, uniform
from jaxperturb.presets import resolve
from jaxperturb.ops.filters import blend
from jaxperturb.ops.kinks import clamp
from jaxperturb.pytrees import pytree, static

Obfuscation = Literal["uniform", "gaussian", "zeros"]

_PUBLISHED = {
    "steps": 300,
    "noise_samples": 16,
    "mask_init": "ones",
    "lr": 0.1,
    "l1": 1.0,
    "tv": 0.0,
    "obfuscation": "uniform",
    "maximize_label": True,
    "game": "preservation",
    "jitter": 0,
}
PRESETS = {
    "default": _PUBLISHED | {"steps": 150, "noise_samples": 4, "tv": 10.0, "jitter": 4},
    "published": _PUBLISHED,
}


class Noise(NamedTuple):
    """Raw (H, W, C) draws of U[0, 1) or N(0, 1), and the jitter's offset."""

    draws: Array | None
    offset: Array | None = None


@pytree
class PixelMask(MaskMethod):
    """One mask value for each pixel, against fresh noise v. The fields default to the published ones.

    z = clamp(m·x + (1 − m)·v),   loss = (r − p(z))² + l1·mean|m| + tv·(Σ Δrow² + Σ Δcol²)/(H·W)

    r is 1 with `maximize_label`, and otherwise p(x). The deletion game has r = 0 and |1 − m|.
    """

    lr: float = 0.1
    l1: float = 1.0
    tv: float = 0.0
    obfuscation: Obfuscation = static(default="uniform")
    maximize_label: bool = static(default=True)

    def check(self) -> None:
        super().check()
        check_choice("obfuscation", self.obfuscation, get_args(Obfuscation))

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return image_shape[:2]

    def has_noise(self) -> bool:
        return self.obfuscation != "zeros"

    def prepare(self, model: Classifier, task: Task) -> Task:
        statistics = {"mean": task.image.mean(), "std": task.image.std(ddof=1)}
        return replace(task, data=task.data | statistics)

    def sample(self, task: Task, key: Array) -> Noise:
        fill_key, offset_key = jax.random.split(key)
        draw = {"uniform": uniform, "gaussian": normal}.get(self.obfuscation)
        return Noise(draw and draw(fill_key, task.image.shape), self.sample_offset(offset_key))

    def perturb(self, params: Array, task: Task, noise: Noise | Array | None) -> Array:
        draws, offset = noise if isinstance(noise, Noise) else Noise(noise)
        fill = jnp.zeros(())
        if self.has_noise():
            if draws is None:
                raise ValueError(f"A step with {self.obfuscation} fills needs noise from draw.")
            unit = 2 * draws - 1 if self.obfuscation == "uniform" else draws
            fill = task.data["mean"] + task.data["std"] * unit
        return clamp(blend(params, self.jittered(task.image, offset), fill))

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        probability = losses.probability(logits, task.target)
        held = 1 if self.maximize_label else losses.probability(task.logits, task.target)
        goal = 0 if self.game == "deletion" else held
        distortion = jnp.square(goal - probability)
        return distortion, {"distortion": distortion, "probability": probability}

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        l1, tv = losses.l1(self.marked(params)), losses.squared_total_variation(params)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def finish(self, params: Array, task: Task) -> dict[str, Array]:
        return {
            "mask": params,
            "saliency": self.marked(params),
            "perturbed": jnp.clip(params[..., None] * task.image, 0, 1),
        }


def pixel_mask(
    model: Classifier,
    images: Any,
    targets: Any = None,
    *,
    key: Array | int = 0,
    preset: str | None = None,
    steps: int | None = None,
    noise_samples: int | None = None,
    lr: float | None = None,
    l1: float | None = None,
    tv: float | None = None,
    obfuscation: Obfuscation | None = None,
    mask_init: MaskInit | None = None,
    maximize_label: bool | None = None,
    game: Game | None = None,
    jitter: int | None = None,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Explanation:
    """Find the fewest pixels that hold the class when all others turn to noise.

    Settings left at None come from `preset`: "default" or "published". The arguments that are not
    listed are those of `optimize`.

    Args:
        noise_samples: The fills that each step averages over.
        lr, l1, tv: Adam's rate, and the weights of the mask's size and roughness.
        obfuscation: The fill: "uniform" or "gaussian" noise with the image's own mean and
            spread, or "zeros".
        mask_init: "ones", "zeros", a number, one (H, W) mask, or one for each image.
        maximize_label: Aim for a probability of 1, instead of the untouched image's.
        game: "preservation", or "deletion" for the fewest pixels whose removal loses the class.
        jitter: The image moves under the mask by up to this many pixels.
    """
    settings = resolve(
        PRESETS,
        preset,
        steps=steps,
        noise_samples=noise_samples,
        lr=lr,
        l1=l1,
        tv=tv,
        obfuscation=obfuscation,
        mask_init=mask_init,
        maximize_label=maximize_label,
        game=game,
        jitter=jitter,
    )
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return explain_with(PixelMask, settings, model, images, targets, **options)
