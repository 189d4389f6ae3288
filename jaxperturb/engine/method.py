"""The pure level: what a method defines, and one step of it."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb.checks import check_image_shape, check_per_image
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.ops.filters import repeat
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static

Terms = dict[str, Array]


@pytree
class Task:
    """What stays fixed while one image is optimised.

    Attributes:
        image: (H, W, C) pixels.
        target: The index of the class or output. For an attack, the label to leave or to reach.
        logits: The model's logits on `image`.
        data: The caller's own arrays for this image, or what the method has prepared.
        settings: The `settings` given to `optimize`.
        own: This image's values of the method's `per_image` settings, where images differ.
        probed: (P, classes), the model's logits on the method's `probes`, if it has any.
        head: What the logits mean.
    """

    image: Array
    target: Array
    logits: Array
    data: Any = None
    settings: Any = None
    own: dict[str, Array] | None = None
    probed: Array | None = None
    head: Head = static(default=Head())


@pytree
class State:
    """One image's optimisation between two steps."""

    task: Task
    params: Any
    optimizer_state: Any


@pytree
class _Repeats:
    """What `draw` returns for samples that differ only in a stochastic model's own noise."""

    noise: Any
    count: int = static(default=1)


def cosine_decay(first: Any, steps: Any, decay: Any = 1) -> optax.Schedule:
    """From `first` to (1 − decay) of it. Unlike optax's, it takes a traced number of steps."""

    def rate(step: Any) -> Array:
        done = jnp.minimum(step / jnp.maximum(steps, 1), 1)
        return first * (1 - decay * (1 - jnp.cos(jnp.pi * done)) / 2)

    return rate


