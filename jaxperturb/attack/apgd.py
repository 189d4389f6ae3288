"""Auto-PGD (Croce and Hein, ICML 2020): momentum, and a step that halves when progress stalls."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack import sparse_apgd
from jaxperturb.attack.gains import LossName
from jaxperturb.attack.method import AttackMethod, Radius, Step
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.settings import Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

_MOMENTUM = 0.25
# Progress has stalled unless more than this fraction of the steps since the last check gained.
_GAINING_FRACTION = 0.75
# The steps between checks, in percent of all steps: at first, how much fewer each time, at least.
_FIRST_INTERVAL, _SHORTENING, _LEAST_INTERVAL = 22, 3, 6


class _Memory(NamedTuple):
    """What APGD carries from step to step.

    Attributes:
        previous, previous_gain: The point before this one, and its gain.
        peak, peak_ascent, peak_gain: The point of highest gain, its gradient, and that gain.
        step_size: The current step size.
        rises: How many steps since the last check raised the gain.
        interval: The steps from the last check to the next.
        next_check: The step at which progress is checked next.
        gain_to_beat: The highest gain at the last check.
    """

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
    """APGD at the pure level. Its step starts at 2·eps, and halves whenever progress stalls.

    When the step halves, the search goes back to its best point.

    The fields are settings of `apgd`, which documents them. Use `init` and `step` on one image,
    under your own `jit` or `vmap`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> method = jp.APGD(targeted=True)
        >>> state, terms = method.step(model, method.init(model, images[0], 2, eps=0.3))
        >>> int(model.apply(state.params).argmax())
        2
    """

    steps: int = 100

    def _percent(self, percent: int) -> Array:
        return jnp.maximum(jnp.int32(self.steps) * percent // 100, 1)

    def start(self, task: Task, key: Array) -> Array:
        """A random point on the surface of the ball."""
        if self.norm == "l1":
            return sparse_apgd.start(self, task, key)
        delta = self.ball.draw(key, task.image.shape)
        size = self.ball.sizes(delta[None])[0]
        return task.image + delta * (task.data["eps"] / size)

    @property
    def leaves_ball(self) -> bool:
        return self.norm == "l1" and not self.quantize

    def start_memory(self, x: Array, task: Task) -> PyTree:
        if self.norm == "l1":
            return sparse_apgd.start_memory(x, task, sparse_apgd.radius_at(self, task, 0))
        lowest, interval = jnp.float32(-np.inf), self._percent(_FIRST_INTERVAL)
        return _Memory(
            previous=x,
            previous_gain=jnp.float32(np.inf),
            peak=x,
            peak_ascent=jnp.zeros_like(x),
            peak_gain=lowest,
            step_size=2 * task.data["eps"],
            rises=jnp.int32(0),
            interval=interval,
            next_check=interval,
            gain_to_beat=lowest,
        )

    def move(self, x: Array, memory: PyTree, task: Task, step: Step) -> tuple[Array, PyTree]:
        if self.norm == "l1":
            return sparse_apgd.move(self, x, memory, task, step)
        gain, ascent = step.gain, step.ascent
        higher = gain > memory.peak_gain
        peak = jnp.where(higher, x, memory.peak)
        peak_ascent = jnp.where(higher, ascent, memory.peak_ascent)
        peak_gain = jnp.where(higher, gain, memory.peak_gain)
        rises = memory.rises + (gain > memory.previous_gain)

        is_check = step.number == memory.next_check
        rose_seldom = rises <= _GAINING_FRACTION * memory.interval
        stalled = is_check & (rose_seldom | (peak_gain <= memory.gain_to_beat))
        x, ascent = jnp.where(stalled, peak, x), jnp.where(stalled, peak_ascent, ascent)
        step_size = jnp.where(stalled, memory.step_size / 2, memory.step_size)
        interval = jnp.maximum(
            memory.interval - self._percent(_SHORTENING), self._percent(_LEAST_INTERVAL)
        )

        ahead = self.project(x + step_size * self.ball.direction(ascent), task)
        momentum = jnp.where(step.number > 0, _MOMENTUM, 0)
        moved = x + (1 - momentum) * (ahead - x) + momentum * (x - memory.previous)
        return moved, _Memory(
            previous=x,
            previous_gain=gain,
            peak=peak,
            peak_ascent=peak_ascent,
            peak_gain=peak_gain,
            step_size=step_size,
            rises=jnp.where(is_check, 0, rises),
            interval=jnp.where(is_check, interval, memory.interval),
            next_check=jnp.where(is_check, step.number + interval, memory.next_check),
            # A step that has just been halved is not asked to beat the peak.
            gain_to_beat=jnp.where(
                stalled, -np.inf, jnp.where(is_check, peak_gain, memory.gain_to_beat)
            ),
        )


@declare(
    search=APGD,
    variants={"apgd-ce": {}, "apgd-t": {"loss": "dlr"}, "apgd-dlr": {"loss": "untargeted-dlr"}},
)
def apgd(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    eps: Radius = 8 / 255,
    steps: Steps = 100,
    restarts: int = 1,
    norm: NormName = "linf",
    loss: LossName = "cross-entropy",
    target_classes: int = 9,
    targeted: bool = False,
    early_exit: bool = True,
    margin: float = 0.02,
    noise_samples: Samples | None = None,
    quantize: bool = False,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Attack as `pgd` does, but with no step size to tune (Croce and Hein, 2020).

    This is AutoAttack's APGD-CE by default, and its APGD-T with `loss="dlr"`. In L1 it is their
    sparse version (2021). `eps` may have one value for each image. Like `pgd`, the
    function also runs under `jit`, `vmap` and `grad`.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach. A multi-label model also takes
            (N, labels) rows of 1 and 0, and a regression takes (N, outputs) values.
        eps: The radius, with pixels from 0 to 1.
        steps: The most updates in one attempt.
        restarts: The number of attempts, each from a new random start.
        norm: The norm of the radius: "linf", "l2" or "l1".
        loss: "cross-entropy", "margin" or "untargeted-dlr". "dlr" and "target-margin" aim at each
            of the next likeliest classes in turn.
        target_classes: How many classes those two aim at.
        targeted: Whether to reach the labels, instead of leaving them.
        early_exit: Stop an image once it succeeds. Otherwise every step runs, and the point of
            highest loss is returned, as training and transfer attacks need.
        margin: The lead in logits that counts as enough to stop.
        noise_samples: The draws that a stochastic model's gradient is averaged over (EOT). By
            default 16.
        quantize: Search among 8-bit images only, so that saving the result does not change it.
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
        >>> jp.apgd(model, images, eps=[0.01, 0.1]).success.tolist()
        [False, True]
    """
    method, options = APGD.from_arguments(locals())
    return method.attack(**options)
