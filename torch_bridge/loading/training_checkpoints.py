"""Reading and writing checkpoints of a training, in the format of the Gabor paper's script."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor

from jaxperturb import GaborNetwork, Recipe, Training
from jaxperturb.gabor.network import find_network, is_network
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.io.models import describe_network, read_network
from jaxperturb.model.entries import Weights
from jaxperturb.model.network import ConvertedNetwork, Network
from jaxperturb.training.result import EpochLog
from jaxperturb.types import Json
from torch_bridge.loading.checkpoints import read_checkpoint
from torch_bridge.loading.gabor_networks import network_source
from torch_bridge.loading.source import NoModuleError, Request, Source
from torch_bridge.loading.state_dicts import state_dict_of
from torch_bridge.tensors import to_jax, to_tensor

CHECKPOINT_FORMAT = 2
# What we add to the authors' format is JSON text under this key, which their script never reads.
_METADATA_KEY = "jaxperturb"
# Further arrays are lists of (name, tensor) under this key, so no one takes them for a state dict.
_ARRAYS_KEY = "jaxperturb_arrays"
# The content of a file: a bare state dict, or one with the epoch, the optimiser's state and more.
Checkpoint: TypeAlias = Mapping[str, Any]


def _to_arrays(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Convert a state dict to NumPy, and drop the prefix that `nn.DataParallel` adds."""
    return {
        key.removeprefix("module."): tensor.detach().cpu().float().numpy()
        for key, tensor in state.items()
    }


def _to_tensors(state: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in state.items()}


def _to_pairs(arrays: Weights) -> list[tuple[str, Tensor]]:
    return [(name, to_tensor(array).cpu()) for name, array in arrays.items()]


def _stored_arrays(checkpoint: Checkpoint, group: str) -> Weights | None:
    pairs = checkpoint.get(_ARRAYS_KEY, {}).get(group)
    return None if pairs is None else {name: to_jax(tensor) for name, tensor in pairs}


def holds_network(content: object) -> TypeGuard[Checkpoint]:
    """Return whether a file's content is our checkpoint, or has one of the paper's networks."""
    if not isinstance(content, Mapping):
        return False
    if _METADATA_KEY in content:
        return True
    state = content.get("state_dict", content)
    if not isinstance(state, Mapping):
        return False
    return is_network({str(key).removeprefix("module."): value for key, value in state.items()})


def _read_metadata(checkpoint: Checkpoint, path: Path) -> dict[str, Json]:
    """Return what `save_checkpoint` adds to the authors' format. Their own files have none."""
    metadata = json.loads(checkpoint.get(_METADATA_KEY, "{}"))
    if metadata.get("format", 0) > CHECKPOINT_FORMAT:
        raise ValueError(
            f"{path} has checkpoint format {metadata['format']}, and this jaxperturb reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade it."
        )
    return metadata


def _read_network(
    checkpoint: Checkpoint, path: Path, image_size: Sequence[int] = ()
) -> tuple[Network, dict[str, np.ndarray]]:
    """Return the network and its state dict. An `image_size` overrides the one in the file."""
    metadata = _read_metadata(checkpoint, path)
    if "converted" in metadata:
        network = read_network(metadata["converted"], _stored_arrays(checkpoint, "constants") or {})
        return network, {key: tensor.numpy() for key, tensor in checkpoint["state_dict"].items()}
    state = _to_arrays(state_dict_of(checkpoint, path))
    image_size = image_size or metadata.get("size", ())
    return find_network(state, image_size, **metadata.get("network", {})), state


def _read_momentum(
    checkpoint: Checkpoint, path: Path, network: Network, state: Mapping[str, np.ndarray]
) -> Weights:
    """Return the momentum of each parameter for which the file has one from PyTorch's SGD."""
    optimizer = checkpoint.get("optimizer")
    if not optimizer:
        return {}
    parameters = network.entries("parameter")
    # PyTorch numbers the parameters in the order of the state dict.
    indices = [index for group in optimizer["param_groups"] for index in group["params"]]
    keys = [
        key
        for key in (state if isinstance(network, GaborNetwork) else parameters)
        if key in parameters
    ]
    if len(indices) != len(keys):
        raise ValueError(f"{path} has an optimiser for {len(indices)} of {len(keys)} parameters.")
    momentum = {}
    for key, index in zip(keys, indices, strict=True):
        buffer = optimizer["state"].get(index, {}).get("momentum_buffer")
        if buffer is not None:
            momentum[key] = parameters[key].from_torch(buffer.reshape(parameters[key].shape))
    return momentum


