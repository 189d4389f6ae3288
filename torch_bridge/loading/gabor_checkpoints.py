"""Checkpoints in the format of the Gabor paper's script, read and written."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxperturb import Classifier, GaborNetwork, Recipe, Training
from jaxperturb.gabor.network import find_network, is_network
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.training.epochs import Figures
from torch_bridge.loading.checkpoints import read_checkpoint, state_dict_of
from torch_bridge.loading.zoo import Request, Source
from torch_bridge.reference.networks import network as reference_network

CHECKPOINT_FORMAT = 1
# Our own additions are JSON text under this key, which the authors' script never reads.
_OURS = "jaxperturb"


def _arrays(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {
        key.removeprefix("module."): t.detach().cpu().float().numpy() for key, t in state.items()
    }


def _tensors(state: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.from_numpy(array) for key, array in state.items()}


def _additions(content: Any, path: PathLike) -> dict[str, Any]:
    additions = json.loads(content.get(_OURS, "{}"))
    if additions.get("format", 0) > CHECKPOINT_FORMAT:
        raise ValueError(
            f"{path} has checkpoint format {additions['format']}, and this jaxperturb reads up to "
            f"{CHECKPOINT_FORMAT}. Upgrade it."
        )
    return additions


def _run_of(content: Any, path: Path, size: Sequence[int] = (), resumable: bool = True) -> Training:
    """A file of weights alone gives a run at epoch 0. Only a `resumable` run has its momentum."""
    state, ours = _arrays(state_dict_of(content, path)), _additions(content, path)
    network = find_network(state, size or ours.get("size", ()), **ours.get("network", {}))
    weights, parameters = network.weights_from(state), network.entries("parameter")
    momentum = {key: np.zeros_like(weights[key]) for key in parameters}
    if resumable and (optimizer := content.get("optimizer")):
        # PyTorch numbers the parameters in the order of the state dict.
        indices = [index for group in optimizer["param_groups"] for index in group["params"]]
        keys = [key for key in state if key in parameters]
        if len(indices) != len(keys):
            raise ValueError(
                f"{path} has an optimiser for {len(indices)} of {len(keys)} parameters."
            )
        for key, index in zip(keys, indices, strict=True):
            if (buffer := optimizer["state"].get(index, {}).get("momentum_buffer")) is not None:
                momentum[key] = parameters[key].from_torch(buffer.reshape(parameters[key].shape))
    counters = [int(state[key]) for key in network.entries("counter") if key in state]
    steps = ours.get("steps", max(counters, default=0))
    log = tuple(Figures(*row) for row in ours.get("log", ()))
    epochs, best = int(content.get("epoch", 0)), float(content.get("best_acc", 0))
    return Training(network, weights, momentum, epochs, steps, log, best)


def load_checkpoint(path: PathLike, *, trust_code: bool = False) -> tuple[Training, dict[str, Any]]:
    """The run in one of our files or the authors', and the settings that were saved with it.

    The network is worked out from the keys.
    """
    content = read_checkpoint(Path(path), trust_code=trust_code)
    if not holds_network(content):
        raise ValueError(f"{path} holds none of the Gabor paper's networks.")
    settings = _additions(content, path).get("settings", {})
    return _run_of(content, Path(path)), settings


def save_checkpoint(
    run: Training, path: PathLike, settings: Mapping[str, Any] | None = None
) -> None:
    """Write a run, whole or not at all, with the authors' keys and a state for PyTorch's SGD."""
    network, settings = run.network, dict(settings or {})
    parameters = network.entries("parameter")
    buffers = _tensors(
        {key: entry.to_torch(run.momentum[key]) for key, entry in parameters.items()}
    )
    recipe = {"lr": run.log[-1].lr if run.log else settings.get("lr", 0.01)}
    recipe |= {
        name: settings.get(name, getattr(Recipe, name)) for name in ("momentum", "weight_decay")
    }
    group = {**recipe, "dampening": 0, "nesterov": False, "params": list(range(len(buffers)))}
    additions = {
        "format": CHECKPOINT_FORMAT,
        "size": network.input_shape[:2],
        "network": {"class_names": network.class_names, "dropout": network.dropout},
        "steps": run.steps,
        "log": run.log,
        "settings": settings,
    }
    content = {
        "epoch": run.epochs,
        "state_dict": _tensors(network.state_dict(run.weights, run.steps)),
        "acc": run.log[-1].valid_accuracy if run.log else 0.0,
        "best_acc": run.best_accuracy,
        "optimizer": {
            "state": {i: {"momentum_buffer": buffer} for i, buffer in enumerate(buffers.values())},
            "param_groups": [group],
        },
        _OURS: json.dumps(additions),
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def to_module(network: GaborNetwork, weights: Mapping[str, Any]) -> nn.Module:
    """The PyTorch reference of a network, on pixels in [0, 1]."""
    wide = {name: getattr(network, name) for name in ("depth", "widening", "dropout")}
    with torch.random.fork_rng(devices=[]):  # its first weights must not use up the user's seed
        module = reference_network(
            network.name,
            network.input_shape,
            network.classes,
            network.families,
            network.orientations,
            **(wide if network.name == "wide-resnet" else {}),
        )
    module.load_state_dict(_tensors(network.state_dict(dict(weights))))
    return module


@dataclass(frozen=True)
class _NetworkSource(Source):
    def classifier(self) -> Classifier:
        """Built from the weights, since a trace would lose the Gabor layer's own kernels."""
        state = _arrays(self.module.state_dict())
        known = {"mean": self.mean, "std": self.std, "class_names": self.class_names}
        network = find_network(state, self.input_shape, **known)
        model = network.classifier(network.weights_from(state))
        return model.with_task(self.task, self.tolerance) if self.task else model


def holds_network(content: Any) -> bool:
    if not isinstance(content, Mapping):
        return False
    state = content.get("state_dict", content)
    return isinstance(state, Mapping) and is_network(
        {str(k).removeprefix("module."): 0 for k in state}
    )


def network_source(content: Any, request: Request) -> Source:
    run = _run_of(content, Path(request.name), request.shape, resumable=False)
    network = run.network
    module = to_module(replace(network, mean=0, std=1), run.weights)
    return _NetworkSource(
        module, tuple(network.input_shape), network.mean, network.std, network.class_names
    )
