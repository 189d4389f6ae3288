"""The Square attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020)."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.gains import LossName
from jaxperturb.attack.method import AttackMethod, Radius, Step
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.settings import Range, Samples, Settings, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import uniform
from jaxperturb.pytrees import pytree
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

# A square's area halves after each of these numbers of queries.
_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000], np.int32)
# In L2 and L1, the start has this many tiles along the image's shorter side.
_TILES = 5
_TINY = 1e-12


def _signs(draws: Array) -> Array:
    return jnp.where(draws < 0.5, np.float32(-1), np.float32(1))


def _window(shape: tuple[int, ...], side: Array, draws: Array) -> tuple[Array, Array, Array]:
    """Place a square by two uniform draws.

    Return the (H, 1, 1) rows and (1, W, 1) columns from its corner, and its (H, W, 1) mask.
    """
    height, width, _ = shape
    rows = jnp.arange(height)[:, None, None] - jnp.int32(draws[0] * (height - side + 1))
    columns = jnp.arange(width)[None, :, None] - jnp.int32(draws[1] * (width - side + 1))
    return rows, columns, (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)


def _sizes(values: Array, order: int) -> Array:
    """The (1, 1, C) norm of each channel."""
    return (jnp.abs(values) ** order).sum((0, 1), keepdims=True) ** (1 / order)


def pattern(rows: Array, columns: Array, side: Array | int, order: int, most: int) -> Array:
    """Two bumps of opposite signs, one above the other, in a square. Their norm is 1.

    Each is a sum of centred boxes, of which that with half-width k has the height (k + 1)^(-4 / p).
    `order` is p, and `most` a bound on the side.
    """
    heights = np.arange(1.0, most + 2) ** (-4 / order)
    tails = jnp.asarray(np.append(np.cumsum(heights[::-1])[::-1], 0), jnp.float32)
    half = jnp.floor_divide(side, 2)

    def bump(first_row: Array | int, height: Array) -> Array:
        own_rows = rows - first_row
        distance = jnp.maximum(jnp.abs(own_rows - height // 2), jnp.abs(columns - half))
        is_inside = (own_rows >= 0) & (own_rows < height) & (columns >= 0) & (columns < side)
        values = jnp.where(is_inside, tails[jnp.minimum(distance, most)] - tails[half + 1], 0)
        return values / (_sizes(values, order) + _TINY)

    both = bump(0, half) - bump(half, side - half)
    return both / _sizes(both, order)


@pytree
class Square(AttackMethod):
    """Square at the pure level: change a random square, and keep that if it raises the margin.

    The fields are settings of `square`, whose `queries` are `steps` here.
    """

    steps: int = 5000
    loss: LossName | int = "margin"
    first_area: float = 0.8

    needs_gradient = False

    @classmethod
    def from_arguments(cls, arguments: Settings) -> tuple[Self, Settings]:
        method, options = super().from_arguments(arguments)
        return replace(method, steps=options.pop("queries", method.steps)), options

    @property
    def _order(self) -> int:
        return 2 if self.norm == "l2" else 1

    def start(self, task: Task, key: Array) -> Array:
        """Stripes in L∞, and otherwise tiles of the `pattern`."""
        height, width, channels = task.image.shape
        if self.norm == "linf":
            return task.image + task.data["eps"] * _signs(uniform(key, (1, width, channels)))
        side = max(1, min(height, width) // _TILES)
        steps = jnp.arange(side)
        tile = pattern(steps[:, None, None], steps[None, :, None], side, self._order, side)
        draws = uniform(key, (height // side, 1, width // side, 1, channels + 1))
        upright, turned = tile[None, :, None], tile.swapaxes(0, 1)[None, :, None]
        tiles = jnp.where(draws[..., :1] < 0.5, upright, turned) * _signs(draws[..., 1:])
        delta = tiles.reshape(height // side * side, width // side * side, channels)
        margins = [(rest // 2, rest - rest // 2) for rest in (height % side, width % side)]
        return self._at_radius(jnp.pad(delta, [*margins, (0, 0)]), task)

    def _at_radius(self, delta: Array, task: Task) -> Array:
        """Scale a change to the radius. In L1 it may be longer, and the projection cuts it down."""
        scale = task.data["eps"] / (self.ball.size(delta) + _TINY)
        return task.image + delta * (scale if self.norm == "l2" else jnp.maximum(scale, 1))

    def start_memory(self, x: Array, task: Task) -> tuple[Array, Array]:
        """The best point so far, and its gain."""
        return x, jnp.float32(-np.inf)

    def _side(self, number: Array, shape: tuple[int, ...]) -> Array:
        area = self.first_area * 0.5 ** (number > _HALVINGS).sum() * shape[0] * shape[1]
        side = jnp.int32(jnp.round(jnp.sqrt(area)))
        side = jnp.maximum(side, 1) if self.norm == "linf" else jnp.maximum(side, 3) | 1
        return jnp.minimum(side, min(shape[:2]))

    def _with_mass_moved(self, x: Array, task: Task, side: Array, draws: Array) -> Array:
        """Move the change from one square into another, together with any radius that is unused."""
        order, channels, delta = self._order, x.shape[2], x - task.image
        rows, columns, gains = _window(x.shape, side, draws[:2])
        *_, loses = _window(x.shape, side, draws[2:4])
        is_turned = draws[4] < 0.5
        rows, columns = jnp.where(is_turned, columns, rows), jnp.where(is_turned, rows, columns)
        bumps = pattern(rows, columns, side, order, min(x.shape[:2])) * _signs(
            draws[None, None, 5:]
        )
        before = jnp.where(gains, delta, 0)
        direction = bumps + before / (_sizes(before, order) + _TINY)
        unused = jnp.maximum(task.data["eps"] ** order - self.ball.size(delta) ** order, 0)
        freed = _sizes(jnp.where(gains | loses, delta, 0), order) ** order
        length = (freed + unused / channels) ** (1 / order) * (channels if order == 1 else 1)
        after = direction * length / (_sizes(direction, order) + _TINY)
        return self._at_radius(jnp.where(gains, after, jnp.where(loses, 0, delta)), task)

    def move(self, x: Array, memory: PyTree, task: Task, step: Step) -> tuple[Array, PyTree]:
        best, best_gain = memory
        is_better = step.gain > best_gain
        best, best_gain = jnp.where(is_better, x, best), jnp.where(is_better, step.gain, best_gain)
        side = self._side(step.number, x.shape)
        draws = jax.random.uniform(step.key, (5 + x.shape[2],), jnp.float32)
        if self.norm != "linf":
            return self._with_mass_moved(best, task, side, draws), (best, best_gain)
        *_, is_inside = _window(x.shape, side, draws)
        corner = task.image + task.data["eps"] * _signs(draws[None, None, 5:])
        return jnp.where(is_inside, corner, best), (best, best_gain)


@declare(search=Square)
def square(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    eps: Radius = 8 / 255,
    queries: Steps = 5000,
    first_area: Annotated[float, Range(0, 1)] = 0.8,
    restarts: int = 1,
    norm: NormName = "linf",
    targeted: bool = False,
    margin: float = 0.02,
    quantize: bool = False,
    noise_samples: Samples | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Attack by random search, with logits alone (Andriushchenko et al., 2020).

    It needs no gradient, so it finds what masked gradients hide, and attacks any black box. `eps`
    may have one value for each image. Like `pgd`, the function also runs under `jit`.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach.
        eps: The radius, with pixels from 0 to 1.
        queries: The most changes that one attempt tries.
        first_area: The fraction of the image that the first squares cover. They then shrink.
        restarts: The number of attempts, each from a new random start.
        norm: The norm of the radius: "linf", "l2" or "l1".
        targeted: Whether to reach the labels, instead of leaving them.
        margin: The lead in logits that counts as enough to stop.
        quantize: Search among 8-bit images only, so that saving the result does not change it.
        noise_samples: The draws that a stochastic model's margin is averaged over. By default 16.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the attempts that are done and those in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The (N, H, W, C) adversarial images, with verdicts from a fresh forward pass.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> jp.square(model, images, eps=[0.01, 0.1], queries=100).success.tolist()
        [False, True]
    """
    arguments = dict(locals(), loss="cross-entropy" if targeted else "margin")
    method, options = Square.from_arguments(arguments)
    return method.attack(**options)
