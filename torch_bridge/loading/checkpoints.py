"""Reading a user's weights as tensors only, and loading every one of them."""

import argparse
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from jaxperturb.checks import some
from torch_bridge.loading import inert_pickle

# Where training scripts put the state dict. Of several sets of weights, these come first.
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# The auxiliary heads of GoogLeNet and Inception, which eval mode never runs.
_TRAINING_ONLY = ("aux1.", "aux2.", "AuxLogits.")
_BOOKKEEPING = re.compile("optim|sched|scaler|rng|random|callback|n_averaged", re.IGNORECASE)
_PICKLE, _ZIP = b"\x80", b"PK"
# What a failed download leaves, by its first bytes in lower case.
_NO_CHECKPOINTS = {
    b"<": "a web page, as a failed download leaves",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"{": "JSON text",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}


def archive_holds(path: Path, *endings: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(endings) for name in archive.namelist())


def is_torchscript(path: Path) -> bool:
    return archive_holds(path, "/constants.pkl")


def _plain_data() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and NumPy's numbers."""
    scalar, rebuild = np.float64(0).__reduce__()[0], np.zeros(1).__reduce__()[0]
    as_numpy_1 = [(f, f"numpy.core.multiarray.{f.__name__}") for f in (scalar, rebuild)]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    return [argparse.Namespace, scalar, rebuild, *as_numpy_1, np.ndarray, np.dtype, *dtypes]


def _read_inertly(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:  # so PyTorch itself sees a pickle, not TorchScript to run
        return torch.load(path, "cpu", pickle_module=inert_pickle, weights_only=False)


def _no_checkpoint(path: Path, start: bytes) -> ValueError:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    kinds = (kind for first, kind in _NO_CHECKPOINTS.items() if text.startswith(first))
    kind = next(kinds, "in no format that PyTorch writes") if start else "empty"
    return ValueError(f"{path} is not a checkpoint: it is {kind}.")


def read_checkpoint(path: Path, *, trust_code: bool = False, inert: bool = False) -> Any:
    """With `inert`, objects that are not tensors or plain data come back as empty stand-ins."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        start = file.read(256)
    is_safetensors = start[8:9] == b"{" and start[6:8] == b"\0\0"  # a length, and then JSON
    if not is_safetensors and not start.startswith((_PICKLE, _ZIP)):
        raise _no_checkpoint(path, start)
    try:
        if is_safetensors:
            return load_file(path)
        if inert and zipfile.is_zipfile(path):
            return _read_inertly(path)
        with torch.serialization.safe_globals(_plain_data()):
            return torch.load(path, map_location="cpu", weights_only=not trust_code)
    except Exception as error:
        names_code = "GLOBAL" in str(error) or "TorchScript" in str(error)
        if names_code and not trust_code:
            raise ValueError(
                f"{path} is not a file of plain tensors, and opening it could run code. If you "
                "trust it, pass trust_code=True (--trust-code)."
            ) from error
        # PyTorch's own message for a pickle that it cannot parse advises to turn the safety off.
        is_unparsed = isinstance(error, pickle.UnpicklingError)
        reason = "its pickle cannot be read as one of protocol 2" if is_unparsed else error
        raise ValueError(f"{path} is damaged or is not a checkpoint: {reason}") from error


def state_dict_of(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    if isinstance(checkpoint, nn.Module):
        return checkpoint.state_dict()
    if isinstance(checkpoint, Mapping):
        if checkpoint and all(isinstance(value, Tensor) for value in checkpoint.values()):
            return dict(checkpoint)
        for key in _CONTAINERS:
            if key in checkpoint:
                return state_dict_of(checkpoint[key], path)
    raise ValueError(f"{path} holds no state dict, at the top or under {', '.join(_CONTAINERS)}.")


def _tensors_in(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, under the keys that lead to it, joined by dots."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, nn.Module):
        yield from _tensors_in(content.state_dict(), prefix, depth)
    elif isinstance(content, Mapping) and depth < 4:
        for key, value in content.items():
            yield from _tensors_in(value, f"{prefix}{key}.", depth + 1)


def _sets_of_weights(keys: list[str], wanted: set[str]) -> list[str]:
    """The prefixes under which the most of the `wanted` keys lie, the likeliest first."""
    counts = Counter(
        key[:start]
        for key in keys
        for start in [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        if key[start:] in wanted
    )
    best = [prefix for prefix in counts if counts[prefix] == max(counts.values())]

    def rank(prefix: str) -> tuple[bool, bool, int]:
        is_averaged = any(word in prefix.lower() for word in ("ema", "swa", "averag"))
        return is_averaged, prefix.partition(".")[0] not in ("", *_CONTAINERS), prefix.count(".")

    return sorted(best, key=rank)


def load_weights(
    module: nn.Module, path: Path, *, key: str | None = None, trust_code: bool = False
) -> list[str]:
    """Load the network's weights from wherever they lie in the file, or from under `key`.

    Returns a sentence on each thing that the file holds besides.
    """
    tensors = dict(_tensors_in(read_checkpoint(path, trust_code=trust_code)))
    if not tensors:
        raise ValueError(f"{path} holds no state dict.")
    prefixes = _sets_of_weights(list(tensors), set(module.state_dict())) or [""]
    names = [prefix.removesuffix(".") for prefix in prefixes]
    chosen = [p for p in prefixes if key is None or f".{key}." in f".{p}"]
    if not chosen:
        raise ValueError(f"{path} has the network's weights under {some(names)}, not {key!r}.")
    prefix = f"{key}." if f"{key}." in chosen else chosen[0]

    def under(prefix: str) -> dict[str, Tensor]:
        inner = tuple(p for p in prefixes if p != prefix and p.startswith(prefix))
        own = (name for name in tensors if name.startswith(prefix) and not name.startswith(inner))
        return {name.removeprefix(prefix): tensors[name] for name in own}

    state = under(prefix)
    load_state(module, state, path)
    notes = []
    for other in (p for p in prefixes if p != prefix):
        if not all(torch.equal(t, state.get(name, t)) for name, t in under(other).items()):
            notes.append(
                f"{path} holds several sets of weights. Those under {prefix[:-1]!r} are taken. "
                f"For the others, give weights_key= (--weights-key) {other[:-1]}."
            )
    # A wrapper's own tensors, such as a normalisation, may matter. An optimiser's do not.
    beside = [
        n for n in tensors if not n.startswith(tuple(prefixes)) and not _BOOKKEEPING.search(n)
    ]
    if beside:
        notes.append(f"{path} also holds {some(beside)}, which the network does not use.")
    return notes


def load_state(module: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Load the state dict that `path` held. A missing, surplus or misshapen entry is an error."""
    wanted = module.state_dict()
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
