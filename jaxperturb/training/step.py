"""The compiled part of training: augmentation, the loss and the update, for many steps a call."""

from dataclasses import field
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxperturb.checks import as_pixels
from jaxperturb.gabor.builder import DROPOUT_KEY
from jaxperturb.gabor.lipschitz import sigma_regularizer
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.entries import Weights
from jaxperturb.model.graph import Graph
from jaxperturb.model.graph.freeze import for_training, freeze
from jaxperturb.model.graph.structure import fold_weights
from jaxperturb.model.heads import TaskName
from jaxperturb.model.network import BatchNorm, Modes
from jaxperturb.model.precision import Precision, multiplying_in
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.compilation import WHOLE, on_each_device
from jaxperturb.training.adversary import adversarial_examples
from jaxperturb.training.losses import cross_entropy, divergence
from jaxperturb.training.optimizers import (
    Hyperparameters,
    flatten_state,
    make_optimizer,
    restore_state,
)
from jaxperturb.training.settings import Augmentation, Optimizer


class TrainState(NamedTuple):
    """What a step changes.

    Attributes:
        weights: The parameters, BatchNorm's running statistics, and the graphs' constants.
        optimizer: The optimiser's state, from `flatten_state`.
        steps: The number of steps so far, which selects each step's random numbers.
    """

    weights: Weights
    optimizer: Weights
    steps: Array | np.int32


class Structure(NamedTuple):
    """What a step needs to know of the network. Equal structures share a compiled program.

    Attributes:
        modes: Its graphs.
        parameters: The names of the weights that are trained.
        sigmas: The names of its Gabor layers' σ.
        mean, std, task: As in `Classifier`.
    """

    modes: Modes
    parameters: tuple[str, ...]
    sigmas: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    task: TaskName

    def classifier(self, graph: Graph, weights: Weights) -> Classifier:
        return Classifier(
            graph,
            weights,
            input_shape=graph.input_shape,
            mean=self.mean,
            std=self.std,
            task=self.task,
        )


@pytree
class StepSettings:
    """A step's settings. The numbers are traced, so a new learning rate does not compile again.

    With `adversarial_steps` of 0, it trains on the images as they are. The radius rises over the
    first `warmup_steps`. `trades` is None for another loss than that. `mesh` holds the devices that
    the batch is split over, and is None for one device. See `Recipe` for the rest.
    """

    seed: np.uint32
    numbers: Hyperparameters
    beta: float
    adversarial_eps: float
    warmup_steps: float
    trades: float | None
    network: Structure = field(metadata={"static": True})
    device: jax.Device = field(metadata={"static": True})
    optimizer: Optimizer = static(default="sgd")
    augment: Augmentation = static(default="none")
    adversarial_steps: int = static(default=0)
    mesh: Mesh | None = static(default=None)
    precision: Precision | None = static(default=None)


def augment(images: Array, key: Array, augmentation: Augmentation) -> Array:
    """Shift each image by up to an eighth of its side over zeros. "crop-flip" also mirrors half."""
    if augmentation == "none":
        return images
    count, height, width, channels = images.shape
    margin = min(height, width) // 8
    corner_key, flip_key = jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    tops, lefts = jax.random.randint(corner_key, (2, count), 0, 2 * margin + 1)

    def crop(image: Array, top: Array, left: Array) -> Array:
        return lax.dynamic_slice(image, (top, left, 0), (height, width, channels))

    crops = jax.vmap(crop)(padded, tops, lefts)
    if augmentation == "crop":
        return crops
    is_flipped = jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1))
    return jnp.where(is_flipped, crops[:, :, ::-1], crops)


@lru_cache(maxsize=8)
def _train_graph(modes: Modes, device: jax.Device) -> Graph:
    """Return the graph in train mode, with this device's kernels."""
    return for_training(modes.training, device, [norm.moments for norm in modes.batch_norms])


