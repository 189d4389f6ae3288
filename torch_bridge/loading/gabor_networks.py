"""The Gabor paper's networks as PyTorch modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, GaborNetwork
from jaxperturb.gabor.network import find_network
from jaxperturb.model.entries import Weights
from torch_bridge.loading.source import Source
from torch_bridge.reference.networks import network as reference_network


def to_module(network: GaborNetwork, weights: Weights) -> nn.Module:
    """Build the PyTorch reference of a network with these weights. It takes pixels in [0, 1]."""
    options = {}
    if network.name == "wide-resnet":
        options = {"depth": network.depth, "widening": network.widening, "dropout": network.dropout}
    # Building a module draws initial weights, which must not advance the user's random state.
    with torch.random.fork_rng(devices=[]):
        module = reference_network(
            network.name,
            network.input_shape,
            network.classes,
            network.families,
            network.orientations,
            **options,
        )
    module.load_state_dict(
        {key: torch.from_numpy(array) for key, array in network.state_dict(weights).items()}
    )
    return module


@dataclass(frozen=True)
class _GaborSource(Source):
    """A Source whose module is one of the paper's networks."""

    def classifier(self) -> Classifier:
        """Build the Classifier from the weights. A trace would lose the Gabor layer's kernels."""
        state = {
            key: tensor.cpu().float().numpy() for key, tensor in self.module.state_dict().items()
        }
        network = find_network(
            state, self.input_shape, mean=self.mean, std=self.std, class_names=self.class_names
        )
        model = network.classifier(network.weights_from(state))
        return model.with_task(self.task, self.tolerance) if self.task else model


def network_source(network: GaborNetwork, state: Mapping[str, np.ndarray]) -> Source:
    """Return the network with this state dict as a Source."""
    # A Source's module takes normalised images, so the network's own normalisation is turned off.
    module = to_module(replace(network, mean=0, std=1), network.weights_from(state))
    return _GaborSource(
        module, tuple(network.input_shape), network.mean, network.std, network.class_names
    )
