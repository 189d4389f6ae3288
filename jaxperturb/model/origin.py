"""The link from a Classifier back to the network that it came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxperturb.checks import some
from jaxperturb.model.entries import Arrays, Weights

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier
    from jaxperturb.model.network import Network


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """What a Classifier needs, beyond its graph in eval mode, to be trained or to go to PyTorch.

    Attributes:
        export: Turns the model's weights into a state dict.
        network: Returns the model's `Network`. For a PyTorch module, that traces it in train mode.
        derived: Those of the model's weights that are not in the state dict, but were computed from
            it, as a weight-normalised kernel is.
    """

    export: Callable[[Weights], Arrays]
    network: Callable[[Classifier], Network]
    derived: Weights

    def state_dict(self, weights: Weights) -> Arrays:
        """Return the state dict that has the model's present `weights`."""
        changed = [
            name
            for name, old in self.derived.items()
            if weights[name] is not old and not np.array_equal(weights[name], old)
        ]
        if changed:
            raise ValueError(
                f"The weights {some(changed)} have been changed, but the module computes them from "
                "others, so no state dict has them. Train the model with `jaxperturb.train`."
            )
        return self.export(weights)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled Classifier leaves its origin behind, so that it opens without the module."""
        return NoneType, ()


def origin_of(model: Classifier) -> Origin:
    """Return the model's origin, or say why it has none."""
    if model.defender is not None:
        raise ValueError("The model is behind a defence. Pass the model itself.")
    if model.origin is None:
        raise ValueError(
            "This needs a model from `torch_bridge.convert`, `torch_bridge.load` or a training. A "
            "JAX function, a frozen form and a file from `save_model` have no train mode and no "
            "state dict, so convert the PyTorch module again."
        )
    return model.origin
