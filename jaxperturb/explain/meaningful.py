"""Meaningful Perturbations (Fong and Vedaldi, ICCV 2017)."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import check_choice, check_count, check_images, check_number, check_numbers
from jaxperturb.engine.method import Task, Terms
from jaxperturb.engine.presets import Presets, is_small, resolve
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.mask_method import Game, MaskInit, MaskMethod, Objective, explain_with
from jaxperturb.explain.odds_scale import prefers_blank
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.ops.filters import blend, gaussian_blur, min_max_scale, resize
from jaxperturb.ops.noise import normal
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Progress

Fill = Literal["auto", "blur", "constant", "noise"]

_PUBLISHED = {
    "steps": 100,
    "noise_samples": 1,
    "mask_init": "ones",
    "beta2": 0.999,
    "decay": 0.0,
    "objective": "probability",
    "lr": 0.2,
    "l1": 0.01,
    "tv": 0.02,
    "tv_beta": 3.0,
    "noise_std": 1.0,
    "mask_size": 28,
    "game": "deletion",
    "fill": "blur",
    "blur_sigma": 5.0,
    "blur_size": 11,
    "mask_blur": 0.0,
    "jitter": 0,
    "relative": False,
}
# The authors' code sums its penalties over a 28×28 mask, where ours are means.
_AUTHORS = _PUBLISHED | {
    "steps": 300,
    "lr": 0.1,
    "l1": 1e-4 * 28 * 28,
    "tv": 1e-2 * 28 * 27,
    "noise_std": 0.0,
    "blur_sigma": 10.0,
    "blur_size": None,
    "mask_blur": 5.0,
    "jitter": 4,
}


def presets(size: Sequence[int]) -> Presets:
    """The settings for images of this (H, W)."""
    scale = min(size[:2]) / 224
    default = _AUTHORS | {
        "steps": 60,
        "mask_init": 0.5,
        "game": "preservation",
        "objective": "log",
        "lr": 0.15,
        "beta2": 0.9,
        "decay": 1.0,
        "l1": 3.0,
        "tv": 150.0,
        "noise_std": None,
        "mask_size": min(56, *size[:2]),
        "blur_sigma": max(2.0, 10 * scale),
        "mask_blur": max(1.0, 2 * scale),
        "jitter": round(4 * scale),
        "fill": "auto",
        "relative": True,
    }
    if is_small(size):
        default["game"] = "both"
    fine = default | {"l1": 1.5, "tv": 10.0}
    return {"default": default, "fine": fine, "published": _PUBLISHED, "authors": _AUTHORS}


class Noise(NamedTuple):
    """(H, W, C) draws of N(0, 1) for the added noise and for a noise fill; the jitter's offset."""

    added: Array | None = None
    fill: Array | None = None
    offset: Array | None = None


def _noise_unit(model: Classifier, image: Array) -> Array:
    return jnp.broadcast_to(jnp.array(model.std, image.dtype), image.shape)


@pytree
class MeaningfulPerturbation(MaskMethod):
    """A small mask m, upsampled by U, against a fill b. The fields default to the published ones.

    z = U(m)·x + (1 − U(m))·b + noise,   loss = p(z) + l1·mean|1 − m| + tv·TV_β(m)

    The noise has `noise_std` after the model's normalisation. The preservation game has 1 − p(z)
    and |m|. The log objective has −log(1 − p(z)) to delete, and −log p(z) to preserve.
    """

    lr: float = 0.2
    l1: float = 0.01
    tv: float = 0.02
    game: Game = static(default="deletion")
    tv_beta: float = 3.0
    noise_std: float = 1.0
    mask_size: int | tuple[int, int] = static(default=28)
    fill: Fill = static(default="blur")
    blur_sigma: float = static(default=5.0)
    blur_size: int | None = static(default=11)
    mask_blur: float = static(default=0.0)

    per_image = (*MaskMethod.per_image, "tv_beta", "noise_std")

    def check(self) -> None:
        super().check()
        check_numbers("tv_beta", self.tv_beta, 0.01, 100)
        check_numbers("noise_std", self.noise_std)
        check_choice("fill", self.fill, get_args(Fill))
        for name in ("blur_sigma", "mask_blur"):
            check_number(name, getattr(self, name), 0, 200)
        if (
            self.blur_size is not None
            and check_count("blur_size", self.blur_size, 1, 1201) % 2 == 0
        ):
            raise ValueError(f"blur_size must be odd, not {self.blur_size}.")
        if np.shape(self.mask_size) not in ((), (2,)):
            raise ValueError(f"mask_size is one side or (height, width), not {self.mask_size}.")
        for side in self.mask_shape(()):
            check_count("mask_size", side, 1, 4096)

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        size = self.mask_size
        return size if isinstance(size, tuple) else (size, size)

    def has_noise(self) -> bool:
        return bool(np.any(self.noise_std)) or self.fill == "noise"

    def _fills(self, model: Classifier, image: Array) -> list[Array]:
        """The fill, or for "auto" the two that it chooses from."""
        if self.fill in ("constant", "noise"):
            return [jnp.broadcast_to(image.mean((0, 1)), image.shape)]
        blurred = gaussian_blur(image, self.blur_sigma, self.blur_size)
        return [blurred, model.blank(image)] if self.fill == "auto" else [blurred]

    def has_probes(self, head: Head) -> bool:
        return super().has_probes(head) or self.fill == "auto"

    def probes(self, model: Classifier, task: Task) -> Array:
        """Each fill, under one fixed draw of the noise."""
        noise = _noise_unit(model, task.image) * normal(jax.random.key(0), task.image.shape)
        fills = [fill + self.of(task).noise_std * noise for fill in self._fills(model, task.image)]
        return jnp.stack(fills).clip(0, 1)

    def prepare(self, model: Classifier, task: Task) -> Task:
        image, fills = task.image, self._fills(model, task.image)
        fill, filled_logits = fills[0], None
        if task.probed is not None:
            takes_last = prefers_blank(task, task.probed[0], task.probed[-1])
            fill = jnp.where(takes_last, fills[-1], fills[0])
            filled_logits = jnp.where(takes_last, task.probed[-1], task.probed[0])
        unit = _noise_unit(model, image)
        return self.with_scale(task, filled_logits, fill=fill, unit=unit, std=image.std())

    def sample(self, task: Task, key: Array) -> Noise:
        added_key, fill_key, offset_key = jax.random.split(key, 3)
        fill = normal(fill_key, task.image.shape) if self.fill == "noise" else None
        return Noise(normal(added_key, task.image.shape), fill, self.sample_offset(offset_key))

    def upsample(self, mask: Array, task: Task) -> Array:
        height, width, _ = task.image.shape
        return gaussian_blur(resize(mask, (height, width)), self.mask_blur)

    def mix(self, mask: Array, task: Task, noise: Noise | None) -> Array:
        added, fill_draws, offset = noise or Noise()
        fill = self.jittered(task.data["fill"], offset)
        if fill_draws is not None:
            fill += task.data["std"] * fill_draws
        mixed = blend(self.upsample(mask, task), self.jittered(task.image, offset), fill)
        return mixed if added is None else mixed + self.noise_std * task.data["unit"] * added

    def distortion(self, log_odds: Array, task: Task, preserves: bool) -> Array:
        if self.objective == "log":
            return self.log_distortion(log_odds, preserves)
        return jax.nn.sigmoid(-log_odds if preserves else log_odds)

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        l1, tv = losses.l1(self.marked(params)), losses.total_variation(params, self.tv_beta)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def finish(self, params: Array, task: Task) -> dict[str, Array]:
        saliency = min_max_scale(self.upsample(self.marked(params), task))
        return self.maps(params, saliency, jnp.clip(self.mix(params, task, None), 0, 1), task)


