"""Finding a published inpainting network in the files that users have."""

import re
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from jaxperturb.checks import some
from torch_bridge.inpainters.deepfill import DeepFill
from torch_bridge.inpainters.lama import LaMa
from torch_bridge.loading.checkpoints import (
    is_torchscript,
    load_state,
    read_checkpoint,
    state_dict_of,
)

# Each network's first weight. What stands before it in a key stands before all of them.
_DEEPFILL = "coarse_generator.conv1.conv.weight"
_LAMA = "model.1.ffc.convl2l.weight"
_CHECKPOINTS = ("torch_model.p", "gen_*.pt", "models/best.ckpt", "best.ckpt", "big-lama.pt")
State = dict[str, torch.Tensor]


def _find_checkpoint(folder: Path) -> Path:
    # DeepFill's trainer numbers its files with leading zeros, so the greatest is the latest.
    found = [max(paths) for name in _CHECKPOINTS if (paths := list(folder.glob(name)))]
    if len(found) != 1:
        raise ValueError(
            f"{folder} holds {some([path.name for path in found])} of {', '.join(_CHECKPOINTS)}. "
            "Give the checkpoint's own path."
        )
    return found[0]


def _read_state(path: Path, trust_code: bool) -> State:
    if trust_code and is_torchscript(path):
        return torch.jit.load(path, map_location="cpu").state_dict()
    is_lightning = path.suffix.lower() == ".ckpt"
    return state_dict_of(read_checkpoint(path, trust_code=trust_code, inert=is_lightning), path)


def _generator(state: State, path: Path) -> State:
    """The generator's entries, without the discriminator and the losses that lie beside it."""
    prefixes = [k.removesuffix(e) for k in state for e in (_DEEPFILL, _LAMA) if k.endswith(e)]
    if len(prefixes) > 1:
        prefixes = [prefix for prefix in prefixes if prefix.endswith(("generator.", "netG."))]
    if len(prefixes) != 1:
        raise ValueError(
            f"{path} does not hold one DeepFill v1 or LaMa generator: no single key ends in "
            f"{_DEEPFILL} or {_LAMA}. It has {some(list(state))}."
        )
    return {k.removeprefix(prefixes[0]): v for k, v in state.items() if k.startswith(prefixes[0])}


def _build(state: State) -> tuple[nn.Module, str, dict[str, Any]]:
    """The network that the weights' shapes imply, and what its section of a config would say."""
    if _DEEPFILL in state:
        width, inputs = state[_DEEPFILL].shape[:2]
        return DeepFill(inputs - 2, width), "netG", {"input_dim": inputs - 2, "ngf": width}
    width, inputs = state[_LAMA].shape[:2]
    blocks = len({found[1] for key in state if (found := re.match(r"model\.(\d+)\.conv", key))})
    implied = {"input_nc": inputs, "ngf": width, "n_blocks": blocks, "add_out_act": "sigmoid"}
    return LaMa(inputs - 1, width, blocks), "generator", implied | {"n_downsampling": 3}


def _check_config(path: Path, section: str, implied: dict[str, Any]) -> None:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    stated = config.get(section) if isinstance(config, dict) else None
    for key, value in implied.items():
        if isinstance(stated, dict) and stated.get(key, value) != value:
            raise ValueError(
                f"{path} has {section}.{key} = {stated[key]!r}, but the weights are read as a "
                f"network with {value!r}."
            )


def read_network(path: Path, *, trust_code: bool = False) -> nn.Module:
    """DeepFill or LaMa in eval mode, from a checkpoint, its `config.yaml` or their folder."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    is_config = path.suffix.lower() in (".yaml", ".yml")
    folder = path if path.is_dir() else path.parent
    checkpoint = _find_checkpoint(folder) if is_config or path.is_dir() else path
    state = _generator(_read_state(checkpoint, trust_code), checkpoint)
    module, section, implied = _build(state)
    home = folder.parent if checkpoint == path and folder.name == "models" else folder
    if (config := path if is_config else home / "config.yaml").is_file():
        _check_config(config, section, implied)
    load_state(module, state, checkpoint)
    return module.eval().requires_grad_(False)
