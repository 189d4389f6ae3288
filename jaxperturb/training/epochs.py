"""Training on the host: shuffling, the schedule, validation and divergence."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from jaxperturb.checks import check_choice, check_count, check_number
from jaxperturb.engine.loop import MAX_STEPS, strongly_typed
from jaxperturb.gabor.network import GaborNetwork, Weights
from jaxperturb.io.datasets import Dataset
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import MEGABYTE, default_device
from jaxperturb.runtime.threads import map_in_order
from jaxperturb.training.sharding import Sharing
from jaxperturb.training.step import Augmentation, Progressing, Step, take_steps
from jaxperturb.types import Progress

MAX_BATCH = 65_536
# Images go to the device in blocks of about this size, so memory does not grow with the data.
BLOCK_BYTES = 32 * MEGABYTE
# XLA pages in its scratch memory on every call, so calls are kept about this long.
CALL_SECONDS = 10.0
CLUSTER_STEPS_IN_CALL = 32
# No healthy network's cross-entropy comes near this.
DIVERGED_LOSS = 1e4


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are those of the authors' script.

    Attributes:
        schedule: The zero-based epochs at whose start `lr` is multiplied by `gamma`.
        beta: The weight of −mean(σ²).
        augment: "none", "crop" or "crop-flip".
        adversarial: Train on PGD's examples, made with the network in eval mode.
    """

    epochs: int = 300
    batch_size: int = 128
    lr: float = 0.01
    schedule: Sequence[int] = (100, 200)
    gamma: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    beta: float = 0.0
    augment: Augmentation = "none"
    adversarial: bool = False
    adversarial_eps: float = 8 / 255
    adversarial_steps: int = 20
    seed: int = 111

    def __post_init__(self) -> None:
        for epoch in (self.epochs, *self.schedule):
            check_count("An epoch count", epoch, 0, MAX_STEPS)
        check_count("The batch size", self.batch_size, 1, MAX_BATCH)
        check_count("adversarial_steps", self.adversarial_steps, 1, MAX_STEPS)
        check_count("seed", self.seed, 0, 2**32 - 1)
        for name in ("lr", "gamma", "weight_decay", "beta"):
            check_number(name, getattr(self, name))
        for name in ("momentum", "adversarial_eps"):
            check_number(name, getattr(self, name), 0, 1)
        check_choice("augment", self.augment, get_args(Augmentation))

    def rate(self, epoch: int) -> float:
        return self.lr * self.gamma ** sum(start <= epoch for start in set(self.schedule))


class Figures(NamedTuple):
    """One epoch's row of the log. Losses are cross-entropy, and accuracies are in percent."""

    lr: float
    train_loss: float
    valid_loss: float
    train_accuracy: float
    valid_accuracy: float


@dataclass(frozen=True)
class Training:
    """A run after `epochs` whole epochs. It holds all that the next one depends on."""

    network: GaborNetwork
    weights: Weights
    momentum: Weights
    epochs: int = 0
    steps: int = 0
    log: tuple[Figures, ...] = ()
    best_accuracy: float = 0.0

    @classmethod
    def start(cls, network: GaborNetwork, seed: int = 0) -> "Training":
        weights = network.init(seed)
        return cls(
            network, weights, {k: np.zeros_like(weights[k]) for k in network.entries("parameter")}
        )

    @property
    def state(self) -> Progressing:
        return jax.device_put(Progressing(self.weights, self.momentum, np.int32(self.steps)))

    @property
    def model(self) -> Classifier:
        return self.network.classifier(self.weights)


