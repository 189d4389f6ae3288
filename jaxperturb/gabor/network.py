"""A network of the Gabor paper: its weights, its Classifier, and its PyTorch state dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_choice, check_count, check_number, some
from jaxperturb.gabor.architectures import ARCHITECTURES, Hyperparameters
from jaxperturb.gabor.builder import Builder
from jaxperturb.gabor.filters import family_filters
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.entries import Entry, Weights
from jaxperturb.model.network import Modes, Network
from jaxperturb.model.origin import Origin
from jaxperturb.model.preprocessing import Preprocessing
from jaxperturb.types import GaborStart

MAX_FAMILIES = 256
MAX_ORIENTATIONS = 360
MAX_WEIGHTS = 2 * 10**9
# One value for all channels, or one for each.
PerChannel = float | Sequence[float]


@dataclass(frozen=True, repr=False)
class GaborNetwork(Network):
    """The description of a network from Pérez et al. (ECCV 2020), for `train`.

    It holds no weights. Those are a separate dict, with the keys of the authors' state dicts.

    Attributes:
        name: "lenet", "madry", "alexnet", "vgg16", "resnet18" or "wide-resnet".
        input_shape: (H, W, C) of one image.
        classes: The number of classes.
        families: For each of the first three convolutions (two in "lenet" and "madry"), the number
            of families of the Gabor layer that replaces it. 0 keeps the convolution, and the
            default, (), keeps them all.
        orientations: The number of angles in a family. The default is 8.
        mean: The network gets (pixels − mean) / std. One value, or one for each channel. The
            default is 0.5.
        std: One value, or one for each channel. The default is 0.25.
        class_names: One name for each class. The default, None, leaves them unnamed.
        depth: The wide ResNet's depth, of the form 6n + 4. The default is 28.
        widening: The wide ResNet's widening factor. The default is 10.
        dropout: The wide ResNet's dropout probability. The default is 0.3.
        start: "narrow", the default, starts the filters as slow waves in a narrow envelope.
            "published" draws λ, ψ, σ and γ from N(0, 1), as the authors do.

    Example:
        >>> import jaxperturb as jp
        >>> network = jp.GaborNetwork("lenet", (28, 28, 1), 10, families=[2])
        >>> network
        GaborNetwork('lenet', input_shape=(28, 28, 1), classes=10, families=(2, 0))
        >>> network.gabor_layers
        ['conv1']
        >>> network.classifier(network.init(seed=0)).class_count()
        10
    """

    name: str
    input_shape: Sequence[int]
    classes: int
    families: Sequence[int] = ()
    orientations: int = 8
    mean: PerChannel = 0.5
    std: PerChannel = 0.25
    class_names: Sequence[str] | None = None
    depth: int = 28
    widening: int = 10
    dropout: float = 0.3
    start: GaborStart = field(default="narrow", compare=False)

    def __post_init__(self) -> None:
        check_choice("The architecture", self.name, ARCHITECTURES)
        replaceable = len(ARCHITECTURES[self.name].replaceable)
        families = [check_count("families", count, 0, MAX_FAMILIES) for count in self.families]
        if any(families[replaceable:]):
            raise ValueError(f"{self.name} has only {replaceable} layers that can be Gabor layers.")
        if len(self.input_shape) != 3:
            raise ValueError(f"input_shape is (H, W, C), not {self.input_shape}.")
        check_choice("start", self.start, get_args(GaborStart))
        check_count("classes", self.classes, 2, 10**6)
        check_count("orientations", self.orientations, 1, MAX_ORIENTATIONS)
        check_count("widening", self.widening, 1, 64)
        check_number("dropout", self.dropout, 0, 0.99)
        if check_count("depth", self.depth, 10, 1000) % 6 != 4:
            raise ValueError(f"A wide ResNet's depth is 6n + 4, not {self.depth}.")

        # Tuples make a network hashable, so that it can be a static argument of `jit`.
        as_tuples = {
            "input_shape": tuple(map(int, self.input_shape)),
            "families": (*families, 0, 0, 0)[:replaceable],
            "class_names": None if self.class_names is None else tuple(self.class_names),
            "mean": _per_channel(self.mean, self.input_shape[2]),
            "std": _per_channel(self.std, self.input_shape[2]),
        }
        for name, value in as_tuples.items():
            object.__setattr__(self, name, value)
        if self.parameter_count > MAX_WEIGHTS:
            raise ValueError(f"This network would have {self.parameter_count:,} weights.")

    def __repr__(self) -> str:
        return (
            f"GaborNetwork({self.name!r}, input_shape={self.input_shape}, classes={self.classes}, "
            f"families={self.families})"
        )

    def build(self, *, training: bool) -> Builder:
        """Build the network's graph, in train mode or in eval mode."""
        builder = Builder(self.input_shape, self.families, self.orientations, self.start, training)
        hyperparameters = Hyperparameters(self.classes, self.depth, self.widening, self.dropout)
        ARCHITECTURES[self.name].build(builder, hyperparameters)
        return builder

    @cached_property
    def _eval_mode(self) -> Builder:
        return self.build(training=False)

    @cached_property
    def modes(self) -> Modes:
        training = self.build(training=True)
        return Modes(self._eval_mode.graph(), training.graph(), tuple(training.batch_norms))

    @property
    def all_entries(self) -> Mapping[str, Entry]:
        return self._eval_mode.entries

    def _initial(self, key: str, random: np.random.Generator) -> np.ndarray:
        return np.array(self._eval_mode.initializers[key](random, self.all_entries[key].shape))

    def _grid(self, key: str) -> np.ndarray:
        """Return a Gabor layer's constant, which does not depend on the generator."""
        return self._initial(key, np.random.default_rng(0))

    def init(self, seed: int = 0) -> Weights:
        """Draw initial weights, from the same distributions as PyTorch."""
        random = np.random.default_rng(seed)
        return {
            key: entry.from_torch(self._initial(key, random))
            for key, entry in self.entries("parameter", "statistic").items()
        }

    def classifier(self, weights: Weights) -> Classifier:
        """Return the network with these weights, in eval mode, as a model for any method."""
        model = Classifier(
            self._eval_mode.graph(),
            jax.device_put(weights),
            input_shape=self.input_shape,
            mean=self.mean,
            std=self.std,
            class_names=self.class_names,
            preprocessing=Preprocessing(),
        )
        return model.with_origin(Origin(self.state_dict, lambda model: self, derived={}))

    def filters(self, weights: Weights, layer: str) -> Array:
        """Compute the filters of the named Gabor layer, as (families, orientations, size, size)."""
        return family_filters(self, weights, layer)

    def state_dict(self, weights: Weights, steps: int = 0) -> dict[str, np.ndarray]:
        """Convert weights to the authors' state dict, with its layout, order and constants.

        `steps` becomes each BatchNorm's `num_batches_tracked`.
        """
        state = {
            "mean": np.array(self.mean, np.float32).reshape(1, -1, 1, 1),
            "std": np.array(self.std, np.float32).reshape(1, -1, 1, 1),
        }
        for key, entry in self._eval_mode.entries.items():
            if entry.role == "constant":
                state[key] = self._grid(key)
            elif entry.role == "counter":
                state[key] = np.array(steps)
            else:
                state[key] = entry.to_torch(weights[key])
        return state

    def weights_from(self, state: Mapping[str, np.ndarray]) -> Weights:
        """Convert a state dict to weights. A missing, surplus or misshapen entry is an error."""
        entries = self._eval_mode.entries
        required = self.entries("parameter", "statistic")
        missing = [key for key in required if key not in state]
        surplus = [key for key in state if key not in (*entries, "mean", "std")]
        if missing or surplus:
            raise ValueError(
                f"The weights do not fit {self.name}. Missing: {some(missing)}. "
                f"Surplus: {some(surplus)}."
            )
        for key, entry in entries.items():
            if key in state and state[key].shape != entry.shape:
                raise ValueError(
                    f"{key} is {state[key].shape}, but {self.name} on images of {self.input_shape} "
                    f"needs {entry.shape}. Was it trained at another input shape?"
                )
        for key in self.entries("constant"):
            if key in state and not np.allclose(state[key], self._grid(key), atol=1e-2):
                raise ValueError(f"{key} is not the Gabor layer's usual grid.")
        return {key: entry.from_torch(state[key]) for key, entry in required.items()}


