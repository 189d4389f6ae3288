"""The pure level of an iterative method: what it defines for one image, and one step of it."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import ClassVar, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import check_image_shape, check_per_image, without_tensors
from jaxperturb.engine.settings import Settings
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.model.inputs import check_model
from jaxperturb.model.precision import multiplying_in
from jaxperturb.ops.filters import repeat
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import PyTree

# Named numbers that a step records, such as the parts of its loss.
Terms: TypeAlias = dict[str, Array]
Tree = TypeVar("Tree")


@pytree
class State:
    """One image's optimisation, between two steps.

    Attributes:
        task: The image, its target, and all else that stays fixed.
        params: What is optimised, such as a mask or an adversarial image.
        optimizer_state: What the method carries from step to step.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> jp.PixelMask().init(model, np.ones((8, 8, 3), np.float32)).params.shape
        (8, 8)
    """

    task: Task
    params: PyTree
    optimizer_state: PyTree


@pytree
class _Repeats:
    """What `draw` returns for samples that differ only in a stochastic model's own noise."""

    noise: PyTree
    count: int = static(default=1)


def cosine_decay(
    learning_rate: ArrayLike, steps: ArrayLike, decay: ArrayLike = 1
) -> optax.Schedule:
    """A learning rate that loses the fraction `decay` of itself, along half a cosine.

    Unlike optax's schedule, it takes a traced number of steps.
    """

    def at_step(step: ArrayLike) -> Array:
        done = jnp.minimum(step / jnp.maximum(steps, 1), 1)
        return jnp.multiply(learning_rate, 1 - decay * (1 - jnp.cos(jnp.pi * done)) / 2)

    return at_step


def strongly_typed(settings: Tree) -> Tree:
    """Make every number a float32. To `jit`, 1 and 1.0 are two types, and each would compile."""

    def typed(value: object) -> object:
        if isinstance(value, int | float | np.floating) and not isinstance(value, bool):
            return np.float32(value)
        return value

    return jax.tree.map(typed, settings)


