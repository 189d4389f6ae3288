"""Projected gradient descent (Madry, Makelov, Schmidt, Tsipras and Vladu, ICLR 2018)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.method import STOP_MARGIN, AttackMethod, LossName
from jaxperturb.attack.norms import NormName
from jaxperturb.attack.search import Attack, attack_with
from jaxperturb.checks import check_numbers, is_traced
from jaxperturb.engine.method import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Progress


@pytree
class PGD(AttackMethod):
    """x ← project(x + step · direction(∇gain)), from a uniform point of the ball.

    Without a `step_size`, the step falls from eps toward 0 along half a cosine.
    """

    step_size: float | None = None

    per_image = ("step_size",)

    def check(self) -> None:
        super().check()
        if self.step_size is not None and not is_traced(self.step_size):
            check_numbers("step_size", self.step_size)

    def move(
        self, x: Array, memory: Any, task: Task, ascent: Array, gain: Array, step: Array
    ) -> tuple[Array, Any]:
        size = self.step_size
        if size is None:
            size = task.data["eps"] * (1 + jnp.cos(np.pi * step / jnp.maximum(self.steps, 1))) / 2
        return self.project(x + size * self.ball.direction(ascent), task), memory


def pgd(
    model: Classifier,
    images: Any,
    labels: Any = None,
    *,
    key: Array | int = 0,
    eps: Any = 8 / 255,
    steps: int = 40,
    step_size: float | None = None,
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
    """Search within eps of each image for one that the model gets wrong.

    It also runs under `jit`, `vmap` and `grad`, as one batch. Its result is then a constant to
    the gradient, and traced values are not checked.

    Args:
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach. A multi-label model also takes
            (N, labels) rows of 1 and 0, and a regression takes (N, outputs) values.
        eps: The radius in pixels of [0, 1]: one, or one for each image.
        step_size: A constant step. By default it falls from eps toward 0.
        restarts: The number of random starts.
        norm: "linf" or "l2".
        loss: "cross-entropy", "margin", or "dlr" against each of the 9 next likeliest classes.
        early_exit: Stop an image once it succeeds by `margin` logits. Without it every step runs,
            and the point of highest loss is returned, as training and transfer attacks need.
        noise_samples: The draws that a stochastic model's gradient is averaged over, by default 16.
        quantize: Search among 8-bit images only, so that saving the result does not change it.
        key, ids, chunk_size: As in `optimize`.
        progress: Called with the attempts done and to do, over all images.
    """
    method = PGD(
        steps=steps,
        step_size=step_size,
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
