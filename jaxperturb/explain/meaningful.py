"""Meaningful Perturbations (Fong and Vedaldi, ICCV 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import check_count
from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.method import Terms
from jaxperturb.engine.settings import PerImage, Range, Samples, Settings, Steps
from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Drawn, Explanation
from jaxperturb.explain.grad_cam import grad_cam
from jaxperturb.explain.mask_method import (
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
from jaxperturb.explain.odds_scale import prefers_blank
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.grids import Grids
from jaxperturb.model.heads import Head
from jaxperturb.ops.filters import blend, gaussian_blur, min_max_scale, resize
from jaxperturb.ops.noise import normal
from jaxperturb.pytrees import per_image, pytree, static
from jaxperturb.types import Classes, Ids, Images, Key, Progress

Fill: TypeAlias = Literal["auto", "blur", "constant", "noise"]
_MOST_MASK_SIDE = 4096


class Noise(NamedTuple):
    """(H, W, C) draws of N(0, 1) for the added noise and for a noise fill; the jitter's offset."""

    added: Array | None = None
    fill: Array | None = None
    offset: Array | None = None


def _noise_unit(model: Classifier, image: Array) -> Array:
    """For each pixel, the change that is 1 after the model's normalisation."""
    return jnp.broadcast_to(jnp.array(model.std, image.dtype), image.shape)


@pytree
class MeaningfulPerturbation(MaskMethod):
    """Meaningful Perturbations at the pure level: a small mask m, upsampled by U, and a fill b.

    z = U(m)·x + (1 − U(m))·b + noise,   loss = p(z) + l1·mean|1 − m| + tv·TV_β(m)

    The noise has `noise_std` after the model's normalisation. The preservation game has 1 − p(z)
    and |m|. The log objective has −log(1 − p(z)) to delete, and −log p(z) to preserve.

    The fields are settings of `meaningful_perturbation`, which documents them. They default to the
    published values. Use `init`, `draw` and `step` on one image, under your own `jit` or `vmap`.
    There `guide` has no effect.

    Example:
        >>> import jax
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> method = jp.MeaningfulPerturbation(mask_size=4)
        >>> state = method.init(model, images[0])
        >>> state, terms = method.step(model, state, method.draw(state, jax.random.key(0)))
        >>> state.params.shape
        (4, 4)
    """

    lr: float = per_image(default=0.2)
    l1: float = per_image(default=0.01)
    tv: float = per_image(default=0.02)
    game: Game = static(default="deletion")
    tv_beta: float = per_image(default=3.0)
    noise_std: float = per_image(default=1.0)
    mask_size: int | tuple[int, int] = static(default=28)
    fill: Fill = static(default="blur")
    blur_sigma: float = static(default=5.0)
    blur_size: int | None = static(default=11)
    mask_blur: float = static(default=0.0)
    guide: float = 0.0

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        size = self.mask_size
        return size if isinstance(size, tuple) else (size, size)

    def has_noise(self) -> bool:
        return bool(np.any(self.noise_std)) or self.fill == "noise"

    def image_data(
        self, model: Classifier, pixels: np.ndarray, targets: Classes | None, key: Array, ids: Ids
    ) -> dict[str, np.ndarray]:
        shape = pixels.shape[1:]
        # A regression's mask is to keep the value, and Grad-CAM shows only what raises it.
        # A defence may move the image, and Grad-CAM's map with it.
        is_misleading = model.head(shape).needs_scale or model.defender is not None
        if not self.guide or is_misleading or not Grids(model, shape).has_any:
            return {}
        found = grad_cam(model, pixels, targets, key=key, ids=ids)
        return {"cam": np.where(np.asarray(found.empty)[:, None, None], 1, found.mask)}

    def _support(self, task: Task) -> Array:
        """For each value of the mask, 1 where Grad-CAM is highest and 1 − `guide` where it is 0."""
        height, width = self.mask_shape(task.image.shape)
        if "cam" not in task.data:
            return jnp.ones((height, width), task.image.dtype)
        return 1 - self.guide * (1 - resize(task.data["cam"], (height, width)))

    def start(self, task: Task, key: Array) -> Array:
        mask = super().start(task, key)
        # A whole mask that was given stays as it is.
        if "cam" not in task.data or task.data["start"].ndim:
            return mask
        return self.marked(self.marked(mask) * jnp.sqrt(self._support(task)))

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
        noise_std = self.for_image(task).noise_std
        fills = [fill + noise_std * noise for fill in self._fills(model, task.image)]
        return jnp.stack(fills).clip(0, 1)

    def prepare(self, model: Classifier, task: Task) -> Task:
        image, fills = task.image, self._fills(model, task.image)
        fill, filled_logits = fills[0], None
        if task.probe_logits is not None:
            takes_last = prefers_blank(task, task.probe_logits[0], task.probe_logits[-1])
            fill = jnp.where(takes_last, fills[-1], fills[0])
            filled_logits = jnp.where(takes_last, task.probe_logits[-1], task.probe_logits[0])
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
        cost = 1 / self._support(task)
        l1 = losses.l1(self.marked(params) * (cost / cost.mean()))
        tv = losses.total_variation(params, self.tv_beta)
        return self.l1 * l1 + self.tv * tv, {"l1": l1, "tv": tv}

    def finish(self, params: Array, task: Task) -> Drawn:
        supported = self.marked(params) * self._support(task)
        saliency = min_max_scale(self.upsample(supported, task))
        return self.drawn(params, saliency, jnp.clip(self.mix(params, task, None), 0, 1), task)


