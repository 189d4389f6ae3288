"""A network that can be trained: its graphs in both modes, and its state dict."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxperturb.model.classifier import Classifier
from jaxperturb.model.entries import Arrays, Entry, Role, Weights
from jaxperturb.model.graph import Graph
from jaxperturb.model.graph.structure import fold_weights
from jaxperturb.model.heads import TaskName
from jaxperturb.model.origin import Origin
from jaxperturb.model.preprocessing import Preprocessing


class BatchNorm(NamedTuple):
    """One call of a BatchNorm in train mode.

    Attributes:
        moments: The node that gives the batch's mean and variance.
        mean, variance: The names of the running statistics.
        momentum: As in PyTorch: the weight of the newest batch, or None for a plain average.
        counter: The name of the weight that counts the batches, if there is one.
    """

    moments: str
    mean: str
    variance: str
    momentum: float | None
    counter: str | None = None


class Modes(NamedTuple):
    """A network in eval mode and in train mode. Both graphs read the same weights."""

    evaluating: Graph
    training: Graph
    batch_norms: tuple[BatchNorm, ...]


class Network(ABC):
    """What `train` needs to know of a network. It holds no trained weights."""

    name: str
    input_shape: Sequence[int]
    classes: int
    mean: float | Sequence[float]
    std: float | Sequence[float]
    class_names: Sequence[str] | None

    @property
    @abstractmethod
    def modes(self) -> Modes:
        """The graphs."""

    @property
    @abstractmethod
    def all_entries(self) -> Mapping[str, Entry]:
        """The tensors of the state dict, in its order, by their names among the weights."""

    @abstractmethod
    def classifier(self, weights: Weights) -> Classifier:
        """Return the network with these weights, in eval mode, as a model for any method."""

    @abstractmethod
    def state_dict(self, weights: Weights, steps: int = 0) -> Arrays:
        """Convert the weights after so many `steps` to PyTorch's state dict."""

    @abstractmethod
    def weights_from(self, state: Mapping[str, np.ndarray]) -> Weights:
        """Convert a state dict to weights."""

    def entries(self, *roles: Role) -> dict[str, Entry]:
        """Describe the tensors of the state dict that have one of these roles, in its order."""
        return {name: entry for name, entry in self.all_entries.items() if entry.role in roles}

    @property
    def parameter_count(self) -> int:
        """The number of trained weights."""
        return sum(prod(entry.shape) for entry in self.entries("parameter").values())

    @property
    def gabor_layers(self) -> list[str]:
        """The names of the Gabor layers."""
        owners = (name.rpartition(".") for name in self.all_entries)
        return [layer for layer, _, tensor in owners if tensor == "gammas_y"]


@dataclass(frozen=True, eq=False, repr=False)
class ConvertedNetwork(Network):
    """A PyTorch module that has been traced in both modes. It is plain data, so it can be saved.

    Attributes:
        name: The name of the module's class.
        graphs: Its graphs. They compute even those values that depend on weights alone.
        tensors: The tensors of its state dict, by their names among the weights.
        keys: The name for each key of the state dict. Tied weights have one name for two keys.
        constants: The weights that are not in the state dict.
        mean, std, class_names, preprocessing, task: As in `Classifier`.
    """

    name: str
    graphs: Modes
    tensors: Mapping[str, Entry]
    keys: Mapping[str, str]
    constants: Weights
    mean: Sequence[float]
    std: Sequence[float]
    class_names: Sequence[str] | None
    preprocessing: Preprocessing
    task: TaskName

    def __repr__(self) -> str:
        return f"ConvertedNetwork({self.name!r}, input_shape={self.input_shape})"

    @cached_property
    def input_shape(self) -> Sequence[int]:  # type: ignore[override]
        return self.graphs.evaluating.input_shape

    @cached_property
    def classes(self) -> int:  # type: ignore[override]
        graph = self.graphs.evaluating
        return 2 if self.task == "binary" else graph.shapes[graph.output][0]

    @property
    def modes(self) -> Modes:
        return self.graphs

    @property
    def all_entries(self) -> Mapping[str, Entry]:
        return self.tensors

    def classifier(self, weights: Weights) -> Classifier:
        on_device: Mapping[str, Array] = jax.device_put(dict(weights))
        graph, folded = fold_weights(self.graphs.evaluating, on_device)
        origin = Origin(
            export=lambda changed: self.state_dict({**on_device, **changed}),
            network=lambda model: self,
            derived={name: array for name, array in folded.items() if name not in self.tensors},
        )
        model = Classifier(
            graph,
            folded,
            input_shape=self.input_shape,
            mean=self.mean,
            std=self.std,
            class_names=self.class_names,
            preprocessing=self.preprocessing,
            task=self.task,
        )
        return model.with_origin(origin)

    def state_dict(self, weights: Weights, steps: int = 0) -> Arrays:
        return {key: self.tensors[name].to_torch(weights[name]) for key, name in self.keys.items()}

    def weights_from(self, state: Mapping[str, np.ndarray]) -> Weights:
        read = {name: self.tensors[name].from_torch(state[key]) for key, name in self.keys.items()}
        return {**self.constants, **read}
