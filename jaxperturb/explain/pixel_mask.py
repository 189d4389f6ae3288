"""PixelMask (Kolek, Windesheim, Andrade-Loarca, Kutyniok and Levie, CVPR 2023)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.batching import Progress
from jaxperturb.checks import check_choice, check_images, check_number
from jaxperturb.classifier import Classifier
from jaxperturb.engine.method import Task, Terms
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.mask_method import Game, MaskInit, MaskMethod, Objective, explain_with
from jaxperturb.ops.filters import blend, gaussian_blur
from jaxperturb.ops.kinks import absolute, clamp
from jaxperturb.ops.noise import normal, uniform
from jaxperturb.presets import Presets, resolve
from jaxperturb.pytrees import pytree, static

Obfuscation = Literal["uniform", "gaussian", "zeros"]

_PUBLISHED = {
    "steps": 300,
    "noise_samples": 16,
    "mask_init": "ones",
    "beta2": 0.999,
    "decay": 0.0,
    "objective": "probability",
    "lr": 0.1,
    "l1": 1.0,
    "tv": 0.0,
    "obfuscation": "uniform",
    "maximize_label": True,
    "game": "preservation",
    "gradient_blur": 0.0,
    "jitter": 0,
}
# The published objective, on a schedule that reaches its loss in an eighth of the passes.
_QUICK = _PUBLISHED | {"steps": 600, "noise_samples": 1, "lr": 0.2, "beta2": 0.9, "decay": 1.0}


def presets(size: Sequence[int]) -> Presets:
    """The settings for images of this (H, W)."""
    scale = min(size[:2]) / 224
    default = _QUICK | {
        "steps": 64,
        "mask_init": 0.5,
        "objective": "log",
        "lr": 0.1,
        "l1": 12.0,
        "tv": 400 * scale**2,  # the same shape has steps of 1 / scale between pixels
        "gradient_blur": 3 * scale,
        "jitter": round(4 * scale),
    }
    return {"default": default, "published": _PUBLISHED, "quick": _QUICK}


class Noise(NamedTuple):
    """Raw (H, W, C) draws of U[0, 1) or N(0, 1), and the jitter's offset."""

    draws: Array | None
    offset: Array | None = None


@pytree
class PixelMask(MaskMethod):
    """One mask value for each pixel, against fresh noise v. The defaults are the published ones.

    z = clamp(m·x + (1 − m)·v),   loss = (r − p(z))² + l1·mean|m| + tv·(Σ Δrow² + Σ Δcol²)/(H·W)

    r is 1 with `maximize_label`, and otherwise p(x). The deletion game has r = 0 and |1 − m|.
    The log objective has |log r − log p(z)| to preserve, and −log(1 − p(z)) to delete.
    """

    lr: float = 0.1
    l1: float = 1.0
    tv: float = 0.0
    obfuscation: Obfuscation = static(default="uniform")
    maximize_label: bool = static(default=True)
    gradient_blur: float = static(default=0.0)

    def check(self) -> None:
        super().check()
        check_choice("obfuscation", self.obfuscation, get_args(Obfuscation))
        check_number("gradient_blur", self.gradient_blur, 0, 200)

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
        holds_own = self.game == "preservation" and not self.maximize_label
        if self.objective == "log":
            goal = self.log_distortion(task.logits, task.target) if holds_own else 0
            distortion = absolute(self.log_distortion(logits, task.target) - goal)
        else:
            goal = (
                losses.probability(task.logits, task.target)
                if holds_own
                else int(self.game == "preservation")
            )
            distortion = jnp.square(goal - probability)
        return distortion, {"distortion": distortion, "probability": probability}

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        l1, tv = losses.l1(self.marked(params)), losses.squared_total_variation(params)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def optimizer(self) -> optax.GradientTransformation:
        adam = super().optimizer()

        def update(gradient: Any, state: Any, params: Any = None) -> Any:
            return adam.update(gaussian_blur(gradient, self.gradient_blur), state, params)

        return optax.GradientTransformation(adam.init, update)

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
    beta2: float | None = None,
    decay: float | None = None,
    l1: float | None = None,
    tv: float | None = None,
    obfuscation: Obfuscation | None = None,
    mask_init: MaskInit | None = None,
    maximize_label: bool | None = None,
    game: Game | None = None,
    objective: Objective | None = None,
    gradient_blur: float | None = None,
    jitter: int | None = None,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Explanation:
    """Find the fewest pixels that hold the class when all others turn to noise.

    Settings left at None come from `preset`: "default", "published" or "quick". The arguments
    that are not listed are those of `optimize`.

    Args:
        noise_samples: The fills that each step averages over.
        lr, beta2: Adam's rate, and the decay of its squared gradients.
        decay: The share of the rate that is gone by the last step.
        l1, tv: The weights of the mask's size and roughness.
        obfuscation: The fill: "uniform" or "gaussian" noise with the image's own mean and
            spread, or "zeros".
        mask_init: "ones", "zeros", a number, one (H, W) mask, or one for each image.
        maximize_label: Aim for a probability of 1, instead of the untouched image's.
        game: "preservation", or "deletion" for the fewest pixels whose removal loses the class.
        objective: "probability" as published, or "log", which still has a gradient where the
            model is sure.
        gradient_blur: σ of a blur on the gradient, in pixels. Without it, Adam makes a whole step
            of each pixel's noise.
        jitter: The image moves under the mask by up to this many pixels.
    """
    images = check_images(images, model.input_shape)
    settings = resolve(
        presets(images.shape[1:]),
        preset,
        steps=steps,
        noise_samples=noise_samples,
        lr=lr,
        beta2=beta2,
        decay=decay,
        l1=l1,
        tv=tv,
        obfuscation=obfuscation,
        mask_init=mask_init,
        maximize_label=maximize_label,
        game=game,
        objective=objective,
        gradient_blur=gradient_blur,
        jitter=jitter,
    )
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return explain_with(PixelMask, settings, model, images, targets, **options)