def load_checkpoint(
    path: PathLike, *, trust_code: bool = False
) -> tuple[Training, dict[str, Json]]:
    """Read the state of a training, to resume it or to use its model.

    A converted network is in the file as a graph, so its module is not needed. For one of the Gabor
    paper's networks, the architecture is worked out from the keys of the state dict.

    Args:
        path: A file from `save_checkpoint`, from `jaxperturb train` or from the authors' script.
            A file of weights alone gives a state at epoch 0, with no momentum.
        trust_code: Also open a file that can run code. By default it is refused.

    Returns:
        The Training, and the settings that were saved with it. The authors' files have none.

    Example:
        >>> import jaxperturb as jp, torch_bridge as tb
        >>> network = jp.GaborNetwork("lenet", (28, 28, 1), classes=10, families=[2])
        >>> tb.save_checkpoint(jp.Training.start(network), "lenet.pth.tar", {"lr": 0.1})
        >>> training, settings = tb.load_checkpoint("lenet.pth.tar")
        >>> training.network == network, training.epochs, settings
        (True, 0, {'lr': 0.1})
    """
    path = Path(path)
    checkpoint = read_checkpoint(path, trust_code=trust_code)
    if not holds_network(checkpoint):
        raise ValueError(
            f"{path} is no checkpoint of a training, nor one of the Gabor paper's networks."
        )
    metadata = _read_metadata(checkpoint, path)
    network, state = _read_network(checkpoint, path)
    weights = network.weights_from(state)
    zeros = {key: np.zeros_like(weights[key]) for key in network.entries("parameter")}
    momentum = {**zeros, **_read_momentum(checkpoint, path, network, state)}
    optimizer_state = _stored_arrays(checkpoint, "optimizer")
    # In the authors' files, only the counters of the BatchNorm layers tell the number of steps.
    counters = [int(state[key]) for key in network.entries("counter") if key in state]
    training = Training(
        network,
        weights,
        momentum if optimizer_state is None else {},
        epochs=int(checkpoint.get("epoch", 0)),
        steps=metadata.get("steps", max(counters, default=0)),
        log=tuple(EpochLog(*row) for row in metadata.get("log", ())),
        best_accuracy=float(checkpoint.get("best_acc", 0)),
        optimizer_state=optimizer_state,
        robust_accuracies=tuple(metadata.get("robust_accuracies", ())),
    )
    return training, metadata.get("settings", {})


def _sgd_state_dict(run: Training, settings: Mapping[str, Json]) -> dict[str, object]:
    """Return what `torch.optim.SGD.state_dict` would at this point of the training."""
    parameters = run.network.entries("parameter")
    buffers = [
        torch.from_numpy(entry.to_torch(run.momentum[key])) for key, entry in parameters.items()
    ]
    group = {
        "lr": run.log[-1].lr if run.log else settings.get("lr", Recipe.lr),
        "momentum": settings.get("momentum", Recipe.momentum),
        "weight_decay": settings.get("weight_decay", Recipe.weight_decay),
        "dampening": 0,
        "nesterov": False,
        "params": list(range(len(buffers))),
    }
    return {
        "state": {index: {"momentum_buffer": buffer} for index, buffer in enumerate(buffers)},
        "param_groups": [group],
    }


def save_checkpoint(
    run: Training, path: PathLike, settings: Mapping[str, Json] | None = None
) -> None:
    """Write a training state as a checkpoint, which `load_checkpoint` and `load` open.

    The file has the keys of the Gabor paper's script, which can resume its own networks from it.
    Its "state_dict" is for the module's `load_state_dict`. It is written whole or not at all, so a
    crash leaves an older file of that name intact.

    Args:
        run: The state after some epochs, as `jaxperturb.train` yields it.
        path: The file to write. The authors' names end in ".pth.tar".
        settings: JSON values for `load_checkpoint` to return. None saves none. Its "momentum" and
            "weight_decay", and before the first epoch its "lr", also go into the optimiser's
            state, where they default to those of `Recipe`.

    Example:
        >>> import torch, jaxperturb as jp, torch_bridge as tb
        >>> network = jp.GaborNetwork("lenet", (28, 28, 1), classes=10, families=[2])
        >>> tb.save_checkpoint(jp.Training.start(network), "lenet.pth.tar")
        >>> list(torch.load("lenet.pth.tar"))
        ['epoch', 'state_dict', 'acc', 'best_acc', 'optimizer', 'jaxperturb']
    """
    network = run.network
    settings = dict(settings or {})
    metadata: dict[str, Json] = {
        "format": CHECKPOINT_FORMAT,
        "steps": run.steps,
        "log": run.log,
        "robust_accuracies": run.robust_accuracies,
        "settings": settings,
    }
    arrays = {} if run.optimizer_state is None else {"optimizer": _to_pairs(run.optimizer_state)}
    if isinstance(network, GaborNetwork):
        metadata["size"] = network.input_shape[:2]
        metadata["network"] = {"class_names": network.class_names, "dropout": network.dropout}
    elif isinstance(network, ConvertedNetwork):
        metadata["converted"] = describe_network(network)
        arrays["constants"] = _to_pairs(network.constants)
    checkpoint = {
        "epoch": run.epochs,
        "state_dict": _to_tensors(network.state_dict(run.weights, run.steps)),
        "acc": run.log[-1].valid_accuracy if run.log else 0.0,
        "best_acc": run.best_accuracy,
        "optimizer": _sgd_state_dict(run, settings) if run.optimizer_state is None else None,
        _METADATA_KEY: json.dumps(metadata),
    }
    if arrays:
        checkpoint[_ARRAYS_KEY] = arrays
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def checkpoint_source(checkpoint: Checkpoint, request: Request) -> Source:
    """Return the network in a checkpoint as a Source."""
    network, state = _read_network(checkpoint, Path(request.name), request.shape)
    if isinstance(network, GaborNetwork):
        return network_source(network, state)
    raise NoModuleError(request.name, network.classifier(network.weights_from(state)))