def _adversarial_examples(
    step: StepSettings, state: TrainState, pixels: Array, labels: Array, key: Array
) -> Array:
    """Attack the network in eval mode. Its frozen form is derived once, for all of PGD's steps."""
    network = step.network

    def attack(shared: tuple[dict, Array, Array], batch: tuple[Array, Array, Array]) -> Array:
        weights, key, eps = shared
        pixels, labels, ids = batch
        folded = fold_weights(network.modes.evaluating, weights)
        with jax.numpy_rank_promotion("allow"):  # these passes broadcast as NumPy does
            model = network.classifier(
                *freeze(*folded, step.device, long_job=True, images=len(ids))
            )
        keys, trades = sample_keys(key, ids), step.trades is not None
        return adversarial_examples(
            model, pixels, labels, keys, eps, steps=step.adversarial_steps, trades=trades
        )

    warmed_up = jnp.minimum((state.steps + 1) / jnp.maximum(step.warmup_steps, 1), 1)
    shared = dict(state.weights), key, warmed_up * step.adversarial_eps
    batch = pixels, labels, jnp.arange(len(labels), dtype=jnp.uint32)
    if step.mesh is None:
        return attack(shared, batch)
    # Each device attacks its own images. Left to itself, XLA would gather the whole batch.
    return on_each_device(attack, step.mesh)(shared, batch)


def _track_statistics(weights: dict, norm: BatchNorm, moments: Array) -> None:
    """Move a BatchNorm's running statistics toward a batch's, as PyTorch does."""
    if norm.counter:
        weights[norm.counter] += 1
    momentum = 1 / weights[norm.counter] if norm.momentum is None else norm.momentum
    for name, moment in zip((norm.mean, norm.variance), moments, strict=True):
        weights[name] += momentum * (moment - weights[name])


def take_step(
    step: StepSettings, state: TrainState, images: Array, labels: Array
) -> tuple[TrainState, Array]:
    """Train on one batch. Also returns its mean cross-entropy and accuracy, before the update."""
    network = step.network
    graph, batch_norms = _train_graph(network.modes, step.device), network.modes.batch_norms
    model = network.classifier(graph, state.weights)
    head = model.head()
    step_key = jax.random.fold_in(jax.random.key(step.seed), state.steps)
    crop_key, attack_key, dropout_key = jax.random.split(step_key, 3)

    clean = pixels = as_pixels(augment(images, crop_key, step.augment))
    if step.adversarial_steps:
        pixels = _adversarial_examples(step, state, clean, labels, attack_key)

    def loss(parameters: Weights) -> tuple[Array, tuple[Array, Weights]]:
        weights = {**state.weights, **parameters}

        def forward(x: Array, key: Array) -> Array:
            moment_nodes = dict.fromkeys(norm.moments for norm in batch_norms)
            read: dict = {**weights, DROPOUT_KEY: key}
            outputs, moments = graph.probe(read, model.normalized(x), moment_nodes, key)
            for norm in batch_norms:
                _track_statistics(weights, norm, moments[norm.moments])
            return head.logits(outputs)

        logits = forward(pixels if step.trades is None else clean, dropout_key)
        total = mean_loss = cross_entropy(head, logits, labels).mean()
        if step.trades is not None:
            attacked = forward(pixels, jax.random.split(dropout_key)[1])
            total += step.trades * divergence(head, logits, attacked).mean()
        total += step.beta * sigma_regularizer(weights[name] for name in network.sigmas)
        metrics = jnp.stack([mean_loss, head.agrees(logits, labels).mean()])
        return total, (metrics, weights)

    parameters = {name: state.weights[name] for name in network.parameters}
    (value, (metrics, weights)), gradient = jax.value_and_grad(loss, has_aux=True)(parameters)
    optimizer = optax.with_extra_args_support(make_optimizer(step.optimizer, step.numbers))
    memory = restore_state(step.optimizer, optimizer.init(parameters), state.optimizer)
    # Some optimisers, such as L-BFGS, also need the loss.
    extras = {"value": value, "grad": gradient, "value_fn": lambda trial: loss(trial)[0]}
    updates, memory = optimizer.update(gradient, memory, parameters, **extras)
    weights = {**weights, **optax.apply_updates(parameters, updates)}
    return TrainState(weights, flatten_state(step.optimizer, memory), state.steps + 1), metrics


@jax.jit
def take_steps(
    step: StepSettings,
    state: TrainState,
    images: Array,
    labels: Array,
    metrics: Array,
    start: int,
    end: int,
) -> tuple[TrainState, Array]:
    """Train on the batches from `start` up to `end` of a block.

    `images` is (batches, N, H, W, C). Each step writes its loss and accuracy to its row of the
    (batches, 2) `metrics`.
    """

    def body(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, metrics = carry
        with multiplying_in(step.precision):
            state, row = take_step(step, state, images[index], labels[index])
        return state, metrics.at[index].set(row)

    result = lax.fori_loop(start, end, body, (state, metrics))
    if step.mesh is None:
        return result
    # The next call takes this result as its input, so XLA must not choose how it is sharded.
    return lax.with_sharding_constraint(result, NamedSharding(step.mesh, WHOLE))
