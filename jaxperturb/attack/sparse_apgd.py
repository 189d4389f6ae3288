"""APGD in L1 (Croce and Hein, ICML 2021): sparse steps, whose sparsity follows the best point's.

The search starts in a ball of three times the radius, and then one of twice the radius.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.attack.method import AttackMethod, Step
from jaxperturb.attack.norms import L1
from jaxperturb.engine.task import Task
from jaxperturb.ops.noise import normal

_BALL = L1()
# The percentage of the steps in each of the two larger balls, and of those between checks.
_LARGER_BALL_PERCENT, _CHECK_PERCENT = 30, 4
# At a check, a step shrinks by this factor. It also moves this many times fewer values than differ.
_SHRINKING = 1.5
_LEAST_STEP = 0.1
# If the best point keeps less of its changed values than this, the step is reset.
_STEADY_SUPPORT = 0.95
# A long sum rounds differently in another order, which must not take a point out of the ball.
_JUST_INSIDE = 1 - 1e-5


class Memory(NamedTuple):
    """What the search carries from step to step within one ball.

    Attributes:
        peak, peak_ascent, peak_gain: The point of highest gain, its gradient, and that gain.
        step_size: The length of a step.
        support: How many values of the peak differed from the image at the last check.
    """

    peak: Array
    peak_ascent: Array
    peak_gain: Array
    step_size: Array
    support: Array


def _steps_in_larger_ball(method: AttackMethod) -> Array:
    return jnp.int32(method.steps) * _LARGER_BALL_PERCENT // 100 * method.leaves_ball


def radius_at(method: AttackMethod, task: Task, number: ArrayLike) -> Array:
    """The radius of the ball that holds the point with this number."""
    length = _steps_in_larger_ball(method)
    return task.data["eps"] * (1 + jnp.int32(number < length) + jnp.int32(number < 2 * length))


def start(method: AttackMethod, task: Task, key: Array) -> Array:
    noisy = task.image + normal(key, task.image.shape)
    return _BALL.project(noisy, task.image, radius_at(method, task, 0))


def _support(x: Array, task: Task) -> Array:
    return (x != task.image).sum(dtype=jnp.float32)


def start_memory(x: Array, task: Task, radius: Array) -> Memory:
    return Memory(x, jnp.zeros_like(x), jnp.float32(-np.inf), radius, _support(x, task))


def move(
    method: AttackMethod, x: Array, memory: Memory, task: Task, step: Step
) -> tuple[Array, Memory]:
    """Take a sparse step, or on entering a smaller ball, project the best point onto it."""
    radius, next_radius = (radius_at(method, task, step.number + ahead) for ahead in (0, 1))
    is_higher = step.gain > memory.peak_gain
    peak = jnp.where(is_higher, x, memory.peak)
    peak_ascent = jnp.where(is_higher, step.ascent, memory.peak_ascent)
    peak_gain = jnp.where(is_higher, step.gain, memory.peak_gain)

    interval = jnp.maximum(_steps_in_larger_ball(method) * _CHECK_PERCENT // 100, 1)
    is_check = (step.number % interval == 0) & (memory.peak_gain > -np.inf)
    support = jnp.where(is_check, _support(peak, task), memory.support)
    is_reset = support < _STEADY_SUPPORT * memory.support
    shorter = jnp.maximum(memory.step_size / _SHRINKING, _LEAST_STEP * radius)
    step_size = jnp.where(is_reset, radius, jnp.where(is_check, shorter, memory.step_size))
    x, ascent = jnp.where(is_reset, peak, x), jnp.where(is_reset, peak_ascent, step.ascent)
    direction = _BALL.direction(ascent, jnp.maximum(jnp.ceil(support / _SHRINKING), 1))

    shrinks = next_radius < radius
    moved = jnp.where(shrinks, peak, x + step_size * direction)
    moved = _BALL.project(moved, task.image, _JUST_INSIDE * next_radius)
    fresh = start_memory(moved, task, next_radius)
    kept = Memory(peak, peak_ascent, peak_gain, step_size, support)
    return moved, jax.tree.map(lambda new, old: jnp.where(shrinks, new, old), fresh, kept)
