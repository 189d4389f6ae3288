"""One of the paper's networks: its weights, its Classifier, and its state dict both ways."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_choice, check_count, check_number, some
from jaxperturb.gabor.architectures import ARCHITECTURES, Design
from jaxperturb.gabor.builder import Builder, Entry
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.preprocessing import Preprocessing
from jaxperturb.ops.gabor import gabor_filters

MAX_FAMILIES, MAX_ORIENTATIONS, MAX_WEIGHTS = 256, 360, 2 * 10**9
Weights = dict[str, Any]


@dataclass(frozen=True)
class GaborNetwork:
    """A network of Pérez et al. Its weights are a separate dict, under the authors' names.

    Attributes:
        name: "lenet", "madry", "alexnet", "vgg16", "resnet18" or "wide-resnet".
        input_shape: (H, W, C).
        families: Those of G1, G2 and G3. 0 keeps a convolution.
        mean, std: The normalisation, one value or one for each channel.
        depth, widening, dropout: The wide ResNet's.
    """

    name: str
    input_shape: Sequence[int]
    classes: int
    families: Sequence[int] = ()
    orientations: int = 8
    mean: Any = 0.5
    std: Any = 0.25
    class_names: Sequence[str] | None = None
    depth: int = 28
    widening: int = 10
    dropout: float = 0.3

    def __post_init__(self) -> None:
        check_choice("The architecture", self.name, ARCHITECTURES)
        places = len(ARCHITECTURES[self.name].places)
        families = [check_count("families", f, 0, MAX_FAMILIES) for f in self.families]
        if any(families[places:]):
            raise ValueError(f"{self.name} has only {places} layers that can be Gabor layers.")
        if len(self.input_shape) != 3:
            raise ValueError(f"input_shape is (H, W, C), not {self.input_shape}.")
        check_count("classes", self.classes, 2, 10**6)
        check_count("orientations", self.orientations, 1, MAX_ORIENTATIONS)
        check_count("widening", self.widening, 1, 64)
        check_number("dropout", self.dropout, 0, 0.99)
        if check_count("depth", self.depth, 10, 1000) % 6 != 4:
            raise ValueError(f"A wide ResNet's depth is 6n + 4, not {self.depth}.")
        # Tuples, so that a network can be a static argument.
        tidy = {
            "input_shape": tuple(map(int, self.input_shape)),
            "families": (*families, 0, 0, 0)[:places],
            "class_names": self.class_names and tuple(self.class_names),
        }
        for name in ("mean", "std"):
            values = np.broadcast_to(np.ravel(getattr(self, name)), self.input_shape[2])
            tidy[name] = tuple(values.astype(np.float32).tolist())
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        if self.parameter_count > MAX_WEIGHTS:
            raise ValueError(f"This network would have {self.parameter_count:,} weights.")

    def built(self, *, training: bool) -> Builder:
        builder = Builder(self.input_shape, self.families, self.orientations, training)
        design = Design(self.classes, self.depth, self.widening, self.dropout)
        ARCHITECTURES[self.name].build(builder, design)
        return builder

    @cached_property
    def _layout(self) -> Builder:
        return self.built(training=False)

    def entries(self, *roles: str) -> dict[str, Entry]:
        return {key: entry for key, entry in self._layout.entries.items() if entry.role in roles}

    @property
    def parameter_count(self) -> int:
        return sum(prod(entry.shape) for entry in self.entries("parameter").values())

    @property
    def gabor_layers(self) -> list[str]:
        return [layer.name for layer in self._layout.layers if layer.kind == "GaborLayer"]

    def init(self, seed: int = 0) -> Weights:
        """First weights, from PyTorch's distributions."""
        random, entries = np.random.default_rng(seed), self.entries("parameter", "statistic")
        return {key: e.from_torch(e.draw(random, e.shape)) for key, e in entries.items()}

    def classifier(self, weights: Weights) -> Classifier:
        """The network in eval mode, for every method."""
        return Classifier(
            self._layout.graph(),
            jax.device_put(weights),
            input_shape=self.input_shape,
            mean=self.mean,
            std=self.std,
            class_names=self.class_names,
            preprocessing=Preprocessing(),
        )

    def filters(self, weights: Weights, layer: str) -> Array:
        """A Gabor layer's bank, as (families, orientations, k, k)."""
        parts = (
            weights[f"{layer}.{p}"] for p in ("Lambdas", "psis", "sigmas", "gammas_y", "alphas")
        )
        size = self._layout.entries[f"{layer}.x"].shape[-1]
        bank = gabor_filters(*parts, size=size, orientations=self.orientations)
        return bank.reshape(-1, self.orientations, size, size)

    def state_dict(self, weights: Weights, steps: int = 0) -> dict[str, np.ndarray]:
        """Every entry that the authors' network has, in its layout and order."""
        state = {
            key: np.float32(getattr(self, key)).reshape(1, -1, 1, 1) for key in ("mean", "std")
        }
        for key, entry in self._layout.entries.items():
            if entry.role == "constant":
                state[key] = np.array(entry.draw(np.random.default_rng(0), entry.shape))
            else:
                state[key] = (
                    np.array(steps) if entry.role == "counter" else entry.to_torch(weights[key])
                )
        return state

    def weights_from(self, state: Mapping[str, np.ndarray]) -> Weights:
        """The inverse of `state_dict`. A missing, surplus or misshapen entry is an error."""
        wanted, entries = self.entries("parameter", "statistic"), self._layout.entries
        missing = [key for key in wanted if key not in state]
        surplus = [key for key in state if key not in (*entries, "mean", "std")]
        if missing or surplus:
            raise ValueError(
                f"The weights do not fit {self.name}. Missing: {some(missing)}. "
                f"Surplus: {some(surplus)}."
            )
        for key in (key for key in entries if key in state):
            if state[key].shape != entries[key].shape:
                raise ValueError(
                    f"{key} is {state[key].shape}, but {self.name} on images of {self.input_shape} "
                    f"needs {entries[key].shape}. Was it trained at another input shape?"
                )
        for key, entry in self.entries("constant").items():
            expected = entry.draw(np.random.default_rng(0), entry.shape)
            if not np.allclose(state.get(key, expected), expected, atol=1e-2):
                raise ValueError(f"{key} is not the Gabor layer's usual grid.")
        return {key: entry.from_torch(state[key]) for key, entry in wanted.items()}


