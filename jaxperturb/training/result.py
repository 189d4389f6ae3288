"""`Training`: the weights, the optimiser's state and the log, after some epochs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.entries import Weights
from jaxperturb.model.inputs import check_model
from jaxperturb.model.network import Network
from jaxperturb.model.origin import origin_of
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
        network: The `GaborNetwork` or the converted module that is trained.
        weights: Its parameters and running statistics, by name.
        momentum: SGD's momentum buffer for each parameter. It is empty with another optimiser.
        epochs: The number of epochs so far. The default is 0.
        steps: The number of steps so far. The default is 0.
        log: A named tuple for each epoch, with `lr`, `train_loss`, `valid_loss`, and in percent
            `train_accuracy` and `valid_accuracy`. The default is empty.
        best_accuracy: The highest validation accuracy so far, in percent, and under attack in
            adversarial training. The default is 0.
        optimizer_state: The arrays of another optimiser than SGD, by name. The default is None.
        robust_accuracies: For each of the latest epochs that were adversarial, the percentage of
            up to 1,000 validation images that stay right under the recipe's PGD. The default is
            empty.
        earlier_best: The best epoch's Training, if that is an earlier one. See `best`. The default
            is None.

    Example:
        >>> import jaxperturb as jp
        >>> training = jp.Training.start(jp.GaborNetwork("lenet", (28, 28, 1), 10))
        >>> training
        Training(lenet, 0 epochs)
        >>> training.model.input_shape
        (28, 28, 1)
    """

    network: Network
    weights: Weights
    momentum: Weights
    epochs: int = 0
    steps: int = 0
    log: tuple[EpochLog, ...] = ()
    best_accuracy: float = 0.0
    optimizer_state: Weights | None = None
    robust_accuracies: tuple[float, ...] = ()
    earlier_best: "Training | None" = field(default=None, compare=False)

    @classmethod
    def start(cls, network: GaborNetwork | Classifier, seed: int = 0) -> "Training":
        """Return a training at epoch 0, with no momentum.

        A `GaborNetwork` gets random weights from `seed`, and a converted model keeps its own.
        """
        trained: Network
        if isinstance(network, GaborNetwork):
            trained, weights = network, network.init(seed)
        else:
            trained, weights = _network_of(network)
        momentum = {name: np.zeros_like(weights[name]) for name in trained.entries("parameter")}
        return cls(trained, weights, momentum)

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
        memory = self.momentum if self.optimizer_state is None else self.optimizer_state
        return jax.device_put(TrainState(dict(self.weights), dict(memory), np.int32(self.steps)))

    @property
    def model(self) -> Classifier:
        """The network with the current weights, in eval mode."""
        return self.network.classifier(self.weights)

    @property
    def is_best(self) -> bool:
        """Whether no earlier epoch had a higher validation accuracy.

        In adversarial training, that is the accuracy under attack.
        """
        if self.robust_accuracies:
            return self.robust_accuracies[-1] >= self.best_accuracy
        return not self.log or self.log[-1].valid_accuracy >= self.best_accuracy

    @property
    def best(self) -> "Training":
        """The Training after the best epoch so far. Of equally good ones, it is the latest."""
        if self.is_best:
            return self
        if self.earlier_best is None:
            raise ValueError(
                "The best epoch came before the checkpoint that this training was loaded from, and "
                "a checkpoint holds one epoch. Load the best one's, such as model_best.pth.tar."
            )
        return self.earlier_best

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
        if self.robust_accuracies:
            missing = np.full(len(self.log) - len(self.robust_accuracies), np.nan)
            panels["accuracy, percent"]["valid, PGD"] = np.append(missing, self.robust_accuracies)
        # The log lacks the first epochs if it was resumed from a checkpoint that had none.
        epochs = np.arange(self.epochs - len(self.log), self.epochs) + 1
        return line_plots(epochs, "epoch", panels)


def _network_of(model: Classifier) -> tuple[Network, Weights]:
    """Return the network behind a converted model, and the model's weights as that takes them."""
    check_model(model)
    task = model.head().task if model.input_shape else None
    if task == "regression":
        raise ValueError("Training is for classifiers, and this model is a regression.")
    origin = origin_of(model)
    network = origin.network(model)
    weights = network.weights_from(origin.state_dict(model.weights))
    if network.classifier(weights).head().task != task:
        raise ValueError(f'The network was not made or trained for task="{task}".')
    if not network.entries("parameter"):
        raise ValueError("No parameter of the module requires a gradient, so none can be trained.")
    return network, weights
