"""The Fast Minimum-Norm attack (Pintor, Roli, Brendel and Biggio, NeurIPS 2021)."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.gains import LossName
from jaxperturb.attack.least_distance import LeastDistanceAttack
from jaxperturb.attack.method import Step
from jaxperturb.attack.norms import NORMS, AnyNormName, without_blocked
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.method import cosine_decay
from jaxperturb.engine.settings import Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Ids, Images, Key, Labels, Progress

# The norm of the gradient that says how far a margin is, in each norm of the distance.
_DUALS = {"linf": "l1", "l2": "l2", "l1": "linf"}
# The first step, in widths of the ball, and the decay of the sum of gradients that it follows.
_STEPS = {"linf": (1.0, 0.0), "l2": (0.5, 0.8), "l1": (1.5, 0.8), "l0": (1.5, 0.8)}
# The fraction by which the radius changes in the first step. Both then fall to a hundredth.
_FIRST_CHANGE, _DECAY = 0.2, 0.99
_OVERSHOOT = 1.05


class _Memory(NamedTuple):
    """The present ball's radius, the least distance that has succeeded, and the summed gradient."""

    radius: Array
    least: Array
    ascent: Array


@pytree
class FMN(LeastDistanceAttack):
    """FMN at the pure level: ascend the margin in a ball that shrinks on success, and else grows.

    Unlike the paper's, its steps follow the ball's size, are signs in L∞, and otherwise have
    momentum. The fields are settings of `min_norm`, which documents them.
    """

    steps: int = 100
    loss: LossName | int = "margin"
    margin: float = 0.002

    @property
    def leaves_ball(self) -> bool:
        return True  # it projects onto its own ball

    def start_memory(self, x: Array, task: Task) -> _Memory:
        return _Memory(jnp.float32(0), jnp.float32(np.inf), jnp.zeros_like(x))

    def _next_radius(self, memory: _Memory, size: Array, step: Step, ascent: Array) -> Array:
        change = cosine_decay(_FIRST_CHANGE, self.steps, _DECAY)(step.number)
        smaller, larger = memory.radius * (1 - change), memory.radius * (1 + change)
        if self.norm == "l0":
            smaller = jnp.minimum(jnp.floor(smaller), memory.radius - 1)
            larger = jnp.maximum(jnp.floor(larger), memory.radius + 1)
            # Until the first success it grows faster, or a large image would never get there.
            first_guess = jnp.ceil(1.5 * memory.radius + 1)
        else:
            slope = NORMS[_DUALS[self.norm]].size(ascent)
            to_boundary = (self.margin - step.margin) / jnp.where(slope > 0, slope, np.inf)
            first_guess = size + _OVERSHOOT * to_boundary
        on_failure = jnp.where(jnp.isinf(memory.least), first_guess, larger)
        return jnp.where(step.margin > self.margin, jnp.minimum(smaller, memory.least), on_failure)

    def _step_across(self, radius: Array, x: Array, ascent: Array, task: Task) -> Array:
        """A step that is about as long as the ball is wide."""
        if self.norm in ("linf", "l2"):
            return radius * self.ball.direction(ascent)
        # In L1 and L0 the width depends on how many values share the change.
        width = jnp.maximum(NORMS["l2"].size(x - task.image), jnp.minimum(radius, 1))
        return width * NORMS["l2"].direction(ascent)

    def move(self, x: Array, memory: _Memory, task: Task, step: Step) -> tuple[Array, _Memory]:
        size = self.ball.size(x - task.image)
        least = jnp.where(step.margin > self.margin, jnp.minimum(size, memory.least), memory.least)
        radius = self._next_radius(memory._replace(least=least), size, step, step.ascent)
        radius = jnp.minimum(radius, task.data["eps"])
        first_length, momentum = _STEPS[self.norm]
        length = cosine_decay(first_length, self.steps, _DECAY)(step.number)
        ascent = momentum * memory.ascent + NORMS["l2"].direction(step.ascent)
        moved = x + length * self._step_across(radius, x, without_blocked(x, ascent), task)
        return self.ball.project(moved, task.image, radius), _Memory(radius, least, ascent)


@declare()
def min_norm(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    norm: AnyNormName = "linf",
    steps: Steps = 100,
    targeted: bool = False,
    margin: float = 0.002,
    noise_samples: Samples | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Find each image's nearest adversarial example, by FMN (Pintor et al., 2021).

    One run gives the robust accuracy at every radius: see `Attack.accuracy_at`. Like `pgd`, the
    function also runs under `jit`.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach.
        norm: The norm of the distance: "linf", "l2", "l1", or "l0", which counts changed values.
        steps: The number of updates.
        targeted: Whether to reach the labels, instead of leaving them.
        margin: The lead in logits that a success must have, so that rounding does not undo it.
        noise_samples: The draws that a stochastic model's gradient is averaged over (EOT). By
            default 16.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the attempts that are done and those in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The nearest examples that were found. Where `success` holds, `distance` is an upper bound
        on the least one.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> jp.min_norm(model, images, norm="l2")
        Attack(2 images: 2 succeeded, median distance 0.567)
    """
    method, options = FMN.from_arguments(locals())
    return method.attack(**options)