def presets(size: Sequence[int]) -> Presets:
    """How each preset differs from the function's signature, for images of this (H, W)."""
    scale = min(size) / PUBLISHED_SIDE
    default: Settings = {
        "mask_size": min(56, *size),
        "game": "both" if is_small(size) else "preservation",
        "blur_sigma": max(2.0, 10 * scale),
        "mask_blur": max(1.0, 2 * scale),
        "jitter": round(4 * scale),
        "guide": 0.0 if is_small(size) else 0.95,
    }
    fine = default | {"l1": 1.5, "tv": 10.0, "guide": 0.0}
    published = MeaningfulPerturbation.defaults()
    published |= {"steps": 100, "mask_init": "ones", "decay": 0.0}
    authors = published | {
        "steps": 300,
        "lr": 0.1,
        # The authors' code sums its penalties over a 28×28 mask, where ours are means.
        "l1": 1e-4 * 28 * 28,
        "tv": 1e-2 * 28 * 27,
        "noise_std": 0.0,
        "blur_sigma": 10.0,
        "blur_size": None,
        "mask_blur": 5.0,
        "jitter": 4,
    }
    return {"default": default, "fine": fine, "published": published, "authors": authors}


@declare(presets=presets)
def meaningful_perturbation(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    preset: str | None = None,
    steps: Steps = 60,
    noise_samples: Samples = 1,
    mask_init: MaskInit = 0.5,
    beta2: Beta2 = 0.9,
    decay: Decay = 1.0,
    objective: Objective = "log",
    lr: PerImage = 0.15,
    l1: PerImage = 3.0,
    tv: PerImage = 150.0,
    tv_beta: Annotated[PerImage, Range(0.01, 100)] = 3.0,
    noise_std: PerImage | None = None,
    mask_size: int | tuple[int, int] | None = None,
    game: Game | None = None,
    fill: Fill = "auto",
    blur_sigma: Sigma | None = None,
    blur_size: Annotated[int, Range(1, 1201)] | None = None,
    mask_blur: Sigma | None = None,
    jitter: Jitter | None = None,
    guide: Annotated[float, Range(0, 0.999)] | None = None,
    relative: bool = True,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Find the smallest smooth region whose presence holds the class, or whose removal loses it.

    This is Meaningful Perturbations (Fong and Vedaldi, ICCV 2017). A setting whose default is None
    follows the size of the images. A `PerImage` setting may have one value for each image.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        preset: "default", "fine", "published" or "authors". A setting that you give overrides it.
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
        tv_beta: The exponent of the roughness.
        noise_std: Of Gaussian noise that is added after the model's normalisation. By default 0.1,
            or 0.025 if the model takes plain pixels, which is about as much.
        mask_size: The mask's side, or its (height, width).
        game: "preservation" keeps a region that holds the class, and "deletion" removes one that
            loses it. "both" takes two passes a step.
        fill: What replaces pixels: the image's "blur", its "constant" mean colour, or Gaussian
            "noise" around that colour. "auto" is the blur, unless that still has the class and the
            model's mean colour has less of it.
        blur_sigma: σ of the fill's blur, in pixels.
        blur_size: The odd side of that blur's kernel. By default it reaches out to 3σ.
        mask_blur: σ of a blur on the upsampled mask, in pixels.
        jitter: The image moves under the mask by up to this many pixels.
        guide: How far Grad-CAM steers the mask toward this class. A pixel without its evidence
            costs 1 / (1 − guide) times as much as one with the most. 0 turns that off, as do a
            regression, a defence, and a model that has no layer for Grad-CAM.
        relative: Where the fill alone still has the class, count only what the image adds to it.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the steps that are done and the steps in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The (N, h, w) masks, the (N, H, W) saliency maps, the masked images, and the history.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> result = jp.meaningful_perturbation(model, images, steps=5, mask_size=4)
        >>> result.mask.shape, result.saliency.shape
        ((2, 4, 4), (2, 8, 8))
    """
    if noise_std is None:
        noise_std = 0.025 if set(model.std) == {1} else 0.1
    if blur_size is not None and blur_size % 2 == 0:
        raise ValueError(f"blur_size must be odd, not {blur_size}.")
    mask_size = _checked_mask_size(mask_size)
    method, options = MeaningfulPerturbation.from_arguments(locals())
    return method.explain(**options)


def _checked_mask_size(size: object) -> tuple[int, int]:
    sides = np.asarray(size, object)
    if sides.shape not in ((), (2,)):
        raise ValueError(f"mask_size is one side or (height, width), not {size}.")
    height, width = np.broadcast_to(sides, 2)
    return (
        check_count("mask_size", height, 1, _MOST_MASK_SIDE),
        check_count("mask_size", width, 1, _MOST_MASK_SIDE),
    )
