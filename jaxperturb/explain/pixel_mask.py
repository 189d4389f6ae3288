"""PixelMask (Kolek, Windesheim, Andrade-Loarca, Kutyniok and Levie, CVPR 2023)."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import check_choice, check_images, check_number
from jaxperturb.engine.method import Task, Terms
from jaxperturb.engine.presets import Presets, is_small, resolve
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.mask_method import Game, MaskInit, MaskMethod, Objective, explain_with
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import blend, gaussian_blur
from jaxperturb.ops.noise import normal, uniform
from jaxperturb.ops.nonsmooth import absolute, clamp
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Progress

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
    "noise_scale": 1.0,
    "maximize_label": True,
    "game": "preservation",
    "gradient_blur": 0.0,
    "jitter": 0,
    "relative": False,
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
        "tv": max(50.0, 400 * scale**2),  # the same shape has steps of 1 / scale between pixels
        "gradient_blur": max(1.5, 3 * scale),
        "noise_scale": min(1.0, scale),  # a network for small images does not average noise away
        "jitter": round(4 * scale),
        "relative": True,
    }
    if is_small(size):
        default |= {"game": "both", "l1": 6.0, "lr": 0.05}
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
    noise_scale: float = 1.0

    def check(self) -> None:
        super().check()
        check_choice("obfuscation", self.obfuscation, get_args(Obfuscation))
        check_number("noise_scale", self.noise_scale)
        check_number("gradient_blur", self.gradient_blur, 0, 200)

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return image_shape[:2]

    def has_noise(self) -> bool:
        return self.obfuscation != "zeros"

    def _with_statistics(self, task: Task, filled_logits: Array | None = None) -> Task:
        return self.with_scale(
            task, filled_logits, mean=task.image.mean(), std=task.image.std(ddof=1)
        )

    def probes(self, model: Classifier, task: Task) -> Array:
        """The image with every pixel replaced, by one fixed draw of the noise."""
        noise = self.sample(task, jax.random.key(0))
        return self.mix(jnp.zeros_like(task.image[..., 0]), self._with_statistics(task), noise)[
            None
        ]

    def prepare(self, model: Classifier, task: Task) -> Task:
        return self._with_statistics(task, None if task.probed is None else task.probed[0])

    def sample(self, task: Task, key: Array) -> Noise:
        fill_key, offset_key = jax.random.split(key)
        draw = {"uniform": uniform, "gaussian": normal}.get(self.obfuscation)
        return Noise(draw and draw(fill_key, task.image.shape), self.sample_offset(offset_key))

    def mix(self, mask: Array, task: Task, noise: Noise | Array | None) -> Array:
        draws, offset = noise if isinstance(noise, Noise) else Noise(noise)
        fill = jnp.zeros(())
        if self.has_noise():
            if draws is None:
                raise ValueError(f"A step with {self.obfuscation} fills needs noise from draw.")
            unit = 2 * draws - 1 if self.obfuscation == "uniform" else draws
            fill = task.data["mean"] + self.noise_scale * task.data["std"] * unit
        return clamp(blend(mask, self.jittered(task.image, offset), fill))

    def distortion(self, log_odds: Array, task: Task, preserves: bool) -> Array:
        own_odds = self.log_odds(task.logits, task)
        holds_own = preserves and not self.maximize_label
        if self.objective == "log":
            goal = self.log_distortion(own_odds, preserves) if holds_own else 0
            return absolute(self.log_distortion(log_odds, preserves) - goal)
        goal = jax.nn.sigmoid(own_odds) if holds_own else int(preserves)
        return jnp.square(goal - jax.nn.sigmoid(log_odds))

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        l1, tv = losses.l1(self.marked(params)), losses.squared_total_variation(params)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def optimizer(self) -> optax.GradientTransformation:
        adam = super().optimizer()

        def update(gradient: Any, state: Any, params: Any = None) -> Any:
            return adam.update(gaussian_blur(gradient, self.gradient_blur), state, params)

        return optax.GradientTransformation(adam.init, update)

    def finish(self, params: Array, task: Task) -> dict[str, Array]:
        perturbed = jnp.clip(params[..., None] * task.image, 0, 1)
        return self.maps(params, self.marked(params), perturbed, task)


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
    noise_scale: float | None = None,
    mask_init: MaskInit | None = None,
    maximize_label: bool | None = None,
    game: Game | None = None,
    objective: Objective | None = None,
    gradient_blur: float | None = None,
    jitter: int | None = None,
    relative: bool | None = None,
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
        noise_scale: The noise's spread, as a fraction of the image's.
        mask_init: "ones", "zeros", a number, one (H, W) mask, or one for each image.
        maximize_label: Aim for a probability of 1, instead of the untouched image's.
        game: "preservation"; "deletion" for the fewest pixels whose removal loses the class; or
            "both", which takes two passes a step.
        objective: "probability" as published, or "log", which still has a gradient where the
            model is sure.
        gradient_blur: σ of a blur on the gradient, in pixels. Without it, Adam makes a whole step
            of each pixel's noise.
        jitter: The image moves under the mask by up to this many pixels.
        relative: Where the fill alone still has the class, count only what the image adds to it.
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
        noise_scale=noise_scale,
        mask_init=mask_init,
        maximize_label=maximize_label,
        game=game,
        objective=objective,
        gradient_blur=gradient_blur,
        jitter=jitter,
        relative=relative,
    )
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return explain_with(PixelMask, settings, model, images, targets, **options)
