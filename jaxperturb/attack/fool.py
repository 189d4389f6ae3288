"""Fooling with invisible noise (Qasim et al., FoolingConvNets, 2018)."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb.attack.method import AttackMethod, Radius, Step
from jaxperturb.attack.result import Attack
from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.method import Terms
from jaxperturb.engine.settings import PerImage, Range, Samples, Steps
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import uniform
from jaxperturb.ops.nonsmooth import clamp
from jaxperturb.pytrees import per_image, pytree, static
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

Goal: TypeAlias = Literal["log", "probability"]

PRESETS: Presets = {
    "default": {},
    "published": {
        "eps": 0.03,
        "steps": 99,
        "lr": 0.01,
        "confidence": 0.9999,
        "start_noise": 0.01,
        "goal": "probability",
        "projected": False,
    },
}
# Without a learning rate, it is this fraction of eps.
_LR_FOR_EPS = 0.25


@pytree
class Fool(AttackMethod):
    """Fooling at the pure level: Adam on noise n, with the model on clamp(x + clamp(n, ±eps)).

    The loss is 1 − p of the target, or minus its log-odds. Unless n is `projected` after every
    step, an entry that leaves ±eps gets no more gradient.

    The fields are settings of `fool`, which documents them. Use `init` and `step` on one image,
    under your own `jit` or `vmap`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> method = jp.Fool(lr=0.1)
        >>> state, terms = method.step(model, method.init(model, images[0], 1, eps=0.1))
        >>> int(model.apply(state.params).argmax())
        1
    """

    steps: int = 100
    lr: float | None = per_image(default=None)
    confidence: float = 0.9
    start_noise: float = 0.0
    goal: Goal = static(default="log")
    projected: bool = static(default=True)
    targeted: bool = static(default=True)

    def start(self, task: Task, key: Array) -> Array:
        return task.image + self.start_noise * uniform(key, task.image.shape)

    def project(self, params: Array, task: Task) -> Array:
        return super().project(params, task) if self.projected else params

    def perturb(self, params: Array, task: Task, noise: PyTree) -> Array:
        image, eps = task.image, task.data["eps"]
        return super().perturb(clamp(clamp(params, image - eps, image + eps)), task, noise)

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        loss, terms = super().sample_loss(logits, task)
        if self.goal == "probability":
            loss = jax.nn.sigmoid(-terms["log_odds"])
        return loss, terms

    def has_won(self, terms: Terms) -> Array:
        return super().has_won(terms) & (jax.nn.sigmoid(terms["log_odds"]) >= self.confidence)

    def start_memory(self, x: Array, task: Task) -> optax.OptState:
        return optax.scale_by_adam().init(x)

    def move(self, x: Array, memory: PyTree, task: Task, step: Step) -> tuple[Array, PyTree]:
        direction, memory = optax.scale_by_adam().update(step.ascent, memory)
        lr = _LR_FOR_EPS * task.data["eps"] if self.lr is None else self.lr
        return x + lr * jnp.asarray(direction), memory


@declare(presets=PRESETS, always_targeted=True)
def fool(
    model: Classifier,
    images: Images,
    targets: Labels,
    *,
    preset: str | None = None,
    eps: Radius = 8 / 255,
    steps: Steps = 100,
    lr: PerImage | None = None,
    confidence: Annotated[float, Range(0, 1)] = 0.9,
    start_noise: Annotated[float, Range(0, 1)] = 0.0,
    goal: Goal = "log",
    projected: bool = True,
    early_exit: bool = True,
    noise_samples: Samples | None = None,
    quantize: bool = False,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Attack:
    """Add noise of at most eps to each pixel, until the model is sure of the target class.

    This is the attack of Qasim et al. (FoolingConvNets, 2018). `eps` and `lr` may have one value
    for each image. Like `pgd`, the function also runs under `jit`, `vmap` and `grad`.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: The class indices or names to reach, one or one for each image.
        preset: "default" or "published". A setting that you give overrides it.
        eps: The radius, with pixels from 0 to 1.
        steps: The most updates in one attempt.
        lr: Adam's learning rate. By default a quarter of eps.
        confidence: An image stops once the target is predicted with this probability.
        start_noise: The noise starts uniform from 0 to this.
        goal: "probability" as published, or "log", which has a gradient for an unlikely target.
        projected: Whether the noise is clipped after every step.
        early_exit: Stop an image once it succeeds. Otherwise every step runs, and the point of
            highest loss is returned, as training and transfer attacks need.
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
        >>> jp.fool(model, images, 2, eps=0.3).predictions.tolist()
        [2, 2]
    """
    method, options = Fool.from_arguments(locals())
    return method.attack(labels=options.pop("targets"), **options)
