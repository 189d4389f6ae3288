"""What the mask methods share: a mask in [0, 1], moved by Adam, in one of two games or in both.

In the preservation game the mask keeps a small region that holds the class. In the deletion game it
replaces a small region whose loss removes the class.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Annotated, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import check_choice, check_ids, check_key, is_traced, to_numpy
from jaxperturb.engine.fixed_steps import FixedStepMethod
from jaxperturb.engine.method import State, Terms, cosine_decay
from jaxperturb.engine.settings import EachImage, PerImage, Range, Settings
from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Drawn, Empty, Explanation, make_explanation
from jaxperturb.explain.odds_scale import OddsScale, against_fill
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.ops.filters import shift
from jaxperturb.pytrees import per_image, pytree, static
from jaxperturb.runtime.devices import check_memory
from jaxperturb.types import AnyArray, Classes, Ids, Images, Key, Progress, PyTree

Game: TypeAlias = Literal["preservation", "deletion", "both"]
Objective: TypeAlias = Literal["probability", "log"]
MaskInit: TypeAlias = Annotated[Literal["ones", "zeros"] | float | AnyArray, EachImage(rank=2)]
Beta2: TypeAlias = Annotated[PerImage, Range(0, 0.99999)]
Decay: TypeAlias = Annotated[PerImage, Range(0, 1)]
Jitter: TypeAlias = Annotated[int, Range(0, 1024)]
# The σ of a Gaussian blur, in pixels.
Sigma: TypeAlias = Annotated[float, Range(0, 200)]

# The side of the images that the methods were published for.
PUBLISHED_SIDE = 224
# How Kolek et al. run all three of their masks.
PUBLISHED_SCHEDULE: Settings = {
    "steps": 300,
    "noise_samples": 16,
    "mask_init": "ones",
    "decay": 0.0,
}
_NAMED_STARTS = {"ones": 1.0, "zeros": 0.0}


def is_small(size: Sequence[int]) -> bool:
    """Whether images of this (H, W) are like digits and thumbnails, and not like photographs.

    There an object fills the picture, and many regions hold its class. So the default masks also
    play the deletion game, which costs little at this size.
    """
    return min(size) <= 64


def _start_values(mask_init: MaskInit) -> ArrayLike:
    if isinstance(mask_init, str):
        check_choice("mask_init", mask_init, _NAMED_STARTS)
        return _NAMED_STARTS[mask_init]
    return mask_init


@pytree
class MaskMethod(FixedStepMethod):
    """The base of the masks that Adam moves. A mask of 1 keeps a pixel, or a coefficient.

    Over `steps` steps the learning rate falls by the fraction `decay`, along half a cosine. With
    `relative`, the target's log-odds are measured against the fill's: see `odds_scale`.
    """

    lr: float = per_image(default=0.1)
    l1: float = per_image(default=1.0)
    tv: float = per_image(default=0.0)
    beta2: float = per_image(default=0.999)
    decay: float | None = per_image(default=None)
    steps: int | None = None
    game: Game = static(default="preservation")
    objective: Objective = static(default="probability")
    jitter: int = static(default=0)
    relative: bool = static(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.steps is not None or self.decay is None:
            return
        if is_traced(self.decay) or np.any(self.decay):
            raise ValueError("decay needs steps, the number of updates that it is spread over.")
        object.__setattr__(self, "decay", None)

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the mask for an (H, W, C) image."""
        raise NotImplementedError

    def has_noise(self) -> bool:
        """Whether samples differ, apart from jitter. The settings must not be traced."""
        raise NotImplementedError

    def init(
        self,
        model: Classifier,
        image: ArrayLike,
        target: ArrayLike | None = None,
        key: Array | None = None,
        data: PyTree = None,
        *,
        mask_init: MaskInit = "ones",
    ) -> State:
        """Make the state before the first step.

        Args:
            model: The classifier.
            image: One (H, W, C) image of floats in [0, 1].
            target: A class index. By default the predicted class.
            key: A JAX key, for a stochastic model. By default that of seed 0.
            data: Not used.
            mask_init: The first mask: "ones", "zeros", a number, or an (h, w) array.

        Returns:
            The state to give to `draw` and `step`.
        """
        return super().init(model, image, target, key, {"start": _start_values(mask_init)})

    def has_probes(self, head: Head) -> bool:
        return self.relative or head.needs_scale

    def with_scale(self, task: Task, filled_logits: Array | None, **data: Array) -> Task:
        """Add `data` to the task, and the `OddsScale` for the logits of an image of all fill."""
        scale = OddsScale()
        if filled_logits is not None and (self.relative or task.head.needs_scale):
            scale = against_fill(task, filled_logits)
        return replace(task, data=task.data | data | {"scale": scale})

    def log_odds(self, logits: Array, task: Task) -> Array:
        return task.data["scale"].log_odds(logits, task)

    def start(self, task: Task, key: Array) -> Array:
        return jnp.full(self.mask_shape(task.image.shape), task.data["start"], task.image.dtype)

    def sample_offset(self, key: Array) -> Array | None:
        """How far the image moves under the mask, in whole pixels (down, right)."""
        return jax.random.randint(key, (2,), -self.jitter, self.jitter + 1) if self.jitter else None

    def jittered(self, image: Array, offset: Array | None) -> Array:
        return image if offset is None else shift(image, offset)

    def mix(self, mask: Array, task: Task, noise: PyTree) -> Array:
        """The image under a mask."""
        raise NotImplementedError

    def distortion(self, log_odds: Array, task: Task, preserves: bool) -> Array:
        """How far the target's log-odds are from the goal of the preservation or deletion game."""
        raise NotImplementedError

    def perturb(self, params: Array, task: Task, noise: PyTree) -> Array:
        """The masked image. Both games together take two views: the region kept, and replaced."""
        if self.game != "both":
            return self.mix(params, task, noise)
        return jnp.stack([self.mix(mask, task, noise) for mask in (params, 1 - params)])

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        views = jnp.atleast_2d(logits)
        log_odds = self.log_odds(views[0], task)
        distortion = self.distortion(log_odds, task, preserves=self.game != "deletion")
        if self.game == "both":
            distortion += self.distortion(self.log_odds(views[-1], task), task, preserves=False)
        return distortion, {"distortion": distortion, "probability": jax.nn.sigmoid(log_odds)}

    def log_distortion(self, log_odds: Array, preserves: bool) -> Array:
        """−log p to preserve, −log(1 − p) to delete. Unlike p, it is not flat far from the goal."""
        return jax.nn.softplus(-log_odds if preserves else log_odds)

    def marked(self, mask: Array) -> Array:
        """The part of the mask that the game wants small, and that the saliency shows."""
        return 1 - mask if self.game == "deletion" else mask

    def drawn(self, mask: Array, saliency: Array, perturbed: Array, task: Task) -> Drawn:
        """What `finish` returns. A map with nothing to show is zeros, with the cause."""
        empty = task.data["scale"].why_empty(mask)
        saliency = jnp.where(empty == Empty.NO, saliency, 0)
        return Drawn(mask, saliency, perturbed, empty)

    def project(self, params: Array, task: Task) -> Array:
        return jnp.clip(params, 0, 1)

    def optimizer(self) -> optax.GradientTransformation:
        if self.decay is None or self.steps is None:
            return optax.adam(cosine_decay(self.lr, 1, 0), b2=self.beta2)
        return optax.adam(cosine_decay(self.lr, self.steps, self.decay), b2=self.beta2)

    def image_data(
        self, model: Classifier, pixels: np.ndarray, targets: Classes | None, key: Array, ids: Ids
    ) -> dict[str, np.ndarray]:
        """More arrays for `task.data`, with a row for each image, that are made on the host."""
        return {}

    def explain(
        self,
        model: Classifier,
        images: Images,
        targets: Classes | None,
        *,
        noise_samples: int,
        mask_init: MaskInit,
        key: Key,
        ids: Ids | None,
        progress: Progress | None,
        chunk_size: int | None,
    ) -> Explanation:
        """Run the method's `steps` on a batch. `pixel_mask` documents the arguments."""
        pixels, key = compact_pixels_for(model, images), check_key(key)
        ids = check_ids(ids, len(pixels))
        if not (self.has_noise() or self.jitter or model.stochastic):
            noise_samples = 1  # they would all be the same

        shape = (len(pixels), *self.mask_shape(pixels.shape[1:]))
        check_memory(f"An array of {shape} masks", 8 * prod(shape))
        start = to_numpy(_start_values(mask_init)).astype(np.float32)
        if start.shape not in ((), shape[1:], shape):
            raise ValueError(f"mask_init has shape {start.shape}, not {shape[1:]} or {shape}.")
        if not ((start >= 0) & (start <= 1)).all():
            raise ValueError("mask_init must lie in [0, 1].")

        data = {"start": np.broadcast_to(start, shape if start.ndim else len(pixels))}
        data |= self.image_data(model, pixels, targets, key, ids)
        method, tasks = self.tasks_for(model, pixels, targets, key, ids, data)
        result = method.run_tasks(
            model, tasks, self.steps or 0, noise_samples, key, ids, progress, chunk_size
        )
        return make_explanation(
            model, pixels, result.params, result.targets, result.logits, result.history
        )