def blocks(data: Dataset) -> Iterator[Dataset]:
    """The data in order, a block at a time in memory."""
    size = max(1, BLOCK_BYTES // int(np.prod(data.images.shape[1:])))
    return (
        data.take(slice(first, first + size)).loaded() for first in range(0, len(data.labels), size)
    )


def score(model: Classifier, data: Dataset) -> tuple[float, float]:
    """The mean cross-entropy, and the accuracy in percent."""
    loss = right = 0.0
    for images, labels, _ in blocks(data):
        logits = np.asarray(model(images), np.float64)
        with np.errstate(invalid="ignore"):  # the caller reports NaN
            loss += (np.logaddexp.reduce(logits, 1) - logits[np.arange(len(labels)), labels]).sum()
        right += (logits.argmax(1) == labels).sum()
    return float(loss / len(data.labels)), float(100 * right / len(data.labels))


def check_data(name: str, data: Dataset, network: GaborNetwork) -> None:
    data.check(name)
    if data.images.shape[1:] != network.input_shape:
        raise ValueError(
            f"The {name} images are {data.images.shape[1:]}, not {network.input_shape}."
        )
    if data.labels.max() >= network.classes:
        raise ValueError(
            f"The {name} labels reach {data.labels.max()}, with {network.classes} classes."
        )


def _check_loss(loss: Any, epoch: int) -> None:
    if not np.all(loss < DIVERGED_LOSS):
        raise FloatingPointError(
            f"Training diverged in epoch {epoch + 1}: the loss reached {np.max(loss):.3g}. Lower "
            "the learning rate, or the regulariser's weight."
        )


class Epochs:
    """Runs epochs with one compiled program."""

    def __init__(self, network: GaborNetwork, data: Dataset, recipe: Recipe) -> None:
        self.network, self.data, self.recipe = network, data, recipe
        self.batch = min(recipe.batch_size, len(data.labels))
        self.steps = ceil_div(len(data.labels), self.batch)
        batch_bytes = self.batch * int(np.prod(network.input_shape))
        self.block = ceil_div(self.steps, ceil_div(self.steps * batch_bytes, BLOCK_BYTES))
        self.compiled, self.steps_in_call = Programs(), 2
        self.sharing = Sharing(self.batch)

    def _step(self, epoch: int) -> Step:
        recipe = self.recipe
        step = Step(
            seed=np.uint32(recipe.seed),
            lr=recipe.rate(epoch),
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            beta=recipe.beta,
            adversarial_eps=recipe.adversarial_eps,
            network=self.network,
            device=default_device(),
            mesh=self.sharing.mesh,
            augment=recipe.augment,
            adversarial_steps=recipe.adversarial_steps * recipe.adversarial,
        )
        return strongly_typed(step)

    def run(
        self, state: Progressing, epoch: int, progress: Progress | None
    ) -> tuple[Progressing, Any]:
        """The state after this epoch, and its mean loss and accuracy."""
        order = np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.data.labels))
        starts = range(0, self.steps, self.block)

        def load(first: int) -> tuple[np.ndarray, np.ndarray]:
            # The last batch is filled from the start of the order, so that all have one shape.
            places = np.arange(first * self.batch, (first + self.block) * self.batch)
            rows = order.take(places.reshape(self.block, -1)[:, self.sharing.own], mode="wrap")
            images, labels, _ = self.data.take(rows.ravel()).loaded()
            return images.reshape(self.block, -1, *images.shape[1:]), labels.reshape(self.block, -1)

        step, rows = self._step(epoch), []
        for first, block in zip(starts, map_in_order(load, starts, 1), strict=True):
            arrays, count = self.sharing.block(block), min(self.block, self.steps - first)
            figures, done = np.zeros((self.block, 2), np.float32), 0
            while done < count:
                end = min(count, done + self.steps_in_call)
                arguments = step, state, *arrays, figures, done, end
                program = self.compiled.find(take_steps, *arguments)
                started = time.perf_counter()
                state, figures = program(*arguments)
                figures = np.asarray(figures)
                seconds = (time.perf_counter() - started) / (end - done)
                _check_loss(figures[:, 0], epoch)
                done, self.steps_in_call = end, max(1, int(CALL_SECONDS / seconds))
                if self.sharing.is_cluster:  # the hosts' clocks differ, and their calls must not
                    self.steps_in_call = CLUSTER_STEPS_IN_CALL
                if progress:
                    progress(epoch * self.steps + first + done, self.recipe.epochs * self.steps)
            rows.append(figures[:count])
        return state, np.concatenate(rows).mean(0, np.float64)


def train(
    start: GaborNetwork | Training,
    data: Dataset,
    valid: Dataset,
    recipe: Recipe = Recipe(),
    *,
    progress: Progress | None = None,
) -> Iterator[Training]:
    """Train with SGD, and yield the run after every epoch.

    An epoch depends only on the run before it and on the recipe, so going on from a yielded run
    gives the same bits as never stopping. A diverging loss raises `FloatingPointError`.

    The devices share each batch. After `jax.distributed.initialize` those are every host's, and
    every host must make the same call.

    Args:
        start: A network, to start from its first weights, or a run to go on from.
        data, valid: The images to train on, and those that each epoch is scored on.
        progress: Called with the steps done and to do.
    """
    run = start if isinstance(start, Training) else Training.start(start, recipe.seed)
    check_data("training", data, run.network)
    check_data("validation", valid, run.network)
    return _train(run, data, valid, recipe, progress)


def _train(
    run: Training, data: Dataset, valid: Dataset, recipe: Recipe, progress: Progress | None
) -> Iterator[Training]:
    epochs = Epochs(run.network, data, recipe)
    state = epochs.sharing.everywhere(run.state)
    epochs.sharing.check_agreement(repr((recipe, run.epochs, data.images.shape)), data.labels)
    for epoch in range(run.epochs, recipe.epochs):
        state, (loss, accuracy) = epochs.run(state, epoch, progress)
        weights, momentum, steps = epochs.sharing.here(state)
        valid_loss, valid_accuracy = score(run.network.classifier(weights), valid)
        _check_loss(valid_loss, epoch)
        row = Figures(
            recipe.rate(epoch), float(loss), valid_loss, 100 * float(accuracy), valid_accuracy
        )
        log, best = (*run.log, row), max(run.best_accuracy, valid_accuracy)
        run = Training(run.network, weights, momentum, epoch + 1, int(steps), log, best)
        yield run
