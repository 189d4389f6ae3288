"""Reading checkpoint files without running code from them, unless the user trusts the file."""

import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from torch_bridge.loading import inert_pickle

# The first bytes of the two formats that `torch.save` writes.
_PICKLE_START = b"\x80"
_ZIP_START = b"PK"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# What a failed download leaves in place of a checkpoint, by its first bytes in lower case.
_OTHER_FORMATS = {
    b"<": "a web page, as a failed download leaves",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"{": "JSON text",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}
# NumPy's codes for booleans, integers, floats and text.
_PLAIN_DTYPES = "?bBhHiIlLqQefdU"


def archive_holds(path: Path, *endings: str) -> bool:
    """Return whether the file is a zip archive with a member whose name has one of the endings."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(endings) for name in archive.namelist())


def is_torchscript(path: Path) -> bool:
    return archive_holds(path, "/constants.pkl")


def _is_safetensors(first_bytes: bytes) -> bool:
    """Such a file starts with the length of its header in 8 bytes, and the header is JSON."""
    return first_bytes[6:8] == b"\0\0" and first_bytes[8:9] == b"{"


def _safe_globals() -> list:
    """List what a checkpoint may name besides tensors: a script's arguments, and NumPy's data."""
    allowed: list = [argparse.Namespace, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in _PLAIN_DTYPES}
    # NumPy pickles a scalar or an array as a call to a private function, which NumPy 2 has moved.
    for name, example in (("scalar", np.float64(0)), ("_reconstruct", np.zeros(1))):
        rebuild = example.__reduce__()[0]
        allowed += [rebuild, (rebuild, f"numpy.core.multiarray.{name}")]
    return allowed


def _read_inertly(path: Path) -> object:
    """Read the tensors and plain data, and replace every other object by an empty stand-in."""
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        # This error shows that PyTorch sees a pickle. Had it seen TorchScript, the next call
        # would run that.
        return torch.load(path, "cpu", pickle_module=inert_pickle, weights_only=False)


def _describe_format(first_bytes: bytes) -> str:
    """Say what a file is that is not a checkpoint, for an error message."""
    if not first_bytes:
        return "empty"
    text = first_bytes.removeprefix(_BYTE_ORDER_MARK).lstrip().lower()
    for start, description in _OTHER_FORMATS.items():
        if text.startswith(start):
            return description
    return "in no format that PyTorch writes"


def read_checkpoint(path: Path, *, trust_code: bool = False, inert: bool = False) -> object:
    """Return the content of a safetensors or `torch.save` file, with its tensors on the CPU.

    Args:
        path: The file.
        trust_code: Allow a pickle that names classes or functions, which can run code.
        inert: Do not refuse such a pickle, but replace its objects by empty stand-ins.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        first_bytes = file.read(256)
    is_safetensors = _is_safetensors(first_bytes)
    if not is_safetensors and not first_bytes.startswith((_PICKLE_START, _ZIP_START)):
        raise ValueError(f"{path} is not a checkpoint: it is {_describe_format(first_bytes)}.")
    try:
        if is_safetensors:
            return load_file(path)
        if inert and zipfile.is_zipfile(path):
            return _read_inertly(path)
        with torch.serialization.safe_globals(_safe_globals()):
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
