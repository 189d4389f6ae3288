"""`optimize`: a method of your own, from a few functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field, replace
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb.engine.fixed_steps import FixedStepMethod, Optimized
from jaxperturb.engine.method import Terms
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.types import Classes, Ids, Images, Key, Progress, PyTree

Optimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[PyTree], optax.GradientTransformation]
)
# A number, or a number and named terms for the history.
Loss: TypeAlias = Array | tuple[Array, Terms]


class _Functions(NamedTuple):
    init: Callable[[Task, Array], PyTree]
    perturb: Callable[[PyTree, Task, PyTree], Array]
    loss: Callable[[Array, Task], Loss]
    project: Callable[[PyTree, Task], PyTree] | None
    optimizer: Optimizer
    penalty: Callable[[PyTree, Task], Loss] | None
    draw: Callable[[Task, Array], PyTree] | None


def _scalar_and_terms(name: str, result: Loss) -> tuple[Array, Terms]:
    value, terms = result if isinstance(result, tuple) else (result, {})
    for label, term in {name: value, **terms}.items():
        if jnp.shape(term):
            raise ValueError(f"{label} must be one number for one image, not {jnp.shape(term)}.")
    return value, terms


@pytree
class _FromFunctions(FixedStepMethod):
    """A method whose parts are the user's functions."""

    settings: PyTree
    functions: _Functions = field(metadata={"static": True})

    def _with_settings(self, task: Task) -> Task:
        return replace(task, settings=self.settings)

    def start(self, task: Task, key: Array) -> PyTree:
        return self.functions.init(self._with_settings(task), key)

    def sample(self, task: Task, key: Array) -> PyTree:
        draw = self.functions.draw
        return draw(self._with_settings(task), key) if draw else None

    def perturb(self, params: PyTree, task: Task, noise: PyTree) -> Array:
        return self.functions.perturb(params, self._with_settings(task), noise)

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        return _scalar_and_terms("loss", self.functions.loss(logits, self._with_settings(task)))

    def penalty(self, params: PyTree, task: Task) -> tuple[Array, Terms]:
        penalty = self.functions.penalty
        if penalty is None:
            return super().penalty(params, task)
        return _scalar_and_terms("penalty", penalty(params, self._with_settings(task)))

    def project(self, params: PyTree, task: Task) -> PyTree:
        project = self.functions.project
        return project(params, self._with_settings(task)) if project else params

    def optimizer(self) -> optax.GradientTransformation:
        optimizer = self.functions.optimizer
        if isinstance(optimizer, optax.GradientTransformation):
            return optimizer
        return optimizer(self.settings)


def optimize(
    model: Classifier,
    images: Images,
    init: Callable[[Task, Array], PyTree],
    perturb: Callable[[PyTree, Task, PyTree], Array],
    loss: Callable[[Array, Task], Loss],
    project: Callable[[PyTree, Task], PyTree] | None,
    optimizer: Optimizer,
    *,
    steps: int,
    targets: Classes | None = None,
    penalty: Callable[[PyTree, Task], Loss] | None = None,
    draw: Callable[[Task, Array], PyTree] | None = None,
    samples: int = 1,
    settings: PyTree = None,
    data: PyTree = None,
    key: Key = 0,
    ids: Ids | None = None,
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

    Returns:
        The final parameters of each image, and the history of its loss.

    Example:
        >>> import numpy as np, optax, jax.numpy as jnp, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> jp.optimize(
        ...     model,
        ...     np.ones((2, 8, 8, 3)),
        ...     init=lambda task, key: jnp.zeros((1, 1, 3)),
        ...     perturb=lambda cast, task, noise: task.image + cast,
        ...     loss=lambda logits, task: logits[task.target],
        ...     project=None,
        ...     optimizer=optax.sgd(0.01),
        ...     steps=3,
        ... )
        Optimized(2 images: mean loss from 8 to 6.72 in 3 steps)
    """
    functions = _Functions(init, perturb, loss, project, optimizer, penalty, draw)
    return _FromFunctions(settings, functions).run(
        model,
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
