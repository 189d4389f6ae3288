"""Auto-PGD (Croce and Hein, ICML 2020): momentum, and a step that halves when progress stalls."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.method import STOP_MARGIN, AttackMethod, LossName
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.search import Attack, attack_with
from jaxperturb.engine.method import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Progress

_MOMENTUM = 0.25
# Progress has stalled unless more than this share of the steps since the last check gained.
_GAINING_SHARE = 0.75
# The steps between checks, in percent of all steps: at first, how much fewer each time, at least.
_FIRST_INTERVAL, _SHORTENING, _LEAST_INTERVAL = 22, 3, 6


class _Memory(NamedTuple):
    previous: Array
    previous_gain: Array
    peak: Array
    peak_ascent: Array
    peak_gain: Array
    step_size: Array
    rises: Array
    interval: Array
    next_check: Array
    gain_to_beat: Array


@pytree
class APGD(AttackMethod):
    """The step starts at 2·eps. When it halves, the search goes back to its best point."""

    steps: int = 100

    def _percent(self, percent: int) -> Array:
        return jnp.maximum(jnp.int32(self.steps) * percent // 100, 1)

    def start(self, task: Task, key: Array) -> Array:
        delta = self.ball.draw(key, task.image.shape)
        size = self.ball.sizes(delta[None])[0]
        return self.project(task.image + delta * (task.data["eps"] / size), task)

    def memory(self, x: Array, task: Task) -> _Memory:
        lowest, interval = jnp.float32(-np.inf), self._percent(_FIRST_INTERVAL)
        return _Memory(
            previous=x,
            previous_gain=-lowest,
            peak=x,
            peak_ascent=jnp.zeros_like(x),
            peak_gain=lowest,
            step_size=2 * task.data["eps"],
            rises=jnp.int32(0),
            interval=interval,
            next_check=interval,
            gain_to_beat=lowest,
        )

    def move(
        self, x: Array, memory: _Memory, task: Task, ascent: Array, gain: Array, step: Array
    ) -> tuple[Array, _Memory]:
        higher = gain > memory.peak_gain
        peak = jnp.where(higher, x, memory.peak)
        peak_ascent = jnp.where(higher, ascent, memory.peak_ascent)
        peak_gain = jnp.where(higher, gain, memory.peak_gain)
        rises = memory.rises + (gain > memory.previous_gain)

        checks = step == memory.next_check
        stalled = checks & (
            (rises <= _GAINING_SHARE * memory.interval) | (peak_gain <= memory.gain_to_beat)
        )
        x, ascent = jnp.where(stalled, peak, x), jnp.where(stalled, peak_ascent, ascent)
        step_size = jnp.where(stalled, memory.step_size / 2, memory.step_size)
        interval = jnp.maximum(
            memory.interval - self._percent(_SHORTENING), self._percent(_LEAST_INTERVAL)
        )

        ahead = self.project(x + step_size * self.ball.direction(ascent), task)
        momentum = jnp.where(step > 0, _MOMENTUM, 0)
        moved = x + (1 - momentum) * (ahead - x) + momentum * (x - memory.previous)
        return self.project(moved, task), _Memory(
            previous=x,
            previous_gain=gain,
            peak=peak,
            peak_ascent=peak_ascent,
            peak_gain=peak_gain,
            step_size=step_size,
            rises=jnp.where(checks, 0, rises),
            interval=jnp.where(checks, interval, memory.interval),
            next_check=jnp.where(checks, step + interval, memory.next_check),
            # A step that has just been halved is not asked to beat the peak.
            gain_to_beat=jnp.where(
                stalled, -np.inf, jnp.where(checks, peak_gain, memory.gain_to_beat)
            ),
        )


def apgd(
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    key: Array | int = 0,
    eps: Any = 8 / 255,
    steps: int = 100,
    restarts: int = 1,
    norm: NormName = "linf",
    loss: LossName = "cross-entropy",
    targeted: bool = False,
    early_exit: bool = True,
    margin: float = STOP_MARGIN,
    noise_samples: int | None = None,
    quantize: bool = False,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Attack:
    """`pgd` without a step size to tune. It is APGD-CE by default, and APGD-T with `loss="dlr"`."""
    method = APGD(
        steps=steps,
        norm=norm,
        targeted=targeted,
        early_exit=early_exit,
        stop_margin=margin,
        quantize=quantize,
    )
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return attack_with(
        method,
        model,
        images,
        labels,
        eps=eps,
        loss=loss,
        restarts=restarts,
        noise_samples=noise_samples,
        **options,
    )
