"""Compiled programs on disk, filed by their call, so that a repeated command does not trace.

JAX's own cache files a program by its traced code, and tracing is half of a short command. Here the
name is a digest of all that the trace depends on. A call that involves any code of the user's has
no such name, and goes through JAX's cache alone.
"""

import hashlib
import os
import pickle
import platform
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxperturb.cli.cache import MAX_PROGRAM_BYTES, cache_folder, make_room, source_files
from jaxperturb.io.files import replacing
from jaxperturb.model.graph.bfloat16 import BFLOAT16
from jaxperturb.model.graph.node import Node
from jaxperturb.model.graph.operators import BUILT_IN_OPERATORS
from jaxperturb.runs.fingerprints import fingerprint
from jaxperturb.runtime import compilation
from jaxperturb.runtime.threads import usable_cores

_DIGEST_BYTES = hashlib.sha256().digest_size
_TRACED_LIBRARIES = ("jax", "jaxlib", "numpy", "optax")


class _OtherCodeError(Exception):
    """A call depends on code that its name could not cover."""


def _code_name(code: type | FunctionType) -> str:
    """Return the name of a class or function that `_surroundings` covers, and that has no state."""
    package = code.__module__.split(".")[0]
    is_local = "<" in code.__qualname__
    if is_local or package not in ("jaxperturb", "builtins", *_TRACED_LIBRARIES):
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
def _surroundings(device: jax.Device) -> str:
    """Return a digest of the code and the machine, which stay the same while a process lives."""
    processor = platform.node(), usable_cores(), np.show_config("dicts").get("SIMD Extensions")
    backend = device, device.device_kind, device.client.platform_version
    code = source_files("jaxperturb"), platform.python_version(), *map(version, _TRACED_LIBRARIES)
    return fingerprint(processor, backend, code, os.environ.get("XLA_FLAGS"))


def _entry_name(call: compilation.Call) -> str | None:
    """Return the digest of a call, or None if it cannot have one."""
    leaves, structure = jax.tree.flatten(call.args)
    try:
        code = _describe([call.function.__wrapped__, structure, *call.static.items()])  # type: ignore[attr-defined]
    except _OtherCodeError:
        return None
    arrays = [jax.typeof(leaf) for leaf in leaves]
    settings = sorted(jax.config.values.items())
    return fingerprint(code, arrays, settings, call.options, _surroundings(call.device))


class ProgramStore:
    """A folder of programs. An entry is a checksum and a pickle, so the folder must be private."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded: dict[str, Compiled] = {}

    def __call__(self, call: compilation.Call) -> Compiled:
        """Return the call's program, which is compiled only if the folder lacks it."""
        name = _entry_name(call)
        if name is None:
            return call.compile()
        if name not in self._loaded:
            entry = self._folder / f"{name}.program"
            program = _read(entry, call)
            if program is None:
                program = call.compile()
                _write(entry, program)
            self._loaded[name] = program
        return self._loaded[name]


def _read(entry: Path, call: compilation.Call) -> Compiled | None:
    """Return an entry's program, or None if it is missing or damaged."""
    with suppress(OSError, jax.errors.JaxRuntimeError):
        content = entry.read_bytes()
        checksum, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(payload).digest() == checksum:
            os.utime(entry)  # marks it as used, for `make_room`
            executable, outputs = pickle.loads(payload)
            no_keywords: dict[str, Hashable] = {}
            inputs = jax.tree.structure((call.args, no_keywords))
            device = call.device
            return deserialize_and_load(executable, inputs, outputs, device.client, [device])
    return None


def _write(entry: Path, program: Compiled) -> None:
    """Store a program. A full disk is ignored, and so is a program that JAX cannot serialise."""
    with suppress(OSError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        executable, _, outputs = serialize(program)
        payload = pickle.dumps((executable, outputs))
        with replacing(entry) as temporary:
            temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
        make_room(entry.parent, "*.program", MAX_PROGRAM_BYTES)


def store_programs() -> None:
    """Keep this process's programs in the cache, unless that is off."""
    folder = cache_folder("calls")
    compilation.compiler = ProgramStore(folder) if folder else compilation.Call.compile
