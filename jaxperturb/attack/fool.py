"""Fooling with invisible noise (Qasim et al., FoolingConvNets, 2018)."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb.attack.method import AttackMethod
from jaxperturb.attack.search import Attack, attack_with
from jaxperturb.checks import check_choice, check_number, check_numbers
from jaxperturb.engine.method import Task, Terms
from jaxperturb.engine.presets import Presets, resolve
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import uniform
from jaxperturb.ops.nonsmooth import clamp
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Progress

Goal = Literal["log", "probability"]

PRESETS: Presets = {
    "default": {
        "eps": 8 / 255,
        "steps": 100,
        "lr": None,
        "confidence": 0.9,
        "start_noise": 0.0,
        "goal": "log",
        "projected": True,
    },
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
_LR_FOR_EPS = 0.25


@pytree
class Fool(AttackMethod):
    """Adam on noise n, where the model sees clamp(x + clamp(n, ±eps), 0, 1).

    The loss is 1 − p of the target, or minus its log-odds. Unless n is `projected` after every
    step, an entry that leaves ±eps gets no more gradient.
    """

    steps: int = 100
    lr: float | None = None
    confidence: float = 0.9
    start_noise: float = 0.0
    goal: Goal = static(default="log")
    projected: bool = static(default=True)
    targeted: bool = static(default=True)

    per_image = ("lr",)

    def check(self) -> None:
        super().check()
        if self.lr is not None:
            check_numbers("lr", self.lr)
        check_number("confidence", self.confidence, 0, 1)
        check_number("start_noise", self.start_noise, 0, 1)
        check_choice("goal", self.goal, get_args(Goal))

    def start(self, task: Task, key: Array) -> Array:
        return self.project(task.image + self.start_noise * uniform(key, task.image.shape), task)

    def project(self, params: Array, task: Task) -> Array:
        return super().project(params, task) if self.projected else params

    def perturb(self, params: Array, task: Task, noise: Any) -> Array:
        image, eps = task.image, task.data["eps"]
        return super().perturb(clamp(clamp(params, image - eps, image + eps)), task, noise)

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        loss, terms = super().loss(logits, task)
        return loss if self.goal == "log" else jax.nn.sigmoid(-terms["log_odds"]), terms

    def has_won(self, terms: Terms) -> Array:
        return super().has_won(terms) & (jax.nn.sigmoid(terms["log_odds"]) >= self.confidence)

    def memory(self, x: Array, task: Task) -> Any:
        return optax.scale_by_adam().init(x)

    def move(
        self, x: Array, memory: Any, task: Task, ascent: Array, gain: Array, step: Array
    ) -> tuple[Array, Any]:
        direction, memory = optax.scale_by_adam().update(ascent, memory)
        lr = _LR_FOR_EPS * task.data["eps"] if self.lr is None else self.lr
        return self.project(x + lr * jnp.asarray(direction), task), memory


def fool(
    model: Classifier,
    images: Any,
    targets: Any,
    *,
    key: Array | int = 0,
    preset: str | None = None,
    eps: Any = None,
    steps: int | None = None,
    lr: float | None = None,
    confidence: float | None = None,
    start_noise: float | None = None,
    goal: Goal | None = None,
    projected: bool | None = None,
    early_exit: bool = True,
    noise_samples: int | None = None,
    quantize: bool = False,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Attack:
    """Add noise of at most eps to each pixel, until the model is sure of the target class.

    Settings left at None come from `preset`: "default" or "published". The arguments that are not
    listed are those of `pgd`.

    Args:
        targets: Class indices or names, one or one for each image.
        lr: Adam's rate. By default a quarter of eps.
        confidence: An image stops once the target is predicted with this probability.
        start_noise: The noise starts uniform from 0 to this.
        goal: "probability" as published, or "log", which has a gradient for an unlikely target.
        projected: Whether the noise is clipped after every step.
    """
    settings = resolve(
        PRESETS,
        preset,
        eps=eps,
        steps=steps,
        lr=lr,
        confidence=confidence,
        start_noise=start_noise,
        goal=goal,
        projected=projected,
    )
    radius = settings.pop("eps")
    method = Fool(early_exit=early_exit, quantize=quantize, **settings)
    options = {"key": key, "ids": ids, "progress": progress, "chunk_size": chunk_size}
    return attack_with(
        method,
        model,
        images,
        targets,
        eps=radius,
        restarts=1,
        noise_samples=noise_samples,
        **options,
    )
