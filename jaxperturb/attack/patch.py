"""Adversarial patches: universal (Brown, Mané, Roy, Abadi and Gilmer, 2017), or for one image
and place (LaVAN: Karmon, Zoran and Goldberg, ICML 2018).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol, get_args, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.attack.placement import (
    Placement,
    check_corners,
    check_moves,
    cover,
    disc,
    draw_placement,
    paste,
)
from jaxperturb.checks import (
    as_pixels,
    check_choice,
    check_count,
    check_images,
    check_number,
    is_8_bit,
    round_to_8_bit,
)
from jaxperturb.engine.loop import MAX_SAMPLES, run
from jaxperturb.engine.method import Method, Task, Terms, cosine_decay
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import uniform
from jaxperturb.ops.windows import Pair
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import take_chunk, take_rows
from jaxperturb.types import Progress

Shape = Literal["square", "round"]
DEFAULT_SHARE = 66 / 224


@runtime_checkable
class Guarded(Protocol):
    """The function of a model behind a defence against patches."""

    def observe(
        self, weights: Any, images: Array, targets: Array, covers: Array, keys: Array | None
    ) -> tuple[Array, Array, Array]:
        """A batch's logits with the defence and without it, and how much its patches show."""


@pytree
class Patch:
    """A trained patch. Where there are several, every array but `mask` has a row for each.

    Attributes:
        pixels: (h, w, C) on the 8-bit grid, so that a PNG holds them exactly.
        mask: (h, w), 1 where the patch is opaque and 0 around a round one.
        target: The class that it is to bring about, or another head's label.
        history: (steps,) for "loss" and each unweighted term, before each step's update.
    """

    pixels: Array
    mask: Array
    target: Array
    history: dict[str, Array]


class Scene(NamedTuple):
    """One sample: which image of the pool, and where on it."""

    image: Array | None
    placement: Placement


@pytree
class PatchMethod(Method):
    """loss = −log p(target) + smoothness·mean|Δ patch|, by Adam with a cosine decay to zero.

    A universal patch draws its images from the first `pool_size` of `pool`. Without a pool the
    patch is for the task's own image, at `task.data` if that is a corner.
    """

    mask: Array
    steps: float
    lr: float
    smoothness: float = 0.0
    stealth: float = 0.0
    max_angle: float | None = None
    scales: tuple[float, float] | None = None
    pool: Array | None = None
    pool_size: Any = None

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

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        cross_entropy = jax.nn.softplus(-task.head.label_log_odds(logits, task.target))
        return cross_entropy, {"success": task.head.agrees(logits, task.target)}

    def judge(
        self, model: Classifier, images: Array, tasks: Task, noise: Scene, keys: Array | None
    ) -> tuple[Array, Terms]:
        if not isinstance(model.function, Guarded):
            return super().judge(model, images, tasks, noise, keys)
        leading, size = images.shape[:2], (images.shape[2], images.shape[3])
        covers = jax.vmap(jax.vmap(lambda place: cover(self.mask, place, size)))(noise.placement)
        targets = jnp.broadcast_to(tasks.head.target_of(tasks.target)[:, None], leading)
        batch = images, targets, covers, keys
        flat = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), batch)
        defended, bare, exposure = (
            array.reshape(*leading, *array.shape[1:])
            for array in model.function.observe(model.weights, *flat)
        )
        loss = jax.vmap(jax.vmap(self.loss, (0, None)))
        # A patch that is painted out has no gradient, so the bare model must lead the way too.
        (through, terms), (direct, _) = loss(defended, tasks), loss(bare, tasks)
        return (through + direct) / 2 + self.stealth * exposure, terms

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        roughness = jax.vmap(losses.total_variation, 2)(params).mean() / 2
        return self.smoothness * roughness, {"roughness": roughness}

    def project(self, params: Array, task: Task) -> Array:
        return jnp.clip(params, 0, 1)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(cosine_decay(self.lr, self.steps), b2=0.99)


