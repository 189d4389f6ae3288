"""The training loop on the host: shuffling, the schedule, validation and divergence."""

import time
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import jax
import numpy as np
from jax import Array

from jaxperturb.engine.fixed_steps import strongly_typed
from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.io.datasets import Dataset
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.precision import resolve_precision
from jaxperturb.ops.backend import default_device
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.compilation import Program, compile_for
from jaxperturb.runtime.devices import MEGABYTE
from jaxperturb.runtime.threads import map_in_order
from jaxperturb.training.evaluation import robust_accuracy, score
from jaxperturb.training.optimizers import (
    Hyperparameters,
    check_same_optimizer,
    flatten_state,
    make_optimizer,
)
from jaxperturb.training.result import EpochLog, Training
from jaxperturb.training.settings import Recipe
from jaxperturb.training.sharding import DataParallel
from jaxperturb.training.step import StepSettings, Structure, TrainState, take_steps
from jaxperturb.types import Progress

# Batches go to the device in blocks of about this size, so memory does not grow with the data.
_BLOCK_BYTES = 32 * MEGABYTE
# XLA pages in its scratch memory on every call, so each call takes steps for about this long.
_SECONDS_PER_CALL = 10.0
# The hosts of a cluster must make the same calls, so they cannot go by their own clocks.
_CLUSTER_STEPS_PER_CALL = 32
# No healthy network's cross-entropy comes near this.
_DIVERGED_LOSS = 1e4


def check_data(name: str, data: Dataset, model: Classifier) -> None:
    """Check that a data set fits the model. `name`, such as "test", is for the messages."""
    classes, is_multilabel = model.class_count(), model.head().task == "multilabel"
    if is_multilabel and data.labels.shape[1:] != (classes,):
        raise ValueError(
            f"The model is multi-label, so each of the {name} labels is a row of {classes} values, "
            "with 1 for on and 0 for off."
        )
    data.check(name, rows=is_multilabel)
    if data.images.shape[1:] != model.input_shape:
        raise ValueError(f"The {name} images are {data.images.shape[1:]}, not {model.input_shape}.")
    if not is_multilabel and data.labels.max() >= classes:
        raise ValueError(f"The {name} labels reach {data.labels.max()}, with {classes} classes.")


def _structure_of(training: Training) -> Structure:
    network, model = training.network, training.model
    return Structure(
        network.modes,
        parameters=tuple(network.entries("parameter")),
        sigmas=tuple(f"{layer}.sigmas" for layer in network.gabor_layers),
        mean=model.mean,
        std=model.std,
        task=model.head().task,
    )


def _check_not_diverged(losses: float | np.ndarray, epoch: int) -> None:
    if not np.all(losses < _DIVERGED_LOSS):  # NaN fails this too
        raise FloatingPointError(
            f"Training diverged in epoch {epoch + 1}: the loss reached {np.max(losses):.3g}. Lower "
            "the learning rate, or the regulariser's weight."
        )


