"""A user's own network: a function that builds it, a `torch.export` file, or a pickled module."""

import pkgutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_bridge.loading.checkpoints import archive_holds, is_torchscript, read_checkpoint
from torch_bridge.loading.gabor_checkpoints import holds_network, network_source
from torch_bridge.loading.zoo import Request, Source

_USUAL_SHAPE = (224, 224, 3)


def _from_python_file(path: Path, name: str) -> Any:
    """The file can import those beside it, as a script can. Its `__main__` part is not run."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    spec: Any = spec_from_file_location(f"jaxperturb_model_{path.stem}", path)
    script = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        spec.loader.exec_module(script)
    finally:
        sys.path.remove(folder)
    return attrgetter(name)(script)


def from_function(request: Request) -> Source:
    """From package.module:name or file.py:name: a module, its class, or a function for it."""
    where, _, name = request.name.rpartition(":")
    try:
        is_file = where.endswith(".py")
        build = (
            _from_python_file(Path(where), name) if is_file else pkgutil.resolve_name(request.name)
        )
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import {request.name}: {error}") from error
    try:
        module = build if isinstance(build, nn.Module) else build()
    except TypeError as error:
        raise ValueError(
            f"Cannot call {request.name} without arguments ({error}). Name a function that builds "
            "it."
        ) from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{request.name} gives {type(module).__name__}, not a torch.nn.Module.")
    return Source(module, request.input_shape(_USUAL_SHAPE))


def _from_export(path: Path, request: Request) -> Source:
    if not request.trust_code:
        raise ValueError(
            f"{path} is a torch.export file, and opening one can run code. If you trust it, pass "
            "trust_code=True (--trust-code)."
        )
    with path.open("rb") as file:
        program = torch.export.load(file)
    inputs = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or inputs[0].meta["val"].ndim != 4:
        raise ValueError(f"{path} must take one (N, C, H, W) tensor.")
    example = program.example_inputs[0][0] if program.example_inputs else inputs[0].meta["val"]
    _, channels, height, width = map(int, example.shape)
    # Unflattened, it has its modules' names again.
    module = torch.export.unflatten(program)
    # Many graphs that were exported for a larger batch can take one image too.
    module.check_input_constraints = False
    return Source(module, request.input_shape((height, width, channels)))


def from_file(request: Request) -> Source:
    path = Path(request.name)
    if archive_holds(path, "/archive_format", "serialized_exported_program.json"):
        return _from_export(path, request)
    if is_torchscript(path):
        raise ValueError(
            f"{path} is TorchScript, which cannot be traced. Save it with torch.export."
        )
    module = read_checkpoint(path, trust_code=request.trust_code)
    if holds_network(module):
        return network_source(module, request)
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"{path} holds weights, but no network. Name the network as the model, and pass this "
            "file with weights= (--weights)."
        )
    return Source(module, request.input_shape(_USUAL_SHAPE))