def patch_sides(size: Any, image_size: Sequence[int]) -> Pair:
    if size is None:
        size = max(1, round(DEFAULT_SHARE * min(image_size)))
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"size is one side or (height, width), not {size!r}.")
    height, width = (
        check_count("size", side, 1, most)
        for side, most in zip(np.broadcast_to(size, 2).tolist(), image_size, strict=True)
    )
    return height, width


def _as_pool(pixels: np.ndarray) -> Array:
    """Padded to a power of two, so that few programs serve all numbers of images."""
    pool = np.rint(pixels * 255).astype(np.uint8) if is_8_bit(pixels).all() else pixels
    return jax.device_put(take_chunk(pool, 0, 1 << (len(pool) - 1).bit_length()))


def train_patch(
    model: Classifier,
    images: Any,
    target: Any,
    *,
    size: int | Pair | None = None,
    shape: Shape = "square",
    corners: Any = None,
    max_angle: float = 0,
    scales: tuple[float, float] = (1, 1),
    smoothness: float = 0,
    stealth: float = 1,
    steps: int = 500,
    batch_size: int = 4,
    lr: float | None = None,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
) -> Patch:
    """Optimise a patch that makes the model see `target`, on any image and at any place.

    Against a model from `defended`, the attack adapts to the defence.

    Args:
        target: A class index or name. A list of them gives one patch for each.
        size: The side, or (height, width). By default 66 pixels for every 224 of the image.
        shape: "square" or "round".
        corners: (row, column), one or one for each image. Each image then gets a patch of its
            own for that place, and `target` may be one for each image.
        max_angle: The patch is turned by up to this many degrees either way.
        scales: The least and the most that it is scaled by.
        smoothness: The weight of the mean difference between neighbouring pixels.
        stealth: Against a defended model, the weight of what gives the patch away.
        batch_size: The images and placements that each step averages over.
        lr: Adam's first rate. By default 0.3, and less for a smooth or stealthy patch.
        key, ids, progress: As in `optimize`, with one id for each patch.
    """
    pixels = check_images(images, model.input_shape)
    if target is None:
        raise ValueError("A patch needs a target class.")
    check_choice("shape", shape, get_args(Shape))
    sides = patch_sides(size, pixels.shape[1:3])
    mask = disc(sides) if shape == "round" else jnp.ones(sides, jnp.float32)
    moves = check_moves(sides, pixels.shape[1:3], max_angle, scales)
    samples = check_count("batch_size", batch_size, 1, MAX_SAMPLES)
    is_quiet = check_number("smoothness", smoothness) > 0 or isinstance(model.function, Guarded)
    lr = (0.1 if is_quiet else 0.3) if lr is None else check_number("lr", lr)
    method = PatchMethod(mask, steps, lr, smoothness, check_number("stealth", stealth), *moves)

    if corners is None:
        method = replace(method, pool=_as_pool(pixels), pool_size=np.int32(len(pixels)))
        # One task for each patch. Its own image serves only to show the shape.
        pixels = pixels[np.zeros(len(target) if np.ndim(target) else 1, int)]
    else:
        corners = check_corners(corners, sides, pixels.shape)
        samples = samples if model.stochastic or moves != (None, None) else 1
    options = {"steps": steps, "samples": samples, "data": corners, "progress": progress}
    found = jax.device_get(run(model, method, pixels, target, key=key, ids=ids, **options))
    if not np.isfinite(found.params).all():
        raise FloatingPointError("The model's gradient is NaN or infinite under the patch.")
    levels: Any = round_to_8_bit(found.params * np.asarray(mask)[..., None])
    rows = levels, found.targets, found.history
    is_one = corners is None and not np.ndim(target)
    levels, targets, history = take_rows(rows, 0) if is_one else rows
    return jax.device_put(Patch(levels, mask, targets, history))