class Epochs:
    """Runs the epochs of one training, all with the same compiled program.

    An epoch is cut into blocks of batches. A thread loads the next block while the devices train
    on the current one, in as few calls as still let the host report progress.
    """

    def __init__(self, start: Training, data: Dataset, recipe: Recipe) -> None:
        self._network = network = start.network
        self._structure = _structure_of(start)
        self._data = data
        self._recipe = recipe
        self._batch_size = min(recipe.batch_size, len(data.labels))
        self._steps_per_epoch = ceil_div(len(data.labels), self._batch_size)
        epoch_bytes = self._steps_per_epoch * self._batch_size * prod(network.input_shape)
        self._steps_per_block = ceil_div(self._steps_per_epoch, ceil_div(epoch_bytes, _BLOCK_BYTES))
        self._steps_per_call = 2  # until a call has been timed
        self._program: Program | None = None
        self.devices = DataParallel(self._batch_size)

    def step_settings(self, epoch: int) -> StepSettings:
        recipe = self._recipe
        step = StepSettings(
            seed=np.uint32(recipe.seed),
            numbers=Hyperparameters(
                float(recipe.learning_rate(epoch)), recipe.momentum, recipe.weight_decay
            ),
            optimizer=recipe.optimizer,
            warmup_steps=float(recipe.adversarial_warmup * self._steps_per_epoch),
            trades=recipe.trades or None,
            beta=recipe.beta,
            adversarial_eps=recipe.adversarial_eps,
            network=self._structure,
            device=default_device(),
            precision=resolve_precision(None, default_device()),
            mesh=self.devices.mesh,
            augment=recipe.augment,
            adversarial_steps=recipe.adversarial_steps if recipe.adversarial else 0,
        )
        return strongly_typed(step)

    def _load_block(self, order: np.ndarray, first_step: int) -> tuple[np.ndarray, np.ndarray]:
        """Read this host's images and labels for a block, as (batches, images, ...) arrays."""
        steps, size = self._steps_per_block, self._batch_size
        positions = np.arange(first_step * size, (first_step + steps) * size).reshape(steps, size)
        # The last batch is filled from the start of the order, so that all have one shape.
        rows = order.take(positions[:, self.devices.local_rows], mode="wrap")
        block = self._data.take(rows.ravel()).loaded()
        images = block.images.reshape(steps, -1, *self._network.input_shape)
        return images, block.labels.reshape(steps, -1, *block.labels.shape[1:])

    def _take_steps(
        self,
        step: StepSettings,
        state: TrainState,
        block: tuple[Array, Array],
        metrics: np.ndarray,
        start: int,
        end: int,
    ) -> tuple[TrainState, np.ndarray]:
        """Call `take_steps`, and choose the length of the next call from how long this one took."""
        arguments = step, state, *block, metrics, start, end
        program = self._program = self._program or compile_for(take_steps, *arguments)
        started = time.perf_counter()
        state, metrics = program(*arguments)
        metrics = np.asarray(metrics)  # waits for the device
        seconds_per_step = (time.perf_counter() - started) / (end - start)
        if self.devices.is_cluster:
            self._steps_per_call = _CLUSTER_STEPS_PER_CALL
        else:
            self._steps_per_call = max(1, int(_SECONDS_PER_CALL / seconds_per_step))
        return state, metrics

    def run(
        self, state: TrainState, epoch: int, progress: Progress | None
    ) -> tuple[TrainState, np.ndarray]:
        """Run one zero-based epoch. Returns the new state, and the mean loss and accuracy."""
        order = np.random.default_rng([self._recipe.seed, epoch]).permutation(
            len(self._data.labels)
        )
        first_steps = range(0, self._steps_per_epoch, self._steps_per_block)
        blocks = map_in_order(lambda first: self._load_block(order, first), first_steps, 1)
        step = self.step_settings(epoch)
        total_steps = self._recipe.epochs * self._steps_per_epoch
        epoch_metrics = []
        for first_step, host_block in zip(first_steps, blocks, strict=True):
            block = self.devices.put_block(host_block)
            step_count = min(self._steps_per_block, self._steps_per_epoch - first_step)
            metrics = np.zeros((self._steps_per_block, 2), np.float32)
            done = 0
            while done < step_count:
                end = min(step_count, done + self._steps_per_call)
                state, metrics = self._take_steps(step, state, block, metrics, done, end)
                _check_not_diverged(metrics[:, 0], epoch)
                done = end
                if progress:
                    progress(epoch * self._steps_per_epoch + first_step + done, total_steps)
            epoch_metrics.append(metrics[:step_count])
        return state, np.concatenate(epoch_metrics).mean(0, np.float64)


