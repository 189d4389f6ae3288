"""Traced programs on disk, filed by their call, so that a repeated command does not trace.

JAX's own cache saves compiling, but it finds a program by its traced code. Here an entry holds that
code, as `jax.export` gives it, under a digest of all that the trace depends on. A call that
involves any code of the user's has no such digest, and is traced every time.
"""

import hashlib
import os
import pickle
import platform
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType

import jax
import numpy as np
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxperturb.cli.cache import cache_folder, make_room, source_files
from jaxperturb.io.files import replacing
from jaxperturb.model.graph.bfloat16 import BFLOAT16
from jaxperturb.model.graph.node import Node
from jaxperturb.model.graph.operators import BUILT_IN_OPERATORS
from jaxperturb.ops.cpu import features
from jaxperturb.runs.fingerprints import fingerprint
from jaxperturb.runtime import compilation
from jaxperturb.runtime.compilation import Call
from jaxperturb.types import PyTree

MAX_TRACE_BYTES = 2**28
_DIGEST_BYTES = hashlib.sha256().digest_size
_TRACED_LIBRARIES = ("jax", "jaxlib", "numpy", "optax")


class _OtherCodeError(Exception):
    """A call depends on code that its name could not cover."""


def _code_name(code: type | FunctionType) -> str:
    """Return the name of a class or function that `_surroundings` covers, and that has no state."""
    package = code.__module__.split(".")[0]
    has_state = "<" in code.__qualname__ or getattr(code, "__closure__", None) is not None
    if has_state or package not in ("jaxperturb", "builtins", *_TRACED_LIBRARIES):
        raise _OtherCodeError
    return f"{code.__module__}.{code.__qualname__}"


def _describe(value: object) -> object:
    """Turn a static value into nested lists, whose `repr` is the same in every process."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.generic):
        return value
    if isinstance(value, type | FunctionType):
        return _code_name(value)
    if isinstance(value, PyTreeDef):
        return _describe_structure(value)
    if isinstance(value, Node) and value.op.removeprefix(BFLOAT16) not in BUILT_IN_OPERATORS:
        raise _OtherCodeError

    if isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, Enum):
        parts = [value.name]
    elif isinstance(value, partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value) if field.compare]
    else:
        raise _OtherCodeError
    return [_code_name(type(value)), *map(_describe, parts)]


@cache
def _describe_structure(structure: PyTreeDef) -> str:
    return fingerprint(_describe(structure.node_data()), *map(_describe, structure.children()))


@cache
def _surroundings() -> str:
    """Return a digest of the code, and of the processor's features, which choose the kernels."""
    versions = platform.python_version(), *map(version, _TRACED_LIBRARIES)
    return fingerprint(source_files("jaxperturb"), versions, features.has_avx512())


def _entry_name(call: Call) -> str | None:
    """Return the digest of a call, or None if it cannot have one."""
    leaves, structure = jax.tree.flatten(call.args)
    try:
        code = _describe([call.traced, structure, *call.static.items()])
    except _OtherCodeError:
        return None
    arrays = [jax.typeof(leaf) for leaf in leaves]
    settings = sorted(jax.config.values.items())
    return fingerprint(code, arrays, settings, call.device.device_kind, _surroundings())


def _trace(call: Call) -> bytes:
    """Return the call's code as a function of flat arrays, with the structure of its result."""
    leaves, inputs = jax.tree.flatten(call.args)
    outputs = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        args = jax.tree.unflatten(inputs, arrays)
        results, structure = jax.tree.flatten(call.traced(*args, **call.static))
        outputs.append(structure)
        return results

    platforms = ["cpu"] if call.device.platform == "cpu" else None  # or else JAX's default
    with compilation.tracing_for(call.device):
        export = jax.export.export(jax.jit(flat), platforms=platforms)
        exported = export(*compilation.shapes_of(leaves))
    return pickle.dumps((exported.serialize(), *outputs))


def _compile(code: bytes, call: Call) -> Compiled:
    """Compile what `_trace` gave. JAX finds the result in its own cache from the second time on."""
    serialized, outputs = pickle.loads(code)
    exported = jax.export.deserialize(serialized)

    def stored(*args: PyTree) -> PyTree:
        return outputs.unflatten(exported.call(*jax.tree.leaves(args)))

    stored.__name__ = call.traced.__name__  # JAX names its own entries after this
    return call._replace(function=jax.jit(stored), static={}).compile()


def _read(entry: Path) -> bytes | None:
    """Return an entry's code, or None if it is missing or damaged."""
    with suppress(OSError):
        content = entry.read_bytes()
        checksum, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            os.utime(entry)  # marks it as used, for `make_room`
            return code
    return None


def _write(entry: Path, code: bytes) -> None:
    """Store an entry. A failure, such as a full disk, is ignored."""
    with suppress(OSError):
        with replacing(entry) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)
        make_room(entry.parent, "*.trace", MAX_TRACE_BYTES)


def _compile_through(folder: Path, call: Call) -> Compiled:
    """Compile a call by way of its entry. That holds a pickle, so the folder must be private."""
    name = _entry_name(call)
    if name is None:
        return call.compile()
    entry = folder / f"{name}.trace"
    code = _read(entry)
    if code is None:
        try:
            code = _trace(call)
        except (ValueError, NotImplementedError):  # JAX exports only the operations that are stable
            return call.compile()
        _write(entry, code)
    return _compile(code, call)


def cache_traces() -> None:
    """Keep this process's traces in the cache, unless that is off."""
    folder = cache_folder("traces")
    compilation.compiler = partial(_compile_through, folder) if folder else Call.compile
