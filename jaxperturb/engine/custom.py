"""`optimize`: a method of your own, from a few functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb.engine.loop import Optimized, run
from jaxperturb.engine.method import Method, Task, Terms
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Progress

Optimizer: TypeAlias = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


class _Functions(NamedTuple):
    init: Callable
    perturb: Callable
    loss: Callable
    project: Callable | None
    optimizer: Optimizer
    penalty: Callable | None
    draw: Callable | None


def _scalar_and_terms(name: str, result: Any) -> tuple[Array, Terms]:
    value, terms = result if isinstance(result, tuple) else (result, {})
    for label, term in {name: value, **terms}.items():
        if jnp.shape(term):
            raise ValueError(f"{label} must be one number for one image, not {jnp.shape(term)}.")
    return value, terms


@pytree
class _FromFunctions(Method):
    settings: Any
    functions: _Functions = static(default=None)

    def _with_settings(self, task: Task) -> Task:
        return replace(task, settings=self.settings)

    def start(self, task: Task, key: Array) -> Any:
        return self.functions.init(self._with_settings(task), key)

    def sample(self, task: Task, key: Array) -> Any:
        return self.functions.draw and self.functions.draw(self._with_settings(task), key)

    def perturb(self, params: Any, task: Task, noise: Any) -> Array:
        return self.functions.perturb(params, self._with_settings(task), noise)

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        return _scalar_and_terms("loss", self.functions.loss(logits, self._with_settings(task)))

    def penalty(self, params: Any, task: Task) -> tuple[Array, Terms]:
        if self.functions.penalty is None:
            return super().penalty(params, task)
        return _scalar_and_terms(
            "penalty", self.functions.penalty(params, self._with_settings(task))
        )

    def project(self, params: Any, task: Task) -> Any:
        project = self.functions.project
        return project(params, self._with_settings(task)) if project else params

    def optimizer(self) -> optax.GradientTransformation:
        given = self.functions.optimizer
        return given if isinstance(given, optax.GradientTransformation) else given(self.settings)


def optimize(
    model: Classifier,
    images: Any,
    init: Callable[[Task, Array], Any],
    perturb: Callable[[Any, Task, Any], Array],
    loss: Callable[[Array, Task], Any],
    project: Callable[[Any, Task], Any] | None,
    optimizer: Optimizer,
    *,
    steps: int,
    targets: Any = None,
    penalty: Callable[[Any, Task], Any] | None = None,
    draw: Callable[[Task, Array], Any] | None = None,
    samples: int = 1,
    settings: Any = None,
    data: Any = None,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Optimized:
    """Minimise mean(loss(model(perturb(params, noise)))) + penalty(params) for each image.

    The functions are pure and written for one image. A later call with the same function objects
    reuses the compiled loop.

    Args:
        model: The classifier.
        images: (N, H, W, C), floats in [0, 1] or uint8.
        init: `(task, key)` to the first parameters, any pytree of float arrays.
        perturb: `(params, task, noise)` to the (H, W, C) image that the model sees.
        loss: `(logits, task)` to a number, or to a number and a dict of terms for the history.
        project: `(params, task)` to the nearest allowed parameters, or None.
        optimizer: An optax optimiser, or a function from `settings` to one.
        steps: The number of updates.
        targets: Class indices or names, one or one for each image. By default the predictions.
        penalty: `(params, task)` to the same as `loss`, for terms that need no network.
        draw: `(task, key)` to one noise sample. Without it `noise` is None.
        samples: The noise samples that each step averages over.
        settings: A pytree of numbers, seen as `task.settings`. Changing them does not recompile.
            Python numbers arrive as float32.
        data: A pytree of arrays with one row for each image, seen as `task.data`.
        key: A JAX key or a seed. An image's noise depends only on it and on the image's id.
        ids: A number below 2**32 for each image. By default its position.
        progress: Called in the caller's thread with the steps done and to do, over all images.
        chunk_size: The images that run together. By default chosen for the model and the device.
    """
    functions = _Functions(init, perturb, loss, project, optimizer, penalty, draw)
    return run(
        model,
        _FromFunctions(settings, functions),
        images,
        targets,
        steps=steps,
        samples=samples,
        key=key,
        ids=ids,
        data=data,
        progress=progress,
        chunk_size=chunk_size,
    )
