"""The base of attacks that look for the nearest adversarial example, and not within a radius."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.method import AttackMethod
from jaxperturb.engine.method import State, Terms
from jaxperturb.engine.task import Task
from jaxperturb.pytrees import pytree

# Added to a distance before it is inverted.
_TINY = 2.0**-23


@pytree
class LeastDistanceAttack(AttackMethod):
    """The base of attacks that look for each image's nearest adversarial example.

    A subclass defines `move`. The search starts at the image and takes all its steps, and the
    result is the nearest point that succeeded. By default no radius limits it.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> @jp.pytree
        ... class SmallSteps(jp.LeastDistanceAttack):
        ...     def move(self, x, memory, task, step):
        ...         return x + 0.02 * self.ball.direction(step.ascent), memory
        >>> SmallSteps(steps=10).attack(model, images)
        Attack(2 images: 2 succeeded, median distance 0.06)
    """

    early_exit: bool = False

    def default_eps(self, image_shape: Sequence[int]) -> float:
        return float(self.ball.sizes(np.ones((1, *image_shape)))[0])

    def start(self, task: Task, key: Array) -> Array:
        return task.image

    def score(self, x: Array, task: Task, terms: Terms) -> Array:
        """Successes are positive, the nearest highest. Failures are negative, by their margin."""
        distance = self.ball.size(self.perturb(x, task, None) - task.image)
        closeness = 1 / (distance + _TINY)
        return jnp.where(self.has_won(terms), closeness, -jax.nn.softplus(-terms["margin"]))

    def is_done(self, state: State) -> Array:
        """An image that needs no change is done at once."""
        record, _ = state.optimizer_state
        return super().is_done(state) | (record.score >= 1 / _TINY)
