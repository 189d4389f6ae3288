"""The compiled part of training: augmentation, the loss and SGD, for many steps in one call."""

from dataclasses import field
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxperturb.attack.pgd import pgd
from jaxperturb.checks import as_pixels
from jaxperturb.gabor.builder import DROPOUT_KEY, BatchNorm
from jaxperturb.gabor.lipschitz import sigma_regularizer
from jaxperturb.gabor.network import GaborNetwork, Weights
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph
from jaxperturb.model.graph.freeze import for_training
from jaxperturb.model.precision import Precision, multiplying_in
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.compilation import WHOLE, on_each_device
from jaxperturb.training.settings import Augmentation


class TrainState(NamedTuple):
    """What a step changes.

    Attributes:
        weights: The parameters, and BatchNorm's running statistics.
        momentum: SGD's momentum buffer for each parameter.
        steps: The number of steps so far, which selects each step's random numbers.
    """

    weights: Weights
    momentum: Weights
    steps: Array | np.int32


@pytree
class StepSettings:
    """A step's settings. The numbers are traced, so a new learning rate does not compile again.

    With `adversarial_steps` of 0, it trains on the images as they are. `mesh` holds the devices
    that the batch is split over, and is None for one device. See `Recipe` for the rest.
    """

    seed: np.uint32
    lr: float
    momentum: float
    weight_decay: float
    beta: float
    adversarial_eps: float
    network: GaborNetwork = field(metadata={"static": True})
    device: jax.Device = field(metadata={"static": True})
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
def _graph(
    network: GaborNetwork, device: jax.Device, *, training: bool
) -> tuple[Graph, list[BatchNorm]]:
    """Return the network's graph with this device's kernels, and its BatchNorms in train mode."""
    builder = network.build(training=training)
    moments = [norm.moments for norm in builder.batch_norms]
    return for_training(builder.graph(), device, moments), builder.batch_norms


def _adversarial_examples(
    step: StepSettings, model: Classifier, pixels: Array, labels: Array, key: Array
) -> Array:
    def attack(shared: tuple[Classifier, Array, float], batch: tuple[Array, Array, Array]) -> Array:
        model, key, eps = shared
        pixels, labels, ids = batch
        steps = step.adversarial_steps
        result = pgd(
            model, pixels, labels, key=key, ids=ids, eps=eps, steps=steps, early_exit=False
        )
        return jnp.asarray(result.adversarial)

    shared = model, key, step.adversarial_eps
    batch = pixels, labels, jnp.arange(len(labels), dtype=jnp.uint32)
    if step.mesh is None:
        return attack(shared, batch)
    # Each device attacks its own images. Left to itself, XLA would gather the whole batch.
    return on_each_device(attack, step.mesh)(shared, batch)


def _sgd_update(
    step: StepSettings, parameters: Weights, gradient: Weights, momentum: Weights
) -> tuple[Weights, Weights]:
    """Take a step of PyTorch's SGD. Returns the new parameters and momentum buffers."""
    optimizer = optax.chain(
        optax.add_decayed_weights(step.weight_decay), optax.sgd(step.lr, step.momentum)
    )
    # The buffers, which optax calls the trace, are its only state. Checkpoints hold just those.
    state = optax.tree.set(optimizer.init(parameters), trace=momentum)
    updates, state = optimizer.update(gradient, state, parameters)
    return optax.apply_updates(parameters, updates), optax.tree.get(state, "trace")


def take_step(
    step: StepSettings, state: TrainState, images: Array, labels: Array
) -> tuple[TrainState, Array]:
    """Train on one batch. Also returns its mean cross-entropy and accuracy, before the update."""
    network = step.network
    train_graph, batch_norms = _graph(network, step.device, training=True)
    eval_graph, _ = _graph(network, step.device, training=False)
    step_key = jax.random.fold_in(jax.random.key(step.seed), state.steps)
    crop_key, attack_key, dropout_key = jax.random.split(step_key, 3)

    pixels = as_pixels(augment(images, crop_key, step.augment))
    model = Classifier(eval_graph, state.weights, mean=network.mean, std=network.std)
    if step.adversarial_steps:
        pixels = _adversarial_examples(step, model, pixels, labels, attack_key)

    def loss(parameters: Weights) -> tuple[Array, tuple[Array, dict[str, Array]]]:
        weights = {**state.weights, **parameters, DROPOUT_KEY: dropout_key}
        moment_nodes = dict.fromkeys(norm.moments for norm in batch_norms)
        logits, moments = train_graph.probe(weights, model.normalized(pixels), moment_nodes)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        sigmas = [parameters[f"{layer}.sigmas"] for layer in network.gabor_layers]
        metrics = jnp.stack([cross_entropy, (logits.argmax(1) == labels).mean()])
        return cross_entropy + step.beta * sigma_regularizer(sigmas), (metrics, moments)

    parameters: Weights = {name: state.weights[name] for name in state.momentum}
    gradient, (metrics, moments) = jax.grad(loss, has_aux=True)(parameters)
    parameters, momentum = _sgd_update(step, parameters, gradient, state.momentum)
    weights = {**state.weights, **parameters}
    for norm in batch_norms:
        running_statistics = f"{norm.name}.running_mean", f"{norm.name}.running_var"
        for name, moment in zip(running_statistics, moments[norm.moments], strict=True):
            weights[name] += norm.momentum * (moment - weights[name])
    return TrainState(weights, momentum, state.steps + 1), metrics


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
