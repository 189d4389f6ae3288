"""Finding a published inpainting network in the checkpoints and folders that users have."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
import yaml
from torch import nn

from jaxperturb.checks import some
from torch_bridge.inpainters.deepfill import DeepFill
from torch_bridge.inpainters.lama import LaMa
from torch_bridge.loading.checkpoints import is_torchscript, read_checkpoint
from torch_bridge.loading.state_dicts import StateDict, load_state, state_dict_of

# The key of each network's first weight. A prefix that it has in a file is that of all its keys.
_DEEPFILL_KEY = "coarse_generator.conv1.conv.weight"
_LAMA_KEY = "model.1.ffc.convl2l.weight"
# The keys of LaMa's residual blocks, with the block's number.
_LAMA_BLOCK = re.compile(r"model\.(\d+)\.conv")
# The names under which the two projects save or publish their checkpoints.
_FILE_PATTERNS = ("torch_model.p", "gen_*.pt", "models/best.ckpt", "best.ckpt", "big-lama.pt")


def _find_checkpoint(folder: Path) -> Path:
    candidates = []
    for pattern in _FILE_PATTERNS:
        if matches := list(folder.glob(pattern)):
            # DeepFill's trainer numbers its files with leading zeros, so the last is the latest.
            candidates.append(max(matches))
    if len(candidates) != 1:
        names = [path.name for path in candidates]
        raise ValueError(
            f"{folder} holds {some(names)} of {', '.join(_FILE_PATTERNS)}. "
            "Give the checkpoint's own path."
        )
    return candidates[0]


def _find_files(path: Path) -> tuple[Path, Path]:
    """Return the paths of the checkpoint and of its configuration, which need not exist."""
    if path.is_dir():
        return _find_checkpoint(path), path / "config.yaml"
    if path.suffix.lower() in (".yaml", ".yml"):
        return _find_checkpoint(path.parent), path
    # LaMa keeps its checkpoint in `models`, one level below its configuration.
    folder = path.parent.parent if path.parent.name == "models" else path.parent
    return path, folder / "config.yaml"


def _read_state(path: Path, trust_code: bool) -> StateDict:
    if trust_code and is_torchscript(path):
        return torch.jit.load(path, map_location="cpu").state_dict()
    is_lightning = path.suffix.lower() == ".ckpt"
    return state_dict_of(read_checkpoint(path, trust_code=trust_code, inert=is_lightning), path)


def _generator_state(state: StateDict, path: Path) -> StateDict:
    """Return the generator's entries, without those of the discriminator and the losses."""
    prefixes = [
        key.removesuffix(first_key)
        for key in state
        for first_key in (_DEEPFILL_KEY, _LAMA_KEY)
        if key.endswith(first_key)
    ]
    if len(prefixes) > 1:
        prefixes = [prefix for prefix in prefixes if prefix.endswith(("generator.", "netG."))]
    if len(prefixes) != 1:
        raise ValueError(
            f"{path} does not hold one DeepFill v1 or LaMa generator: no single key ends in "
            f"{_DEEPFILL_KEY} or {_LAMA_KEY}. It has {some(list(state))}."
        )
    prefix = prefixes[0]
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _build_network(state: StateDict) -> tuple[nn.Module, str, dict[str, int | str]]:
    """Build the network that the shapes of the weights imply.

    Returns:
        The network, the name of its section in `config.yaml`, and what that section should say.
    """
    if _DEEPFILL_KEY in state:
        width, inputs = state[_DEEPFILL_KEY].shape[:2]
        channels = inputs - 2  # it also takes a plane of ones and the hole
        return DeepFill(channels, width), "netG", {"input_dim": channels, "ngf": width}
    width, inputs = state[_LAMA_KEY].shape[:2]
    channels = inputs - 1  # it also takes the hole
    blocks = len({match[1] for key in state if (match := _LAMA_BLOCK.match(key))})
    settings: dict[str, int | str] = {
        "input_nc": inputs,
        "ngf": width,
        "n_blocks": blocks,
        "add_out_act": "sigmoid",
        "n_downsampling": 3,
    }
    return LaMa(channels, width, blocks), "generator", settings


def _check_config(path: Path, section: str, expected: Mapping[str, int | str]) -> None:
    """Raise an error if the configuration describes another network than the one we built."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    stated = config.get(section) if isinstance(config, dict) else None
    if not isinstance(stated, dict):
        return
    for key, value in expected.items():
        if key in stated and stated[key] != value:
            raise ValueError(
                f"{path} has {section}.{key} = {stated[key]!r}, but the weights are read as a "
                f"network with {value!r}."
            )


def read_network(path: Path, *, trust_code: bool = False) -> nn.Module:
    """Return DeepFill or LaMa in eval mode, from a checkpoint, its `config.yaml` or its folder."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    checkpoint, config = _find_files(path)
    state = _generator_state(_read_state(checkpoint, trust_code), checkpoint)
    module, section, settings = _build_network(state)
    if config.is_file():
        _check_config(config, section, settings)
    load_state(module, state, checkpoint)
    return module.eval().requires_grad_(False)
