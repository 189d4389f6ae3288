"""Reading and writing checkpoints in the format of the Gabor paper's training script."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from jaxperturb import Classifier, GaborNetwork, Recipe, Training
from jaxperturb.gabor.network import Weights, find_network, is_network
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.training.result import EpochLog
from jaxperturb.types import Json
from torch_bridge.loading.checkpoints import read_checkpoint
from torch_bridge.loading.source import Request, Source
from torch_bridge.loading.state_dicts import state_dict_of
from torch_bridge.reference.networks import network as reference_network

CHECKPOINT_FORMAT = 1
# What we add to the authors' format is JSON text under this key, which their script never reads.
_METADATA_KEY = "jaxperturb"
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


def holds_network(content: object) -> TypeGuard[Checkpoint]:
    """Return whether a file's content has the state dict of one of the paper's networks."""
    if not isinstance(content, Mapping):
        return False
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
) -> tuple[GaborNetwork, dict[str, np.ndarray]]:
    """Return the network and its state dict. An `image_size` overrides the one in the file."""
    state = _to_arrays(state_dict_of(checkpoint, path))
    metadata = _read_metadata(checkpoint, path)
    image_size = image_size or metadata.get("size", ())
    return find_network(state, image_size, **metadata.get("network", {})), state


def _read_momentum(
    checkpoint: Checkpoint, path: Path, network: GaborNetwork, state: Mapping[str, np.ndarray]
) -> Weights:
    """Return the momentum of each parameter for which the file has one from PyTorch's SGD."""
    optimizer = checkpoint.get("optimizer")
    if not optimizer:
        return {}
    parameters = network.entries("parameter")
    # PyTorch numbers the parameters in the order of the state dict.
    indices = [index for group in optimizer["param_groups"] for index in group["params"]]
    keys = [key for key in state if key in parameters]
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
    """Read the training state of one of the Gabor paper's networks, to resume or to use it.

    The architecture and its Gabor layers are worked out from the keys of the state dict.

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
        raise ValueError(f"{path} holds none of the Gabor paper's networks.")
    metadata = _read_metadata(checkpoint, path)
    network, state = _read_network(checkpoint, path)
    weights = network.weights_from(state)
    zeros = {key: np.zeros_like(weights[key]) for key in network.entries("parameter")}
    momentum = {**zeros, **_read_momentum(checkpoint, path, network, state)}
    # In the authors' files, only the counters of the BatchNorm layers tell the number of steps.
    counters = [int(state[key]) for key in network.entries("counter") if key in state]
    training = Training(
        network,
        weights,
        momentum,
        epochs=int(checkpoint.get("epoch", 0)),
        steps=metadata.get("steps", max(counters, default=0)),
        log=tuple(EpochLog(*row) for row in metadata.get("log", ())),
        best_accuracy=float(checkpoint.get("best_acc", 0)),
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
    """Write a training state as a checkpoint that the Gabor paper's script can resume too.

    The file has the authors' keys, with a state for PyTorch's SGD. It is written whole or not at
    all, so a crash leaves an older file of that name intact.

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
    metadata = {
        "format": CHECKPOINT_FORMAT,
        "size": network.input_shape[:2],
        "network": {"class_names": network.class_names, "dropout": network.dropout},
        "steps": run.steps,
        "log": run.log,
        "settings": settings,
    }
    checkpoint = {
        "epoch": run.epochs,
        "state_dict": _to_tensors(network.state_dict(run.weights, run.steps)),
        "acc": run.log[-1].valid_accuracy if run.log else 0.0,
        "best_acc": run.best_accuracy,
        "optimizer": _sgd_state_dict(run, settings),
        _METADATA_KEY: json.dumps(metadata),
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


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
    module.load_state_dict(_to_tensors(network.state_dict(dict(weights))))
    return module


@dataclass(frozen=True)
class _GaborSource(Source):
    """A Source whose module is one of the paper's networks."""

    def classifier(self) -> Classifier:
        """Build the Classifier from the weights. A trace would lose the Gabor layer's kernels."""
        state = _to_arrays(self.module.state_dict())
        network = find_network(
            state, self.input_shape, mean=self.mean, std=self.std, class_names=self.class_names
        )
        model = network.classifier(network.weights_from(state))
        return model.with_task(self.task, self.tolerance) if self.task else model


def network_source(checkpoint: Checkpoint, request: Request) -> Source:
    """Return the network in a checkpoint as a Source."""
    network, state = _read_network(checkpoint, Path(request.name), request.shape)
    # A Source's module takes normalised images, so the network's own normalisation is turned off.
    module = to_module(replace(network, mean=0, std=1), network.weights_from(state))
    return _GaborSource(
        module, tuple(network.input_shape), network.mean, network.std, network.class_names
    )