def _per_channel(values: PerChannel, channels: int) -> tuple[float, ...]:
    """Return a value for each channel, rounded to float32 as a checkpoint stores it."""
    return tuple(np.broadcast_to(np.ravel(values), channels).astype(np.float32).tolist())


def _architecture_name(state: Mapping[str, object]) -> str | None:
    """Recognise an architecture by its first and last layers' keys."""
    # lenet has all the keys that madry is recognised by, so it comes first in ARCHITECTURES.
    for name, architecture in ARCHITECTURES.items():
        first_layer = architecture.replaceable[0]
        has_first_layer = f"{first_layer}.weight" in state or f"{first_layer}.Lambdas" in state
        other_keys = {"mean", "std", f"{architecture.last_layer}.weight"}
        if has_first_layer and other_keys <= state.keys():
            return name
    return None


def is_network(state: Mapping[str, object]) -> bool:
    """Return whether a state dict has the keys of one of the paper's networks."""
    return _architecture_name(state) is not None


def find_network(
    state: Mapping[str, np.ndarray], size: Sequence[int] = (), **overrides: object
) -> GaborNetwork:
    """Work out which network a state dict belongs to, from its keys and shapes.

    Args:
        state: The state dict.
        size: The images' (H, W), which a state dict does not tell. By default it is 28×28 for grey
            images and 32×32 for others.
        overrides: Fields of `GaborNetwork` that the caller knows.
    """
    name = _architecture_name(state)
    if name is None:
        raise ValueError("The weights belong to none of the Gabor paper's networks.")
    architecture = ARCHITECTURES[name]
    classes, features = state[f"{architecture.last_layer}.weight"].shape
    families = [len(state.get(f"{layer}.Lambdas", ())) for layer in architecture.replaceable]
    fields: dict[str, Any] = {"mean": state["mean"], "std": state["std"], "families": families}
    for layer, count in zip(architecture.replaceable, families, strict=True):
        if count:
            fields["orientations"] = len(state.get(f"{layer}.alphas", ())) // count
    if name == "wide-resnet":
        blocks = {key.split(".")[1] for key in state if key.startswith("layer1.")}
        fields["depth"] = 6 * len(blocks) + 4
        fields["widening"] = features // 64
        # Dropout has no weights, so this is what the authors use at each depth.
        fields["dropout"] = 0.4 if fields["depth"] == 16 else 0.3
    channels = state["mean"].size
    usual_size = (28, 28) if channels == 1 else (32, 32)
    input_shape = (*(size[:2] or usual_size), channels)
    fields.update(overrides)
    return GaborNetwork(name, input_shape, classes, **fields)