def meaningful_perturbation(
    model: Classifier,
    images: Any,
    targets: Any = None,
    *,
    key: Array | int = 0,
    preset: str | None = None,
    steps: int | None = None,
    lr: float | None = None,
    beta2: float | None = None,
    decay: float | None = None,
    l1: float | None = None,
    tv: float | None = None,
    tv_beta: float | None = None,
    noise_std: float | None = None,
    noise_samples: int | None = None,
    mask_size: int | tuple[int, int] | None = None,
    mask_init: MaskInit | None = None,
    game: Game | None = None,
    objective: Objective | None = None,
    fill: Fill | None = None,
    blur_sigma: float | None = None,
    blur_size: int | None = None,
    mask_blur: float | None = None,
    jitter: int | None = None,
    relative: bool | None = None,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Explanation:
    """Find the smallest smooth region whose presence holds the class, or whose removal loses it.

    Settings left at None come from `preset`: "default", "fine", "published" or "authors". Arguments
    that are not listed are those of `optimize`.

    Args:
        lr, beta2: Adam's rate, and the decay of its squared gradients.
        decay: The share of the rate that is gone by the last step.
        l1, tv, tv_beta: The weights of the mask's size and roughness, and the roughness's exponent.
        noise_std: Of Gaussian noise added after the model's normalisation. By default 0.1, or
            0.025 if the model takes plain pixels, which is as much.
        noise_samples: The draws of noise and jitter that each step averages over.
        mask_size: The mask's side, or its (height, width).
        mask_init: "ones", "zeros", a number, one mask, or one for each image.
        game: "deletion", "preservation", or "both", which takes two passes a step.
        fill: What replaces pixels: the image's "blur", its "constant" mean colour, or Gaussian
            "noise" around that colour. "auto" is the blur, unless that still has the class and the
            model's mean colour has less of it.
        blur_sigma, blur_size: The fill's blur. The size is 11 when published, otherwise out to 3σ.
        mask_blur: σ of a blur on the upsampled mask, in pixels.
        objective: "probability" as published, or "log", which still has a gradient where the
            model is sure.
        jitter: The image moves under the mask by up to this many pixels.
        relative: Where the fill alone still has the class, count only what the image adds to it.
    """
    images = check_images(images, model.input_shape)
    settings = resolve(
        presets(images.shape[1:]),
        preset,
        steps=steps,
        lr=lr,
        beta2=beta2,
        decay=decay,
        l1=l1,
        tv=tv,
        tv_beta=tv_beta,
        noise_std=noise_std,
        noise_samples=noise_samples,
        mask_size=tuple(mask_size) if isinstance(mask_size, list) else mask_size,
        mask_init=mask_init,
        game=game,
        objective=objective,
        fill=fill,
        blur_sigma=blur_sigma,
        blur_size=blur_size,
        mask_blur=mask_blur,
        jitter=jitter,
        relative=relative,
    )
    if settings["noise_std"] is None:
        settings["noise_std"] = 0.025 if set(model.std) == {1} else 0.1
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return explain_with(MeaningfulPerturbation, settings, model, images, targets, **options)
