"""Projected gradient descent (Madry, Makelov, Schmidt, Tsipras and Vladu, ICLR 2018)."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.attack.gains import LossName
from jaxperturb.attack.method import AttackMethod, Radius, Step
from jaxperturb.attack.norms import NORMS, NormName
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import declare
from jaxperturb.engine.method import Terms
from jaxperturb.engine.settings import PerImage, Range, Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import shrink_and_pad
from jaxperturb.pytrees import per_image, pytree
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

_LEAST_DIVERSE_SCALE = 0.9


@pytree
class PGD(AttackMethod):
    """PGD at the pure level: x ← project(x + step size · direction(∇gain)), from a random start.

    The fields are settings of `pgd`, which documents them. Use `init` and `step` on one image,
    under your own `jit` or `vmap`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> method = jp.PGD(step_size=0.6, targeted=True)
        >>> state, terms = method.step(model, method.init(model, images[0], 2, eps=0.3))
        >>> int(model.apply(state.params).argmax())
        2
    """

    step_size: float | None = per_image(default=None)
    momentum: float | None = None
    diversity: float | None = None
    random_start: bool = True

    @property
    def keeps_last(self) -> ArrayLike:
        is_for_transfer = self.momentum is not None or self.diversity is not None
        return is_for_transfer & jnp.logical_not(self.early_exit)

    def has_won(self, terms: Terms) -> Array:
        # A success on a shrunken copy says too little of the image itself.
        return super().has_won(terms) & (self.diversity is None)

    def start(self, task: Task, key: Array) -> Array:
        return jnp.where(self.random_start, super().start(task, key), task.image)

    def sample(self, task: Task, key: Array) -> Array | None:
        return None if self.diversity is None else jax.random.key_data(key)

    def perturb(self, params: Array, task: Task, noise: Array | None) -> Array:
        x = super().perturb(params, task, None)
        if noise is None or self.diversity is None:
            return x
        chance_key, size_key = jax.random.split(jax.random.wrap_key_data(noise))
        is_shrunk = jax.random.uniform(chance_key, (), jnp.float32) < self.diversity
        return jnp.where(is_shrunk, shrink_and_pad(x, size_key, _LEAST_DIVERSE_SCALE), x)

    def start_memory(self, x: Array, task: Task) -> PyTree:
        return () if self.momentum is None else jnp.zeros_like(x)

    def move(self, x: Array, memory: PyTree, task: Task, step: Step) -> tuple[Array, PyTree]:
        size, ascent = self.step_size, step.ascent
        if size is None:
            angle = np.pi * step.number / jnp.maximum(self.steps, 1)
            size = task.data["eps"] * (1 + jnp.cos(angle)) / 2
        if self.momentum is not None:
            mean_size = NORMS["l1"].size(ascent) / ascent.size
            ascent = memory = self.momentum * memory + ascent / jnp.where(mean_size, mean_size, 1)
        return x + size * self.ball.step_from(x, ascent), memory


@declare(search=PGD, variants={"pgd-margin": {"loss": "margin"}})
def pgd(
    model: Classifier,
    images: Images,
    labels: Labels | None = None,
    *,
    eps: Radius = 8 / 255,
    steps: Steps = 40,
    step_size: PerImage | None = None,
    restarts: int = 1,
    norm: NormName = "linf",
    loss: LossName = "cross-entropy",
    target_classes: int = 9,
    targeted: bool = False,
    early_exit: bool = True,
    margin: float = 0.02,
    momentum: Annotated[float, Range(0)] | None = None,
    diversity: Annotated[float, Range(0, 1)] | None = None,
    random_start: bool = True,
    noise_samples: Samples | None = None,
    quantize: bool = False,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Search within eps of each image for one that the model gets wrong (Madry et al., 2018).

    `eps` and `step_size` may have one value for each image. The function also runs under `jit`,
    `vmap` and `grad`, as one batch. Its result is then a constant to the gradient, and traced
    values are not checked.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        labels: Class indices or names, one or one for each image. By default the predictions.
            With `targeted` they are the classes to reach. A multi-label model also takes
            (N, labels) rows of 1 and 0, and a regression takes (N, outputs) values.
        eps: The radius, with pixels from 0 to 1.
        steps: The most updates in one attempt.
        step_size: A constant step. By default it falls from eps toward 0, along half a cosine.
        restarts: The number of attempts, each from a new random start.
        norm: The norm of the radius: "linf", "l2" or "l1".
        loss: "cross-entropy", "margin" or "untargeted-dlr". "dlr" and "target-margin" aim at each
            of the next likeliest classes in turn.
        target_classes: How many classes those two aim at.
        targeted: Whether to reach the labels, instead of leaving them.
        early_exit: Stop an image once it succeeds. Otherwise every step runs, and the point of
            highest loss is returned, as training and transfer attacks need.
        margin: The lead in logits that counts as enough to stop.
        momentum: Follow a sum of the gradients that decays by this factor, such as 1 (Dong et al.,
            2018). With this or `diversity`, and without `early_exit`, the last point is returned.
        diversity: The chance that a step sees the image shrunk and padded, such as 0.5 (Xie et al.,
            2019). Every step then runs.
        random_start: Whether to start at a random point of the ball, and not at the image.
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
        >>> jp.pgd(model, images, eps=[0.01, 0.1]).success.tolist()
        [False, True]
    """
    method, options = PGD.from_arguments(locals())
    return method.attack(**options)
