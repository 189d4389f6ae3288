"""Reading a user's weights as tensors only, and loading every one of them."""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from jaxperturb.checks import some
from torch_bridge import inert_pickle

# Where training scripts put the state dict, and what wrappers put before its keys.
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# The auxiliary heads of GoogLeNet and Inception, which eval mode never runs.
_TRAINING_ONLY = ("aux1.", "aux2.", "AuxLogits.")


def archive_holds(path: Path, *endings: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(endings) for name in archive.namelist())


def is_torchscript(path: Path) -> bool:
    return archive_holds(path, "/constants.pkl")


def _read_inertly(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:  # so PyTorch itself sees a pickle, not TorchScript to run
        return torch.load(path, "cpu", pickle_module=inert_pickle, weights_only=False)


def read_checkpoint(path: Path, *, trust_code: bool = False, inert: bool = False) -> Any:
    """With `inert`, objects that are not tensors or plain data come back as empty stand-ins."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if inert and zipfile.is_zipfile(path):
            return _read_inertly(path)
        # Training scripts often save their arguments, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trust_code)
    except Exception as error:
        if not trust_code and (
            isinstance(error, pickle.UnpicklingError) or "TorchScript" in str(error)
        ):
            raise ValueError(
                f"{path} is not a file of plain tensors, and opening it could run code. If you "
                "trust it, pass trust_code=True (--trust-code)."
            ) from error
        raise ValueError(f"{path} is damaged or is not a checkpoint: {error}") from error


def state_dict_of(checkpoint: Any, path: Path) -> dict[str, torch.Tensor]:
    if isinstance(checkpoint, nn.Module):
        return checkpoint.state_dict()
    if isinstance(checkpoint, Mapping):
        if checkpoint and all(isinstance(value, torch.Tensor) for value in checkpoint.values()):
            return dict(checkpoint)
        for key in _CONTAINERS:
            if key in checkpoint:
                return state_dict_of(checkpoint[key], path)
    raise ValueError(f"{path} holds no state dict, at the top or under {', '.join(_CONTAINERS)}.")


def load_weights(module: nn.Module, path: Path, *, trust_code: bool = False) -> None:
    load_state(module, state_dict_of(read_checkpoint(path, trust_code=trust_code), path), path)


def load_state(module: nn.Module, state: Mapping[str, torch.Tensor], path: Path) -> None:
    """Load the state dict that `path` held. A missing, surplus or misshapen entry is an error."""
    wanted = module.state_dict()
    # DataParallel, torch.compile and Lightning each put a name before every key.
    while not wanted.keys() & state.keys() and len({key.partition(".")[0] for key in state}) == 1:
        if not all("." in key for key in state):
            break
        state = {key.partition(".")[2]: tensor for key, tensor in state.items()}
    if misshapen := [
        key for key in state if key in wanted and state[key].shape != wanted[key].shape
    ]:
        key = misshapen[-1]
        raise ValueError(
            f"{path} does not fit the network: {key} is {tuple(state[key].shape)} there and "
            f"{tuple(wanted[key].shape)} here. Check the model's name, classes and input shape."
        )
    missing, surplus = module.load_state_dict(state, strict=False)
    surplus = [key for key in surplus if not key.startswith(_TRAINING_ONLY)]
    if missing or surplus:
        raise ValueError(
            f"{path} does not fit the network. Missing: {some(missing)}. Surplus: {some(surplus)}."
        )