def train(
    start: GaborNetwork | Classifier | Training,
    data: Dataset,
    valid: Dataset,
    recipe: Recipe = Recipe(),
    *,
    progress: Progress | None = None,
) -> Iterator[Training]:
    """Train a network, one epoch for each item that is taken from the result.

    An epoch depends only on the `Training` before it and on the recipe, so resuming from one gives
    the same bits as never stopping, on a CPU. A loss that diverges raises `FloatingPointError`.

    Each batch is split over the devices. After `jax.distributed.initialize` those are the devices
    of all hosts, and every host must make the same call.

    Args:
        start: A converted model, to train from its weights as PyTorch would in train mode. Or a
            `GaborNetwork`, to train from random weights. Or a `Training` to resume.
        data: The images to train on, which must have the network's `input_shape`. For a multi-label
            model, each label is a row of 1 and 0.
        valid: The images on which each epoch's model is scored.
        recipe: The hyperparameters. The default, `Recipe()`, has those of the Gabor paper's script.
        progress: Called with the steps that are done, and the steps in all. The default is None.

    Returns:
        An iterator with a `Training` after every epoch. Nothing is trained until you iterate. The
        last one's `best.model` is the model of the best epoch.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> labels = np.arange(16) % 2  # black images and white ones
        >>> data = jp.Dataset(np.ones((16, 16, 16, 1)) * labels[:, None, None, None], labels)
        >>> network = jp.GaborNetwork("lenet", (16, 16, 1), classes=2)
        >>> *_, training = jp.train(network, data, data, jp.Recipe(epochs=5, batch_size=4))
        >>> training.epochs, training.log[-1].valid_accuracy
        (5, 100.0)
    """
    training = start if isinstance(start, Training) else Training.start(start, recipe.seed)
    # The checks are outside the generator, so that they run at the call.
    model = training.model
    check_data("training", data, model)
    check_data("validation", valid, model)
    return _train(_ready_for(training, recipe), data, valid, recipe, progress)


def _ready_for(training: Training, recipe: Recipe) -> Training:
    """Give a new training the state of the recipe's optimiser, and check that of a resumed one."""
    optimizer = make_optimizer(recipe.optimizer, Hyperparameters(recipe.lr, recipe.momentum, 0))
    parameters = {name: training.weights[name] for name in training.network.entries("parameter")}
    new = jax.jit(lambda values: flatten_state(recipe.optimizer, optimizer.init(values)))
    if training.epochs == 0 and training.optimizer_state is None and recipe.optimizer != "sgd":
        training = replace(training, momentum={}, optimizer_state=new(parameters))
    check_same_optimizer(training.state.optimizer, jax.eval_shape(new, parameters))
    if training.log and recipe.adversarial != bool(training.robust_accuracies):
        # Accuracies with and without an attack cannot be compared.
        training = replace(training, best_accuracy=0.0, robust_accuracies=())
    return training


def _after_epoch(
    before: Training, state: TrainState, metrics: np.ndarray, valid: Dataset, recipe: Recipe
) -> Training:
    """Score the new state on the validation images, and add the epoch to the log."""
    model = before.network.classifier(state.weights)
    valid_loss, valid_accuracy = score(model, valid)
    _check_not_diverged(valid_loss, before.epochs)
    train_loss, train_accuracy = map(float, metrics)
    lr = recipe.learning_rate(before.epochs)
    row = EpochLog(lr, train_loss, valid_loss, 100 * train_accuracy, valid_accuracy)
    robust = (robust_accuracy(model, valid, recipe),) if recipe.adversarial else ()
    is_sgd = recipe.optimizer == "sgd"
    after = Training(
        before.network,
        state.weights,
        state.optimizer if is_sgd else {},
        epochs=before.epochs + 1,
        steps=int(state.steps),
        log=(*before.log, row),
        best_accuracy=max(before.best_accuracy, robust[0] if robust else valid_accuracy),
        optimizer_state=None if is_sgd else state.optimizer,
        robust_accuracies=(*before.robust_accuracies, *robust),
    )
    if after.is_best:
        return after
    return replace(after, earlier_best=before if before.is_best else before.earlier_best)


def _train(
    training: Training, data: Dataset, valid: Dataset, recipe: Recipe, progress: Progress | None
) -> Iterator[Training]:
    epochs = Epochs(training, data, recipe)
    state = epochs.devices.replicate(training.state)
    settings = repr((recipe.as_dict(), training.epochs, data.images.shape))
    epochs.devices.check_hosts_agree(settings, data.labels)
    for epoch in range(training.epochs, recipe.epochs):
        state, metrics = epochs.run(state, epoch, progress)
        training = _after_epoch(training, epochs.devices.unreplicate(state), metrics, valid, recipe)
        yield training
