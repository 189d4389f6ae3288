"""The Fast Adaptive Boundary attack (Croce and Hein, ICML 2020)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.attack.gains import LossName
from jaxperturb.attack.method import AttackMethod, Radius, Step
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.method import State, strongly_typed
from jaxperturb.engine.settings import Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.levels import least_level
from jaxperturb.pytrees import pytree
from jaxperturb.types import Ids, Images, Key, Labels, Progress

# A step goes this far beyond the plane, and leans at most this much toward the image's own step.
_OVERSHOOT, _MOST_BIAS = 1.05, 0.1
# After a success, the point goes back to this fraction of its distance.
_RETREAT = 0.9
# Each round fills at least one more value up to its bound, and usually most of those that remain.
_NEWTON_ROUNDS = 12
_SETTLED = 1e-5
_TINY = 1e-8


def _lengths(slopes: Array, room: Array, needed: Array, norm: str) -> Array:
    """The shortest moves within `room` for which Σ slopes·moves is `needed`, or else all room."""
    if norm == "l1":
        # The steepest values move all the way, and those at the level share what is left.
        def gained_above(level: Array) -> Array:
            return jnp.where(slopes > level, slopes * room, 0).sum()

        level = least_level(lambda level: gained_above(level) <= needed)
        at_level = jnp.where(slopes == level, room, 0)
        rest = (needed - gained_above(level)) / jnp.maximum(level * at_level.sum(), 1e-30)
        return jnp.where(slopes > level, room, jnp.minimum(rest, 1) * at_level)

    speeds = slopes if norm == "l2" else jnp.ones_like(slopes)

    def improve(time: Array) -> Array:
        """The gain is concave in the time, so Newton's method comes up to it from below."""
        gained = materialize(slopes * jnp.minimum(time * speeds, room)).sum()
        rate = materialize(jnp.where(time * speeds < room, slopes * speeds, 0)).sum()
        return time + jnp.where(rate > 0, (needed - gained) / rate, 0)

    return jnp.minimum(_settled(improve) * speeds, room)


def _settled(improve: Callable[[Array], Array]) -> Array:
    """Improve a time from 0 until it stops rising. A GPU would wait for the host to decide that."""
    zero = jnp.float32(0)
    if is_gpu(default_device()):
        return lax.fori_loop(0, _NEWTON_ROUNDS, lambda _, time: improve(time), zero)

    def is_rising(carry: tuple[Array, Array, Array]) -> Array:
        rounds, before, time = carry
        return (rounds < _NEWTON_ROUNDS) & (time > before * (1 + _SETTLED))

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, _, time = carry
        return rounds + 1, time, improve(time)

    return lax.while_loop(is_rising, one_round, (jnp.int32(1), zero, improve(zero)))[2]


def move_onto_plane(x: Array, normal: Array, rise: Array, norm: str) -> Array:
    """Return the shortest move of a flat `x` within [0, 1] that raises normal·x by `rise`."""
    # Scaled, or the squares of a tiny gradient would underflow.
    largest = jnp.abs(normal).max()
    scale = jnp.where(largest > 0, largest, 1)
    signs = jnp.sign(normal) * jnp.sign(rise)
    slopes, room = materialize((jnp.abs(normal) / scale, jnp.where(signs > 0, 1 - x, x)))
    return signs * _lengths(slopes, room, jnp.abs(rise) / scale, norm)


class _Memory(NamedTuple):
    """How many steps toward the boundary were taken, and whether the latest move was one."""

    steps: Array
    has_advanced: Array


@pytree
class FAB(AttackMethod):
    """FAB at the pure level: step onto the linearised boundary, and back after each success.

    The fields are settings of `fab`. `start_fraction` is the start's distance, in radii.
    """

    steps: int = 100
    loss: LossName | int = "target-margin"
    margin: float = 0.002
    start_fraction: float = 0.0

    @property
    def leaves_ball(self) -> bool:
        return True

    @property
    def most_passes(self) -> int:
        """Going back after a success takes a pass of its own."""
        return 2 * int(self.steps) + 1

    def attempts(self, restarts: int, model: Classifier, shape: Sequence[int]) -> list[Self]:
        """The first attempts start at the image, and restarts at half the radius."""
        attempts = super().attempts(restarts, model, shape)
        first = len(attempts) // restarts
        return attempts[:first] + [
            strongly_typed(replace(attempt, start_fraction=0.5)) for attempt in attempts[first:]
        ]

    def start(self, task: Task, key: Array) -> Array:
        delta = self.ball.draw(key, task.image.shape)
        return task.image + delta * (self.start_fraction * task.data["eps"] / self.ball.size(delta))

    def start_memory(self, x: Array, task: Task) -> _Memory:
        return _Memory(jnp.int32(0), jnp.bool(False))

    def move(self, x: Array, memory: _Memory, task: Task, step: Step) -> tuple[Array, _Memory]:
        point, image, normal = x.ravel(), task.image.ravel(), step.ascent.ravel()
        # The plane lies at the margin, so that a success does not hang on rounding.
        rise = jnp.where(jnp.isfinite(self.margin), self.margin, 0) - step.gain
        own = move_onto_plane(point, normal, rise, self.norm)
        of_image = move_onto_plane(image, normal, rise - normal @ (image - point), self.norm)
        own_size, image_size = (jnp.maximum(self.ball.size(d), _TINY) for d in (own, of_image))
        bias = jnp.minimum(own_size / (own_size + image_size), _MOST_BIAS)
        ahead = (1 - bias) * (point + _OVERSHOOT * own) + bias * (image + _OVERSHOOT * of_image)
        retreats = memory.has_advanced & (step.margin > 0)
        moved = jnp.where(retreats, image + _RETREAT * (point - image), ahead)
        return moved.reshape(x.shape), _Memory(memory.steps + ~retreats, ~retreats)

    def is_done(self, state: State) -> Array:
        record, memory = state.optimizer_state
        return record.won | (memory.steps > self.steps)


@declare(search=FAB, variants={"fab-t": {}})
def fab(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    eps: Radius = 8 / 255,
    steps: Steps = 100,
    restarts: int = 1,
    norm: NormName = "linf",
    target_classes: int = 9,
    targeted: bool = False,
    margin: float = 0.002,
    noise_samples: Samples | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Walk along the decision boundary toward the image (Croce and Hein, 2020).

    This is AutoAttack's FAB-T. It may leave the ball on its way, and so gets round flat regions
    that stop PGD. Only points within `eps` are returned, and that may have one value for each
    image. Like `pgd`, the function also runs under `jit`.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach.
        eps: The radius, with pixels from 0 to 1.
        steps: The most steps toward the boundary in one attempt.
        restarts: The number of attempts on each class. The later ones start at random.
        norm: The norm of the radius: "linf", "l2" or "l1".
        target_classes: How many of the next likeliest classes it aims at in turn.
        targeted: Whether to reach the labels, instead of leaving them.
        margin: The lead in logits that counts as enough to stop.
        noise_samples: The draws that a stochastic model's gradient is averaged over (EOT). By
            default 16.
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
        >>> jp.fab(model, images, eps=[0.01, 0.1]).success.tolist()
        [False, True]
    """
    arguments = dict(locals(), loss="margin" if targeted else "target-margin")
    method, options = FAB.from_arguments(arguments)
    return method.attack(**options)
