"""The compiled part of training: augmentation, the loss and SGD, for many steps in one call."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxperturb.attack.pgd import pgd
from jaxperturb.checks import as_pixels
from jaxperturb.gabor.builder import KEY, Norm
from jaxperturb.gabor.lipschitz import sigma_regularizer
from jaxperturb.gabor.network import GaborNetwork, Weights
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph
from jaxperturb.model.graph.freeze import for_training
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.compilation import WHOLE, on_each_device

Augmentation = Literal["none", "crop", "crop-flip"]


class Progressing(NamedTuple):
    """What a step changes. `momentum` has an entry for each parameter."""

    weights: Weights
    momentum: Weights
    steps: Any


@pytree
class Step:
    """One step's settings. `adversarial_steps` of 0 trains on the images as they are."""

    seed: Any
    lr: float
    momentum: float
    weight_decay: float
    beta: float
    adversarial_eps: float
    network: GaborNetwork = static(default=None)
    device: jax.Device = static(default=None)
    augment: Augmentation = static(default="none")
    adversarial_steps: int = static(default=0)
    mesh: Mesh | None = static(default=None)


def augmented(images: Array, key: Array, how: Augmentation) -> Array:
    """Each image moved by up to an eighth of its side over zeros, and perhaps mirrored."""
    if how == "none":
        return images
    count, height, width, channels = images.shape
    margin = min(height, width) // 8
    corner_key, flip_key = jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    top, left = jax.random.randint(corner_key, (2, count), 0, 2 * margin + 1)
    crop = jax.vmap(lambda x, y0, x0: lax.dynamic_slice(x, (y0, x0, 0), (height, width, channels)))
    crops = crop(padded, top, left)
    if how == "crop":
        return crops
    return jnp.where(
        jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1)), crops[:, :, ::-1], crops
    )


@lru_cache(maxsize=8)
def _graph(network: GaborNetwork, device: jax.Device, training: bool) -> tuple[Graph, list[Norm]]:
    built = network.built(training=training)
    return for_training(built.graph(), device, [norm.moments for norm in built.norms]), built.norms


def _attacked(step: Step, model: Classifier, pixels: Array, labels: Array, key: Array) -> Array:
    def attack(shared: Any, own: Any) -> Array:
        (model, key, eps), (pixels, labels, ids) = shared, own
        settings: dict[str, Any] = {"eps": eps, "steps": step.adversarial_steps, "ids": ids}
        return pgd(model, pixels, labels, key=key, early_exit=False, **settings).adversarial

    # Left to itself, XLA would gather the batch for the attack's choice of slots.
    own = pixels, labels, jnp.arange(len(labels), dtype=jnp.uint32)
    shared = model, key, step.adversarial_eps
    return (on_each_device(attack, step.mesh) if step.mesh else attack)(shared, own)


def take_step(
    step: Step, state: Progressing, images: Array, labels: Array
) -> tuple[Progressing, Array]:
    """SGD on a batch. Also returns its mean cross-entropy and accuracy, before the update."""
    network, (graph, norms) = step.network, _graph(step.network, step.device, True)
    crop_key, attack_key, dropout_key = jax.random.split(
        jax.random.fold_in(jax.random.key(step.seed), state.steps), 3
    )
    pixels = as_pixels(augmented(images, crop_key, step.augment))
    evaluating, _ = _graph(network, step.device, False)
    model = Classifier(evaluating, state.weights, mean=network.mean, std=network.std)
    if step.adversarial_steps:
        pixels = _attacked(step, model, pixels, labels, attack_key)

    def loss(parameters: Weights) -> tuple[Array, Any]:
        weights = state.weights | parameters | {KEY: dropout_key}
        wanted = dict.fromkeys(norm.moments for norm in norms)
        logits, moments = graph.probe(weights, model.normalized(pixels), wanted)
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        sigmas = [parameters[f"{layer}.sigmas"] for layer in network.gabor_layers]
        figures = jnp.stack([entropy, (logits.argmax(1) == labels).mean()])
        return entropy + step.beta * sigma_regularizer(sigmas), (figures, moments)

    parameters = {key: state.weights[key] for key in state.momentum}
    gradient, (figures, moments) = jax.grad(loss, has_aux=True)(parameters)
    decayed = optax.tree.add_scale(gradient, step.weight_decay, parameters)
    momentum = optax.tree.add_scale(decayed, step.momentum, state.momentum)
    weights = state.weights | optax.tree.add_scale(parameters, -step.lr, momentum)
    for norm in norms:
        for name, moment in zip(
            ("running_mean", "running_var"), moments[norm.moments], strict=True
        ):
            key = f"{norm.name}.{name}"
            weights[key] += norm.momentum * (moment - weights[key])
    return Progressing(weights, momentum, state.steps + 1), figures


@jax.jit
def take_steps(
    step: Step,
    state: Progressing,
    images: Array,
    labels: Array,
    figures: Array,
    first: int,
    end: int,
) -> tuple[Progressing, Array]:
    """Steps on batches `first` to `end` of a block. Each writes its row of `figures`."""

    def one(index: Array, carry: tuple[Progressing, Array]) -> tuple[Progressing, Array]:
        moved, row = take_step(step, carry[0], images[index], labels[index])
        return moved, carry[1].at[index].set(row)

    found = lax.fori_loop(first, end, one, (state, figures))
    # The next call takes this one's result, so XLA must not choose its layout.
    return (
        lax.with_sharding_constraint(found, NamedSharding(step.mesh, WHOLE)) if step.mesh else found
    )
