"""Short digests that tell whether a model, an array or a file is the one that a run began with.

Run folders store them, so a change in how they are computed stops those runs from resuming.
"""

import hashlib
import zlib
from pathlib import Path

import jax
import numpy as np

from jaxperturb.defend.guard import Guard
from jaxperturb.defend.inputs import InputDefender
from jaxperturb.defend.own_function import OwnFunction
from jaxperturb.io.inputs import Input, Pixels
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph
from jaxperturb.runs.code_parts import CodeWalk
from jaxperturb.runtime.devices import MEGABYTE
from jaxperturb.types import AnyArray

# More than any photograph has, and little enough that a stray archive does not hold a run up.
_MAX_CHECKED_BYTES = 64 * MEGABYTE


def fingerprint(*parts: object) -> str:
    """Return a digest of arrays by their contents, and of anything else by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | jax.Array):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]


def _plain_array(leaf: jax.Array) -> AnyArray:
    """Return a weight as numbers. NumPy cannot read a JAX random key directly."""
    is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else np.asarray(leaf)


def model_fingerprint(model: Classifier) -> str:
    """Return a digest of what the model computes, wherever it was loaded from."""
    code: object
    if isinstance(guard := model.defender, Guard):
        # By its settings, since its lowered text would change with every edit of this library.
        networks = [model_fingerprint(m) for m in (model.weights.model, guard.network) if m]
        return fingerprint(*networks, guard.threshold, guard.preset, guard.confirm, guard.layer)
    if isinstance(own := model.defender, OwnFunction):
        # By its code, since the lowered text of a call to the host holds only an address.
        inner = getattr(own.function, "func", own.function)
        parts = CodeWalk(getattr(inner, "__module__", None) or "").parts(own.function)
        name = getattr(inner, "__qualname__", type(inner).__name__)
        return fingerprint(model_fingerprint(model.weights.model), name, own.has_gradient, *parts)
    if isinstance(model.defender, InputDefender):
        return fingerprint(model_fingerprint(model.weights.model), model.defender)
    if isinstance(model.function, Graph):
        code = model.function.nodes, model.function.output
    else:
        # The lowered text also holds the arrays that a function has captured.
        image = jax.ShapeDtypeStruct(model.input_shape or (), np.float32)
        code = jax.jit(Classifier.apply).lower(model, image, jax.random.key(0)).as_text()
    weights = map(_plain_array, jax.tree.leaves(model.weights))
    return fingerprint(code, model.mean, model.std, model.class_names, *weights)


def file_checksum(path: Path, max_bytes: int | None = None) -> int | None:
    """Return the CRC-32 of a file or of its first `max_bytes`, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            remaining = path.stat().st_size if max_bytes is None else max_bytes
            crc = 0
            while block := file.read(min(remaining, MEGABYTE)):
                remaining -= len(block)
                crc = zlib.crc32(block, crc)
            return crc
    except OSError:
        return None


def checksum(item: Input, pixels: Pixels | None = None) -> int | None:
    """Return the CRC-32 of an input's file, or of its pixels if it is from a data set.

    Pass `pixels` if they have been read already.
    """
    if item.pixels is None:
        return file_checksum(item.path, _MAX_CHECKED_BYTES)
    if pixels is None:
        pixels = item.pixels()
    return zlib.crc32(pixels.tobytes())