@pytree
class Method:
    """The common base of `FixedStepMethod` and `SearchMethod`. Its fields are its settings.

    For each image it minimises mean(sample_loss(model(perturb(params, noise)))) + penalty(params),
    where the mean is over noise samples. A subclass defines those parts for one image.

    Attributes:
        takes_labels: Whether `task.target` is a label, and not the index of an output.
        needs_gradient: Whether a step differentiates the model. If not, it only runs it forward.
    """

    takes_labels: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = True

    # What a subclass defines.

    def start(self, task: Task, key: Array) -> PyTree:
        """Return the first parameters."""
        raise NotImplementedError

    def sample(self, task: Task, key: Array) -> PyTree:
        """Draw one noise sample. By default there is no noise."""
        return None

    def perturb(self, params: PyTree, task: Task, noise: PyTree) -> Array:
        """Return the (H, W, C) image that the model sees."""
        raise NotImplementedError

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        """Return the loss of one perturbed image, and named terms for the history."""
        raise NotImplementedError

    def penalty(self, params: PyTree, task: Task) -> tuple[Array, Terms]:
        """Return the part of the loss that needs no network, and its named terms."""
        return jnp.zeros((), jnp.float32), {}

    def project(self, params: PyTree, task: Task) -> PyTree:
        """Return the nearest allowed parameters. This follows each update."""
        return params

    def optimizer(self) -> optax.GradientTransformation:
        raise NotImplementedError

    def finish(self, params: PyTree, task: Task) -> PyTree:
        """Return what a run gives for the image. By default that is the parameters."""
        return params

    def prepare(self, model: Classifier, task: Task) -> Task:
        """Add to `task.data` what is computed once for an image."""
        return task

    def has_probes(self, head: Head) -> bool:
        """Whether `prepare` needs the model's logits on `probes`."""
        return False

    def probes(self, model: Classifier, task: Task) -> Array:
        """Return (P, H, W, C) test images. `prepare` finds their logits in `task.probe_logits`."""
        raise NotImplementedError

    # The pure level: one image, under the caller's own jit, vmap or grad.

    def init(
        self,
        model: Classifier,
        image: ArrayLike,
        target: ArrayLike | None = None,
        key: Array | None = None,
        data: PyTree = None,
    ) -> State:
        """Make the state before the first step.

        Args:
            model: The classifier.
            image: One (H, W, C) image of floats in [0, 1].
            target: A class index. By default the predicted class.
            key: A JAX key, for a random start or a stochastic model. By default that of seed 0.
            data: Arrays that the method finds in `task.data`.

        Returns:
            The state to give to `draw` and `step`.
        """
        check_model(model)
        image = jnp.asarray(without_tensors(image))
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
            task = replace(task, probe_logits=model.apply(self.probes(model, task), key))
        return self.begin(model, task, key)

    def draw(self, state: State, key: Array, samples: int = 1) -> PyTree:
        """Draw the noise for one `step`.

        Args:
            state: From `init` or `step`.
            key: A JAX key.
            samples: How many draws the step averages over.

        Returns:
            The noise, with a leading axis of `samples`.
        """
        keys = sample_keys(key, jnp.arange(samples))
        noise = jax.vmap(lambda k: self.sample(state.task, k))(keys)
        return noise if samples == 1 or jax.tree.leaves(noise) else _Repeats(noise, samples)

    def step(
        self, model: Classifier, state: State, noise: PyTree = None, key: Array | None = None
    ) -> tuple[State, Terms]:
        """Take one step.

        Args:
            model: The classifier.
            state: From `init` or an earlier step.
            noise: From `draw`, for a method that has noise.
            key: A JAX key, which only a stochastic model needs.

        Returns:
            The next state, and the loss and its terms before the update.
        """
        samples = max((len(leaf) for leaf in jax.tree.leaves(noise)), default=1)
        if isinstance(noise, _Repeats):
            samples = noise.count if model.stochastic else 1
            noise = noise.noise
        keys = None if key is None else sample_keys(key, jnp.arange(samples))
        states, noise, keys = jax.tree.map(lambda x: jnp.expand_dims(x, 0), (state, noise, keys))
        measured = self.measure(model, states, noise, keys, jnp.full(samples, 1 / samples))
        return self.update(state, *jax.tree.map(lambda leaf: leaf[0], measured))

    # Settings.

    @classmethod
    def from_arguments(cls, arguments: Settings) -> tuple[Self, Settings]:
        """Build the method from those of a function's arguments that are its fields.

        Also return the others, but not "preset", which `declare` has applied already.
        """
        arguments = {name: value for name, value in arguments.items() if name != "preset"}
        names = {field.name for field in fields(cls)}
        method = cls(**{name: value for name, value in arguments.items() if name in names})
        return method, {name: value for name, value in arguments.items() if name not in names}

    @classmethod
    def defaults(cls) -> Settings:
        """The default of each field."""
        return dict(vars(cls()))

    def per_image_values(self, count: int) -> dict[str, np.ndarray]:
        """The `per_image` fields that hold a value for each of `count` images."""
        names = [field.name for field in fields(self) if field.metadata.get("per_image")]
        values = {name: without_tensors(getattr(self, name)) for name in names}
        return {
            name: check_per_image(name, value, count).astype(np.float32)
            for name, value in values.items()
            if np.ndim(value)
        }

    def move_settings_into(self, tasks: Task) -> tuple[Self, Task]:
        """Move the settings that differ among images into their tasks, to be chunked with them."""
        values: PyTree = self.per_image_values(len(tasks.target))
        placeholders = dict.fromkeys(values, np.float32(0))
        return replace(self, **placeholders), replace(tasks, image_settings=values)

    def for_image(self, task: Task) -> Self:
        """The method with this image's own values of the `per_image` fields."""
        return replace(self, **task.image_settings) if task.image_settings else self

    # The parts of a step, which the loops call on whole chunks.

    def begin(self, model: Classifier, task: Task, key: Array) -> State:
        """Prepare a task, and make its first state."""
        task = self.prepare(model, task)
        # Weakly typed parameters would change type at the first update.
        params = jax.tree.map(lambda p: jnp.asarray(p, jnp.result_type(p)), self.start(task, key))
        return State(task, params, self.optimizer().init(params))

    def batch_loss(
        self, model: Classifier, images: Array, tasks: Task, noise: PyTree, keys: Array | None
    ) -> tuple[Array, Terms]:
        """Run the model on (images, samples, H, W, C), and take `sample_loss` of each.

        A method overrides this if its loss needs more than logits. A sample may have one more axis
        for several views of the image, whose logits `sample_loss` then gets as rows.
        """
        has_views = images.ndim == 6
        if keys is not None and has_views:
            keys = jnp.repeat(keys, images.shape[2])
        return jax.vmap(jax.vmap(self.sample_loss, (0, None)))(model.apply(images, keys), tasks)

    def measure(
        self, model: Classifier, states: State, noise: PyTree, keys: Array | None, weights: Array
    ) -> tuple[PyTree, Terms]:
        """Return the gradient and the terms of each state's loss, summed with sample `weights`.

        `noise` and `keys` lead with (images, samples). The network sees them all as one batch.
        """

        def perturb(params: PyTree, task: Task, noise: PyTree) -> Array:
            return self.for_image(task).perturb(params, task, noise)

        def total_loss(params: PyTree) -> tuple[Array, Terms]:
            copies = jax.tree.map(lambda leaf: repeat(leaf, len(weights), 1), params)
            perturb_samples = jax.vmap(perturb, (0, None, 0), axis_size=len(weights))
            images = jax.vmap(perturb_samples)(copies, states.task, noise)
            losses, terms = self.batch_loss(model, images, states.task, noise, keys)
            terms = {
                name: (term.astype(weights.dtype) * weights[None]).sum(1)
                for name, term in (terms | {"loss": losses}).items()
            }
            return terms["loss"].sum(), terms

        with multiplying_in(model.precision):
            if not self.needs_gradient:
                return jax.tree.map(jnp.zeros_like, states.params), total_loss(states.params)[1]
            return jax.grad(total_loss, has_aux=True)(states.params)

    def update(self, state: State, gradient: PyTree, terms: Terms) -> tuple[State, Terms]:
        """Add the penalty to what `measure` found for one image, and move the parameters."""
        task, params = state.task, state.params
        with_gradient = jax.value_and_grad(self.penalty, has_aux=True)
        (penalty, penalty_terms), penalty_gradient = with_gradient(params, task)
        gradient = jax.tree.map(jnp.add, gradient, penalty_gradient)
        updates, optimizer_state = self.optimizer().update(gradient, state.optimizer_state, params)
        params = self.project(optax.apply_updates(params, updates), task)
        terms = terms | penalty_terms | {"loss": terms["loss"] + penalty}
        return State(task, params, optimizer_state), terms

    def update_all(self, states: State, gradients: PyTree, terms: Terms) -> tuple[State, Terms]:
        """`update` for a chunk, in which each image has its own settings."""

        def update(state: State, gradient: PyTree, terms: Terms) -> tuple[State, Terms]:
            return self.for_image(state.task).update(state, gradient, terms)

        return jax.vmap(update)(states, gradients, terms)
