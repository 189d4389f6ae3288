"""Adversarial patches: universal (Brown, Mané, Roy, Abadi and Gilmer, 2017), or for one image
and place (LaVAN: Karmon, Zoran and Goldberg, ICML 2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.attack.placement import (
    Corners,
    Placement,
    check_corners,
    check_rotation_and_scale,
    cover,
    disc,
    draw_placement,
    paste,
)
from jaxperturb.checks import as_pixels, check_count, is_8_bit, round_to_8_bit, without_tensors
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.fixed_steps import FixedStepMethod
from jaxperturb.engine.method import Terms, cosine_decay
from jaxperturb.engine.result import Result
from jaxperturb.engine.settings import Range, Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.defender import PatchDefender
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.noise import uniform
from jaxperturb.ops.windows import Pair
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import take_chunk, take_rows
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels, Progress

Shape: TypeAlias = Literal["square", "round"]
Weight: TypeAlias = Annotated[float, Range(0)]
# A patch's default side, as a fraction of the image's.
DEFAULT_SIDE = 66 / 224


@pytree
class Patch(Result):
    """A trained patch. Where there are several, every array but `mask` has a row for each.

    Attributes:
        pixels: (h, w, C) on the 8-bit grid, so that a PNG holds them exactly.
        mask: (h, w) 1 where the patch is opaque, and 0 around a round one.
        target: The class that it is to bring about, or another head's label.
        history: (steps,) for "loss" and each unweighted term, before each step's update.

    Example:
        >>> import numpy as np, jaxperturb as jp
    >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
    >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> patches = jp.train_patch(model, images, [1, 2], size=4, steps=5)
        >>> patches[1]
        Patch(4 × 4 pixels, for class 2)
    """

    pixels: AnyArray
    mask: AnyArray
    target: AnyArray
    history: dict[str, AnyArray]

    def _row_shape(self) -> tuple[int, ...]:
        return self.pixels.shape[:-3]

    def _take(self, rows: int | slice | np.ndarray) -> Self:
        pixels, target, history = take_rows((self.pixels, self.target, self.history), rows)
        return replace(self, pixels=pixels, target=target, history=history)

    def __repr__(self) -> str:
        size = " × ".join(map(str, np.shape(self.mask)))
        if np.ndim(self.pixels) != 3:
            return f"Patch({' × '.join(map(str, np.shape(self.pixels)[:-3]))} of {size} pixels)"
        return f"Patch({size} pixels, for {self.target_name})"

    @property
    def target_name(self) -> str:
        """The target of a single patch, in a few words."""
        target = np.asarray(self.target)
        if target.ndim and self.head.task in ("softmax", "binary"):
            return str(target.tolist())  # a patch from a file does not know its model's head
        return self.head.cell_text(self.head.cell(target), self.class_names)


class Scene(NamedTuple):
    """One sample: the index of a training image, and where the patch lies on it."""

    image: Array | None
    placement: Placement


@pytree
class PatchMethod(FixedStepMethod):
    """loss = −log p(target) + smoothness·mean|Δ patch|, by Adam with a cosine decay to zero.

    A universal patch is one task, whose noise samples are scenes from the first `pool_size` images
    of `pool`. Without a pool the patch is for the task's own image, at the corner in `task.data`.
    """

    mask: Array
    steps: float
    lr: float
    smoothness: float = 0.0
    stealth: float = 0.0
    max_angle: float | None = None
    scales: tuple[float, float] | None = None
    pool: Array | None = None
    pool_size: int | np.integer = 0

    takes_labels = True

    def start(self, task: Task, key: Array) -> Array:
        return 0.4 + 0.2 * uniform(key, (*self.mask.shape, task.image.shape[2]))

    def sample(self, task: Task, key: Array) -> Scene:
        image_key, place_key = jax.random.split(key)
        size = task.image.shape[0], task.image.shape[1]
        placement = draw_placement(place_key, self.mask, size, self.max_angle, self.scales)
        if task.data is not None:
            placement = placement._replace(corner=task.data)
        if self.pool is None:
            return Scene(None, placement)
        return Scene(jax.random.randint(image_key, (), 0, self.pool_size, jnp.int32), placement)

    def perturb(self, params: Array, task: Task, noise: Scene) -> Array:
        image = task.image if self.pool is None else as_pixels(self.pool[noise.image])
        return paste(image, params, self.mask, noise.placement)

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        cross_entropy = jax.nn.softplus(-task.head.label_log_odds(logits, task.target))
        return cross_entropy, {"success": task.head.agrees(logits, task.target)}

    def batch_loss(
        self, model: Classifier, images: Array, tasks: Task, noise: Scene, keys: Array | None
    ) -> tuple[Array, Terms]:
        """Against a patch defence, the loss also counts what would give the patch away."""
        if not isinstance(model.defender, PatchDefender):
            return super().batch_loss(model, images, tasks, noise, keys)
        leading, size = images.shape[:2], (images.shape[2], images.shape[3])
        covers = jax.vmap(jax.vmap(lambda place: cover(self.mask, place, size)))(noise.placement)
        targets = jnp.broadcast_to(tasks.head.target_of(tasks.target)[:, None], leading)
        batch = jax.tree.map(
            lambda array: array.reshape(-1, *array.shape[2:]), (images, targets, covers, keys)
        )
        defended_logits, bare_logits, exposure = (
            array.reshape(*leading, *array.shape[1:])
            for array in model.defender.observe(model.weights.model, *batch)
        )
        loss = jax.vmap(jax.vmap(self.sample_loss, (0, None)))
        defended_loss, terms = loss(defended_logits, tasks)
        # A patch that is painted out has no gradient, so the bare model must lead the way too.
        bare_loss, _ = loss(bare_logits, tasks)
        return (defended_loss + bare_loss) / 2 + self.stealth * exposure, terms

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        roughness = jax.vmap(losses.total_variation, 2)(params).mean() / 2
        return self.smoothness * roughness, {"roughness": roughness}

    def project(self, params: Array, task: Task) -> Array:
        return jnp.clip(params, 0, 1)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(cosine_decay(self.lr, self.steps), b2=0.99)


def patch_sides(size: int | Sequence[int] | None, image_size: Sequence[int]) -> Pair:
    """The checked (height, width) of a patch."""
    if size is None:
        size = max(1, round(DEFAULT_SIDE * min(image_size)))
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"size is one side or (height, width), not {size!r}.")
    height, width = (
        check_count("size", side, 1, most)
        for side, most in zip(np.broadcast_to(size, 2).tolist(), image_size, strict=True)
    )
    return height, width


def _as_pool(pixels: np.ndarray) -> Array:
    """The training images, as bytes if they fit. Padding lets few programs serve all counts."""
    pool = np.rint(pixels * 255).astype(np.uint8) if is_8_bit(pixels).all() else pixels
    return jax.device_put(take_chunk(pool, 0, 2 ** (len(pool) - 1).bit_length()))


@declare()
def train_patch(
    model: Classifier,
    images: Images,
    target: Labels,
    *,
    size: int | Pair | None = None,
    shape: Shape = "square",
    corners: Corners | None = None,
    max_angle: float = 0.0,
    scales: tuple[float, float] = (1.0, 1.0),
    smoothness: Weight = 0,
    stealth: Weight = 1,
    steps: Steps = 500,
    batch_size: Samples = 4,
    lr: Weight | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
) -> Patch:
    """Optimise a patch that makes the model see `target`, on any image and at any place.

    Against a model from `defended`, the attack adapts to the defence.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8, to train on.
        target: A class index or name. A list of them gives one patch for each.
        size: The side, or (height, width). By default 66 pixels for every 224 of the image.
        shape: "square" or "round".
        corners: (row, column), one or one for each image. Each image then gets a patch of its
            own for that place, and `target` may be one for each image. By default the patch is
            universal.
        max_angle: The patch is turned by up to this many degrees either way.
        scales: The least and the most that the patch is scaled by.
        smoothness: The weight of the mean difference between neighbouring pixels, such as 60.
        stealth: Against a defended model, the weight of what gives the patch away.
        steps: The number of updates.
        batch_size: The images and placements that each step averages over.
        lr: Adam's first learning rate. By default 0.3, or 0.1 for a smooth or stealthy patch.
        key: A seed or a JAX key. A patch's noise depends only on it and on the patch's id.
        ids: A whole number below 2**32 for each patch. By default its position.
        progress: Called with the steps that are done and the steps in all, over all patches.

    Returns:
        One patch, or a batch of them for a list of targets or with `corners`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> patch = jp.train_patch(model, images, 2, size=4, steps=10)
        >>> patch.pixels[0, 0].tolist()  # class 2 of this model is blue
        [0.0, 0.0, 1.0]
    """
    pixels, target = pixels_for(model, images), without_tensors(target)
    if target is None:
        raise ValueError("A patch needs a target class.")
    sides = patch_sides(size, pixels.shape[1:3])
    mask = disc(sides) if shape == "round" else jnp.ones(sides, jnp.float32)
    moves = check_rotation_and_scale(sides, pixels.shape[1:3], max_angle, scales)
    if lr is None:
        lr = 0.1 if smoothness > 0 or isinstance(model.defender, PatchDefender) else 0.3
    method = PatchMethod(mask, steps, lr, smoothness, stealth, *moves)

    is_list = np.ndim(target) > 0
    if corners is None:
        method = replace(method, pool=_as_pool(pixels), pool_size=np.int32(len(pixels)))
        # One task for each patch. Its own image serves only to show the shape.
        pixels = pixels[np.zeros(np.shape(target)[0] if is_list else 1, int)]
    else:
        corners = check_corners(corners, sides, pixels.shape)
        if not model.stochastic and moves == (None, None):
            batch_size = 1  # every sample would be the same
    optimized = method.run(
        model,
        pixels,
        target,
        steps=steps,
        samples=batch_size,
        data=corners,
        key=key,
        ids=ids,
        progress=progress,
    )
    optimized = jax.device_get(optimized)
    if not np.isfinite(optimized.params).all():
        raise FloatingPointError("The model's gradient is NaN or infinite under the patch.")
    patches = Patch(
        round_to_8_bit(optimized.params * np.asarray(mask)[..., None]),
        mask,
        optimized.targets,
        optimized.history,
        head=optimized.head,
        class_names=model.class_names,
    )
    return (patches if is_list or corners is not None else patches[0]).as_jax()
