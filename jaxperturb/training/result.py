"""`Training`: the weights, the optimiser's state and the log, after some epochs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxperturb.gabor.network import GaborNetwork, Weights
from jaxperturb.model.classifier import Classifier
from jaxperturb.training.step import TrainState

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class EpochLog(NamedTuple):
    """One epoch's row of the log. Losses are mean cross-entropies, and accuracies are percent."""

    lr: float
    train_loss: float
    valid_loss: float
    train_accuracy: float
    valid_accuracy: float


@dataclass(frozen=True, repr=False)
class Training:
    """A training after some whole epochs, as `train` yields it. It holds all that resuming needs.

    Attributes:
        network: The `GaborNetwork` that is trained.
        weights: Its parameters and running statistics, by name.
        momentum: SGD's momentum buffer for each parameter.
        epochs: The number of epochs so far. The default is 0.
        steps: The number of SGD steps so far. The default is 0.
        log: A named tuple for each epoch, with `lr`, `train_loss`, `valid_loss`, and in percent
            `train_accuracy` and `valid_accuracy`. The default is empty.
        best_accuracy: The highest validation accuracy so far, in percent. The default is 0.

    Example:
        >>> import jaxperturb as jp
        >>> training = jp.Training.start(jp.GaborNetwork("lenet", (28, 28, 1), 10))
        >>> training
        Training(lenet, 0 epochs)
        >>> training.model.input_shape
        (28, 28, 1)
    """

    network: GaborNetwork
    weights: Weights
    momentum: Weights
    epochs: int = 0
    steps: int = 0
    log: tuple[EpochLog, ...] = ()
    best_accuracy: float = 0.0

    @classmethod
    def start(cls, network: GaborNetwork, seed: int = 0) -> "Training":
        """Return a training at epoch 0, with random weights from `seed` and no momentum."""
        weights = network.init(seed)
        momentum = {name: np.zeros_like(weights[name]) for name in network.entries("parameter")}
        return cls(network, weights, momentum)

    def __repr__(self) -> str:
        parts = [self.network.name, "1 epoch" if self.epochs == 1 else f"{self.epochs:,} epochs"]
        if self.log:
            last = self.log[-1]
            parts.append(f"train loss {last.train_loss:.3g}")
            parts.append(f"valid accuracy {last.valid_accuracy:.2f}%")
        return f"Training({', '.join(parts)})"

    @property
    def state(self) -> TrainState:
        """What the compiled step takes, on the default device."""
        return jax.device_put(TrainState(self.weights, self.momentum, np.int32(self.steps)))

    @property
    def model(self) -> Classifier:
        """The network with the current weights, in eval mode."""
        return self.network.classifier(self.weights)

    def plot(self) -> "Figure":
        """Draw the learning curves, as in the `training.png` of `jaxperturb train`.

        Returns:
            A Matplotlib figure, with the loss and the accuracy over the epochs, on the training
            and the validation images. It shows itself in a notebook, and `savefig` saves it.

        Example:
            >>> import jaxperturb as jp
            >>> training = jp.Training.start(jp.GaborNetwork("lenet", (28, 28, 1), 10))
            >>> [axes.get_ylabel() for axes in training.plot().axes]
            ['cross-entropy', 'accuracy, percent']
        """
        from jaxperturb.viz.plots import line_plots  # Matplotlib takes half a second to import

        columns = np.reshape(self.log, (-1, len(EpochLog._fields))).T
        _, train_loss, valid_loss, train_accuracy, valid_accuracy = columns
        panels = {
            "cross-entropy": {"train": train_loss, "valid": valid_loss},
            "accuracy, percent": {"train": train_accuracy, "valid": valid_accuracy},
        }
        # The log lacks the first epochs if it was resumed from a checkpoint that had none.
        epochs = np.arange(self.epochs - len(self.log), self.epochs) + 1
        return line_plots(epochs, "epoch", panels)