class Method:
    """A perturbation method for one image. A subclass is a pytree of its settings.

    It minimises mean(loss(model(perturb(params, noise)))) + penalty(params), with the mean over
    noise samples. `loss` and `penalty` return a scalar and named terms for the history.
    """

    # The settings that a driver may give one value of for each image. Only `perturb` and
    # `update` see an image's own.
    per_image: ClassVar[tuple[str, ...]] = ()
    # Whether `task.target` is a label, and not the index of an output.
    takes_labels: ClassVar[bool] = False

    def _varying(self, count: int) -> dict[str, np.ndarray]:
        given = {name: getattr(self, name) for name in self.per_image}
        return {
            name: check_per_image(name, value, count).astype(np.float32)
            for name, value in given.items()
            if np.ndim(value)
        }

    def with_rows(self, count: int, rows: np.ndarray) -> Self:
        """The method for these rows of `count` images."""
        return replace(self, **{name: v[rows] for name, v in self._varying(count).items()})  # type: ignore[type-var]

    def hand_over(self, tasks: Task) -> tuple[Self, Task]:
        """Move the settings that differ among a batch's images into its tasks."""
        own: Any = self._varying(len(tasks.target))
        return replace(self, **dict.fromkeys(own, np.float32(0))), replace(tasks, own=own or None)  # type: ignore[type-var]

    def of(self, task: Task) -> Self:
        """The method with one image's own settings."""
        return replace(self, **task.own) if task.own else self  # type: ignore[type-var]

    def has_probes(self, head: Head) -> bool:
        return False

    def probes(self, model: Classifier, task: Task) -> Array:
        """(P, H, W, C) variants of the image, whose logits `prepare` finds in `task.probed`."""
        raise NotImplementedError

    def prepare(self, model: Classifier, task: Task) -> Task:
        """Add what is computed once for an image to `task.data`."""
        return task

    def start(self, task: Task, key: Array) -> Any:
        """The first parameters."""
        raise NotImplementedError

    def sample(self, task: Task, key: Array) -> Any:
        """One noise sample."""
        return None

    def perturb(self, params: Any, task: Task, noise: Any) -> Array:
        """The image that the model sees."""
        raise NotImplementedError

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        raise NotImplementedError

    def penalty(self, params: Any, task: Task) -> tuple[Array, Terms]:
        return jnp.zeros((), jnp.float32), {}

    def project(self, params: Any, task: Task) -> Any:
        """The nearest allowed parameters, after each update."""
        return params

    def optimizer(self) -> optax.GradientTransformation:
        raise NotImplementedError

    def finish(self, params: Any, task: Task) -> Any:
        """What a run returns for the image."""
        return params

    def init(
        self,
        model: Classifier,
        image: Array,
        target: Array | int | None = None,
        key: Array | None = None,
        data: Any = None,
    ) -> State:
        """The state before the first step. `target` defaults to the predicted class."""
        image = jnp.asarray(image)
        check_image_shape(image.shape, model.input_shape)
        if image.ndim != 3 or not jnp.issubdtype(image.dtype, jnp.floating):
            raise ValueError(
                f"init takes one (H, W, C) image of floats, not {image.dtype} {image.shape}. "
                "Use vmap for a batch."
            )
        key = jax.random.key(0) if key is None else key
        logits, head = model.apply(image, key), model.head(image.shape)
        if target is None:
            target = head.predict(logits) if self.takes_labels else head.top(logits)
        elif self.takes_labels:
            target = head.as_label(jnp.asarray(target), len(logits))
        task = Task(image, jnp.asarray(target), logits, data, head=head)
        if self.has_probes(head):
            task = replace(task, probed=model.apply(self.probes(model, task), key))
        return self.begin(model, task, key)

    def draw(self, state: State, key: Array, samples: int = 1) -> Any:
        """Noise for one `step`, with a leading axis of `samples`."""
        keys = sample_keys(key, jnp.arange(samples))
        noise = jax.vmap(lambda k: self.sample(state.task, k))(keys)
        return noise if samples == 1 or jax.tree.leaves(noise) else _Repeats(noise, samples)

    def step(
        self, model: Classifier, state: State, noise: Any = None, key: Array | None = None
    ) -> tuple[State, Terms]:
        """One update, and the terms before it. Only a stochastic model needs `key`."""
        samples = max((len(leaf) for leaf in jax.tree.leaves(noise)), default=1)
        if isinstance(noise, _Repeats):
            noise, samples = noise.noise, noise.count if model.stochastic else 1
        keys = None if key is None else sample_keys(key, jnp.arange(samples))
        states, noise, keys = jax.tree.map(lambda x: jnp.expand_dims(x, 0), (state, noise, keys))
        measured = self.measure(model, states, noise, keys, jnp.full(samples, 1 / samples))
        return self.update(state, *jax.tree.map(lambda leaf: leaf[0], measured))

    def begin(self, model: Classifier, task: Task, key: Array) -> State:
        task = self.prepare(model, task)
        # Weakly typed parameters would change type at the first update.
        params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p)), self.start(task, key))
        return State(task, params, self.optimizer().init(params))

    def judge(
        self, model: Classifier, images: Array, tasks: Task, noise: Any, keys: Array | None
    ) -> tuple[Array, Terms]:
        """`loss` of (images, samples) perturbed images, for a method to add what logits lack.

        A sample may be several views of the image, whose logits `loss` then gets as rows.
        """
        if keys is not None and images.ndim == 6:
            keys = jnp.repeat(keys, images.shape[2])
        return jax.vmap(jax.vmap(self.loss, (0, None)))(model.apply(images, keys), tasks)

    def measure(
        self, model: Classifier, states: State, noise: Any, keys: Array | None, weights: Array
    ) -> tuple[Any, Terms]:
        """The gradient and terms of the loss, for a batch of states, summed with sample `weights`.

        `noise` and `keys` lead with (images, samples). The network sees them as one batch.
        """

        def perturb(params: Any, task: Task, noise: Any) -> Array:
            return self.of(task).perturb(params, task, noise)

        def total_loss(params: Any) -> tuple[Array, Terms]:
            copies = jax.tree.map(lambda leaf: repeat(leaf, len(weights), 1), params)
            images = jax.vmap(jax.vmap(perturb, (0, None, 0), axis_size=len(weights)))(
                copies, states.task, noise
            )
            losses, terms = self.judge(model, images, states.task, noise, keys)
            terms = {
                name: (term.astype(weights.dtype) * weights[None]).sum(1)
                for name, term in (terms | {"loss": losses}).items()
            }
            return terms["loss"].sum(), terms

        return jax.grad(total_loss, has_aux=True)(states.params)

    def update_all(self, states: State, gradients: Any, terms: Terms) -> tuple[State, Terms]:
        return jax.vmap(lambda s, *rest: self.of(s.task).update(s, *rest))(states, gradients, terms)

    def update(self, state: State, gradient: Any, terms: Terms) -> tuple[State, Terms]:
        """Add the penalty to what `measure` found for one image, and move the parameters."""
        task, params = state.task, state.params
        (penalty, extra), pull = jax.value_and_grad(self.penalty, has_aux=True)(params, task)
        gradient = jax.tree.map(jnp.add, gradient, pull)
        updates, optimizer_state = self.optimizer().update(gradient, state.optimizer_state, params)
        params = self.project(optax.apply_updates(params, updates), task)
        return State(task, params, optimizer_state), terms | extra | {
            "loss": terms["loss"] + penalty
        }
