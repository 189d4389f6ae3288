"""PixelMask (Kolek, Windesheim, Andrade-Loarca, Kutyniok and Levie, CVPR 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.method import Terms
from jaxperturb.engine.settings import PerImage, Range, Samples, Settings, Steps
from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Drawn, Explanation
from jaxperturb.explain.mask_method import (
    PUBLISHED_SCHEDULE,
    PUBLISHED_SIDE,
    Beta2,
    Decay,
    Game,
    Jitter,
    MaskInit,
    MaskMethod,
    Objective,
    Sigma,
    is_small,
)
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import blend, gaussian_blur
from jaxperturb.ops.noise import normal, uniform
from jaxperturb.ops.nonsmooth import absolute, clamp
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Classes, Ids, Images, Key, Progress, PyTree

Obfuscation: TypeAlias = Literal["uniform", "gaussian", "zeros"]


class Noise(NamedTuple):
    """Raw (H, W, C) draws of U[0, 1) or N(0, 1), and the jitter's offset."""

    draws: Array | None
    offset: Array | None = None


@pytree
class PixelMask(MaskMethod):
    """PixelMask at the pure level: a mask value m for each pixel x, against fresh noise v.

    z = clamp(m·x + (1 − m)·v),   loss = (r − p(z))² + l1·mean|m| + tv·(Σ Δrow² + Σ Δcol²)/(H·W)

    r is 1 with `maximize_label`, and otherwise p(x). The deletion game has r = 0 and |1 − m|.
    The log objective has |log r − log p(z)| to preserve, and −log(1 − p(z)) to delete.

    The fields are settings of `pixel_mask`, which documents them. They default to the published
    values. Use `init`, `draw` and `step` on one image, under your own `jit`, `vmap` or `grad`.

    Example:
        >>> import jax
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> method = jp.PixelMask(lr=0.25)
        >>> state = method.init(model, images[0])
        >>> state, terms = method.step(model, state, method.draw(state, jax.random.key(0)))
        >>> round(float(state.params.min()), 2)  # Adam's first step is the learning rate
        0.75
    """

    obfuscation: Obfuscation = static(default="uniform")
    maximize_label: bool = static(default=True)
    gradient_blur: float = static(default=0.0)
    noise_scale: float = 1.0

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
        noise, no_pixels = self.sample(task, jax.random.key(0)), jnp.zeros_like(task.image[..., 0])
        return self.mix(no_pixels, self._with_statistics(task), noise)[None]

    def prepare(self, model: Classifier, task: Task) -> Task:
        filled_logits = None if task.probe_logits is None else task.probe_logits[0]
        return self._with_statistics(task, filled_logits)

    def sample(self, task: Task, key: Array) -> Noise:
        fill_key, offset_key = jax.random.split(key)
        draw = {"uniform": uniform, "gaussian": normal}.get(self.obfuscation)
        draws = draw(fill_key, task.image.shape) if draw else None
        return Noise(draws, self.sample_offset(offset_key))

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
        clean_odds = self.log_odds(task.logits, task)
        aims_at_clean = preserves and not self.maximize_label
        if self.objective == "log":
            goal = self.log_distortion(clean_odds, preserves) if aims_at_clean else 0
            return absolute(self.log_distortion(log_odds, preserves) - goal)
        goal = jax.nn.sigmoid(clean_odds) if aims_at_clean else int(preserves)
        return jnp.square(goal - jax.nn.sigmoid(log_odds))

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        l1, tv = losses.l1(self.marked(params)), losses.squared_total_variation(params)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def optimizer(self) -> optax.GradientTransformation:
        """Adam, on the blurred gradient."""
        adam = super().optimizer()

        def update(
            gradient: PyTree, state: optax.OptState, params: optax.Params | None = None
        ) -> tuple[optax.Updates, optax.OptState]:
            return adam.update(gaussian_blur(gradient, self.gradient_blur), state, params)

        return optax.GradientTransformation(adam.init, update)

    def finish(self, params: Array, task: Task) -> Drawn:
        perturbed = jnp.clip(params[..., None] * task.image, 0, 1)
        return self.drawn(params, self.marked(params), perturbed, task)


def presets(size: Sequence[int]) -> Presets:
    """How each preset differs from the signature of `pixel_mask`, for images of this (H, W)."""
    scale = min(size) / PUBLISHED_SIDE
    default: Settings = {
        "game": "preservation",
        "lr": 0.1,
        "l1": 12.0,
        "tv": max(50.0, 400 * scale**2),  # the same shape has steps of 1 / scale between pixels
        "gradient_blur": max(1.5, 3 * scale),
        "noise_scale": min(1.0, scale),  # a network for small images does not average noise away
        "jitter": round(4 * scale),
    }
    if is_small(size):
        default |= {"game": "both", "lr": 0.05, "l1": 6.0}
    published = PixelMask.defaults() | PUBLISHED_SCHEDULE
    # The published objective, on a schedule that reaches its loss in an eighth of the passes.
    quick = published | {"steps": 600, "noise_samples": 1, "lr": 0.2, "beta2": 0.9, "decay": 1.0}
    return {"default": default, "published": published, "quick": quick}


@declare(presets=presets)
def pixel_mask(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    preset: str | None = None,
    steps: Steps = 64,
    noise_samples: Samples = 1,
    mask_init: MaskInit = 0.5,
    beta2: Beta2 = 0.9,
    decay: Decay = 1.0,
    objective: Objective = "log",
    lr: PerImage | None = None,
    l1: PerImage | None = None,
    tv: PerImage | None = None,
    obfuscation: Obfuscation = "uniform",
    noise_scale: Annotated[float, Range(0)] | None = None,
    maximize_label: bool = True,
    game: Game | None = None,
    gradient_blur: Sigma | None = None,
    jitter: Jitter | None = None,
    relative: bool = True,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Find the fewest pixels that hold the class when all others turn to noise.

    This is PixelMask (Kolek et al., CVPR 2023). A setting whose default is None follows the size
    of the images. A `PerImage` setting may have one value for each image.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        preset: "default", "published" or "quick". A setting that you give overrides it.
        steps: The number of updates.
        noise_samples: The draws of noise that each step averages over.
        mask_init: The first mask: "ones", "zeros", a number, one mask, or one for each image.
        beta2: Adam's decay of its squared gradients.
        decay: The fraction of the learning rate that is gone by the last step.
        objective: "probability" as published, or "log", which still has a gradient where the
            model is sure.
        lr: The learning rate.
        l1: The weight of the mask's size.
        tv: The weight of the mask's roughness.
        obfuscation: What replaces pixels: "uniform" or "gaussian" noise with the image's own mean
            and standard deviation, or "zeros".
        noise_scale: The noise's standard deviation, as a fraction of the image's.
        maximize_label: Aim for a probability of 1, instead of the untouched image's.
        game: "preservation" keeps a region that holds the class, and "deletion" removes one that
            loses it. "both" takes two passes a step.
        gradient_blur: σ of a blur on the gradient, in pixels. Without it, Adam makes a whole step
            of each pixel's noise.
        jitter: The image moves under the mask by up to this many pixels.
        relative: Where the fill alone still has the class, count only what the image adds to it.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the steps that are done and the steps in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The (N, H, W) masks and saliency maps, the masked images, and the history of the loss.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> result = jp.pixel_mask(model, images, steps=5)
        >>> result.saliency.shape, result.history["loss"].shape
        ((2, 8, 8), (2, 5))
    """
    method, options = PixelMask.from_arguments(locals())
    return method.explain(**options)
