"""What a converted model remembers of its module, to be trained and to give its weights back."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.model.entries import Arrays, Entry, Weights
from jaxperturb.model.inputs import check_model
from jaxperturb.model.network import ConvertedNetwork, Network
from jaxperturb.model.origin import Origin, origin_of
from torch_bridge.conversion.modules import ScoresModule, named_tensors
from torch_bridge.conversion.train_mode import trace_for_training
from torch_bridge.errors import ConversionError


def _state_tensors(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {key: tensor for key, tensor in state.items() if isinstance(tensor, Tensor)}


def _shapes(state: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state.items()}


def module_origin(
    module: nn.Module, scores: ScoresModule, entries: Mapping[str, Entry], weights: Weights
) -> Origin:
    """Link a conversion to its `module`, which `scores` wraps.

    `entries` are the builder's. A tensor of the state dict that is not whole among the `weights`,
    such as a BatchNorm's counter, is copied now.
    """
    state = _state_tensors(module)
    shapes = _shapes(state)
    whole = {
        id(tensor): name
        for name, tensor in named_tensors(scores.module).items()
        if name in weights and name in entries
    }
    names = {key: whole[id(tensor)] for key, tensor in state.items() if id(tensor) in whole}
    copies = {key: state[key].detach().to("cpu", copy=True) for key in state if key not in names}

    def export(weights: Weights) -> Arrays:
        arrays = {}
        for key, shape in shapes.items():
            if key in names:
                arrays[key] = entries[names[key]].to_torch(weights[names[key]]).reshape(shape)
            else:
                copy = copies[key]
                arrays[key] = (copy.float() if copy.is_floating_point() else copy).numpy().copy()
        return arrays

    def network(model: Classifier) -> Network:
        state = _state_tensors(module)
        if _shapes(state) != shapes:
            raise ConversionError("The module's layers have changed since. Convert it again.")
        task = model.head().task
        traced = trace_for_training(scores, tuple(model.input_shape or ()), task)
        return ConvertedNetwork(
            type(scores.module).__name__,
            traced.modes,
            *traced.describe(state),
            traced.constants,
            model.mean,
            model.std,
            model.class_names,
            model.preprocessing,
            task,
        )

    derived = {name: array for name, array in weights.items() if name not in names.values()}
    return Origin(export, network, derived)


def state_dict(model: Classifier) -> dict[str, Tensor]:
    """Return a model's weights as the state dict of the PyTorch module that it came from.

    Args:
        model: A Classifier from `convert` or `load`, or the `model` of a `Training`.

    Returns:
        What the module's `load_state_dict` takes, with BatchNorm's running statistics. The tensors
        are copies on the CPU, and floats are float32.

    Example:
        >>> import numpy as np, torch, jaxperturb as jp, torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
        >>> data = jp.Dataset(np.eye(4).reshape(4, 2, 2, 1), np.array([0, 0, 1, 1]))
        >>> *_, training = jp.train(tb.convert(module, (2, 2, 1)), data, data, jp.Recipe(epochs=2))
        >>> module.load_state_dict(tb.state_dict(training.model))
        <All keys matched successfully>
    """
    check_model(model)
    arrays = origin_of(model).state_dict(model.weights)
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