def _name_of(state: Mapping[str, Any]) -> str | None:
    """lenet has madry's head too, so it is asked first."""
    for name, architecture in ARCHITECTURES.items():
        first = architecture.places[0]
        has_first = f"{first}.weight" in state or f"{first}.Lambdas" in state
        if has_first and {"mean", "std", f"{architecture.head}.weight"} <= state.keys():
            return name
    return None


def is_network(state: Mapping[str, Any]) -> bool:
    return _name_of(state) is not None


def find_network(
    state: Mapping[str, np.ndarray], size: Sequence[int] = (), **known: Any
) -> GaborNetwork:
    """The network that a state dict belongs to. The keys do not tell the input's `size`."""
    if (name := _name_of(state)) is None:
        raise ValueError("The weights belong to none of the Gabor paper's networks.")
    places, head = ARCHITECTURES[name][1:]
    channels, (classes, width) = state["mean"].size, state[f"{head}.weight"].shape
    found: dict[str, Any] = {"mean": state["mean"], "std": state["std"]}
    found["families"] = [len(state.get(f"{place}.Lambdas", ())) for place in places]
    for place, families in zip(places, found["families"], strict=True):
        if families:
            found["orientations"] = len(state.get(f"{place}.alphas", ())) // families
    if name == "wide-resnet":
        blocks = {key.split(".")[1] for key in state if key.startswith("layer1.")}
        found |= {"depth": 6 * len(blocks) + 4, "widening": width // 64}
        found["dropout"] = 0.4 if found["depth"] == 16 else 0.3
    size = size[:2] or ((28, 28) if channels == 1 else (32, 32))
    return GaborNetwork(name, (*size, channels), classes, **found | known)
