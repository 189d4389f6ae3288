"""A user's own network: a function that builds it, a `torch.export` file, or a pickled module."""

import pkgutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from torch_bridge.loading.checkpoints import archive_holds, is_torchscript, read_checkpoint
from torch_bridge.loading.source import Request, Source
from torch_bridge.loading.training_checkpoints import checkpoint_source, holds_network

# A module does not say what it takes, so without an `input_shape` it gets ImageNet's.
_DEFAULT_SHAPE = (224, 224, 3)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file, which may import those beside it. Its `__main__` part is not run."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    spec = spec_from_file_location(f"jaxperturb_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # true of any name that ends in .py
    script = module_from_spec(spec)
    sys.modules[spec.name] = script
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(script)
    finally:
        sys.path.remove(folder)
    return script


def from_function(request: Request) -> Source:
    """Load package.module:name or file.py:name.

    The name is that of an `nn.Module`, or of a class or function that builds one without arguments.
    """
    location, _, attribute = request.name.rpartition(":")
    try:
        if location.endswith(".py"):
            named = attrgetter(attribute)(_import_file(Path(location)))
        else:
            named = pkgutil.resolve_name(request.name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import {request.name}: {error}") from error
    try:
        module = named if isinstance(named, nn.Module) else named()
    except TypeError as error:
        raise ValueError(
            f"Cannot call {request.name} without arguments ({error}). Name a function that builds "
            "it."
        ) from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{request.name} gives {type(module).__name__}, not a torch.nn.Module.")
    return Source(module, request.input_shape(_DEFAULT_SHAPE))


def _from_export(path: Path, request: Request) -> Source:
    """Load a file from `torch.export.save`. Its example input gives the default input shape."""
    if not request.trust_code:
        raise ValueError(
            f"{path} is a torch.export file, and opening one can run code. If you trust it, pass "
            "trust_code=True (--trust-code)."
        )
    with path.open("rb") as file:
        program = torch.export.load(file)
    input_names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.nodes if node.name in input_names]
    if len(inputs) != 1 or inputs[0].meta["val"].ndim != 4:
        raise ValueError(f"{path} must take one (N, C, H, W) tensor.")
    example = program.example_inputs[0][0] if program.example_inputs else inputs[0].meta["val"]
    _, channels, height, width = map(int, example.shape)
    # Unflattening restores the submodules, whose names become the names of the layers.
    module = torch.export.unflatten(program)
    # Many graphs that were exported for a larger batch can take one image too.
    module.check_input_constraints = False
    return Source(module, request.input_shape((height, width, channels)))


def from_file(request: Request) -> Source:
    """Load a `torch.export` file, a pickled module, or a checkpoint of a training."""
    path = Path(request.name)
    if archive_holds(path, "/archive_format", "serialized_exported_program.json"):
        return _from_export(path, request)
    if is_torchscript(path):
        raise ValueError(
            f"{path} is TorchScript, which cannot be traced. Save it with torch.export."
        )
    content = read_checkpoint(path, trust_code=request.trust_code)
    if holds_network(content):
        return checkpoint_source(content, request)
    if not isinstance(content, nn.Module):
        raise ValueError(
            f"{path} holds weights, but no network. Name the network as the model, and pass this "
            "file with weights= (--weights)."
        )
    return Source(content, request.input_shape(_DEFAULT_SHAPE))
