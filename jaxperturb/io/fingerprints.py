"""Short digests that tell whether a model, an array or a file is the one that a run had."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.io.inputs import Input
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph

# More than any photograph has, and little enough that a stray archive does not hold a run up.
_CHECKED_BYTES = 64 * 2**20


def fingerprint(*parts: Any) -> str:
    """Of arrays by their contents, and of anything else by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | jax.Array):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(ascii(part).encode())
    return digest.hexdigest()[:16]


def _bits(leaf: Any) -> Any:
    is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else np.asarray(leaf)


def model_fingerprint(model: Classifier) -> str:
    """Of what the model computes, wherever it was loaded from."""
    if isinstance(graph := model.function, Graph):
        code: Any = graph.nodes, graph.output
    else:
        # The lowered text also holds the arrays that a function has captured.
        image = jax.ShapeDtypeStruct(model.input_shape or (), np.float32)
        code = jax.jit(Classifier.apply).lower(model, image, jax.random.key(0)).as_text()
    weights = map(_bits, jax.tree.leaves(model.weights))
    return fingerprint(code, model.mean, model.std, model.class_names, *weights)


def file_checksum(path: Path, most_bytes: int | None = None) -> int | None:
    """None for a file that cannot be opened."""
    try:
        with open(path, "rb") as file:
            left, total = path.stat().st_size if most_bytes is None else most_bytes, 0
            while block := file.read(min(left, 2**20)):
                left, total = left - len(block), zlib.crc32(block, total)
            return total
    except OSError:
        return None


def checksum(item: Input, pixels: Any = None) -> int | None:
    """Of an input's bytes. `pixels` are those of a data set's image, if they are at hand."""
    if item.pixels is None:
        return file_checksum(item.path, _CHECKED_BYTES)
    return zlib.crc32((item.pixels() if pixels is None else pixels).tobytes())
