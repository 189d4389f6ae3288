"""Tracing a module for training: in train mode and in eval mode, with its weights as variables.

An ordinary conversion computes in advance whatever depends on weights alone, such as a class token
or a weight-normalised kernel. Here that is lowered too, so that the gradient reaches every weight.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import UnflattenedModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jaxperturb.checks import some
from jaxperturb.io.images import sample_images
from jaxperturb.model.entries import Entry, Role, Weights
from jaxperturb.model.graph import Graph
from jaxperturb.model.heads import TaskName
from jaxperturb.model.network import BatchNorm, Modes
from torch_bridge.conversion.constant_reads import RecordReads
from torch_bridge.conversion.custom_gradients import find_autograd_functions
from torch_bridge.conversion.export import as_conversion_error, export
from torch_bridge.conversion.graphs import build_graph, find_logits
from torch_bridge.conversion.interpreter import weights_to_run
from torch_bridge.conversion.lowering.builder import Shape
from torch_bridge.conversion.lowering.program import Lowerer, Variables, unwrapped_name
from torch_bridge.conversion.modules import ScoresModule, evaluating, named_tensors, pixels_for
from torch_bridge.conversion.self_check import random_state, with_exact_gradients
from torch_bridge.errors import ConversionError

_COUNTER = "num_batches_tracked"
_STATISTICS = "running_mean", "running_var"
# The layouts in which linear layers and convolutions take their weights, by the number of axes.
_STORED_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


@torch.library.custom_op("jaxperturb::train_batch_norm", mutates_args=())
def _batch_norm_marker(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Marks a BatchNorm in train mode. PyTorch's own cannot be traced on one image."""
    return x.clone()


_batch_norm_marker.register_fake(lambda x, *others: torch.empty_like(x))


class _ReplaceBatchNorm(TorchFunctionMode):
    """Calls `replacement`, with the marker's arguments, in place of a BatchNorm in train mode."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is functional.batch_norm:
            bound = signature(func).bind(*args, **(kwargs or {}))
            bound.apply_defaults()
            x, mean, variance, weight, bias, training, momentum, eps = bound.args
            if training:
                return self._replacement(x, weight, bias, mean, variance, momentum, eps)
        return func(*args, **(kwargs or {}))


@contextmanager
def _in_train_mode(module: nn.Module) -> Iterator[None]:
    """Put the module in train mode, with BatchNorms that do not count their batches.

    A module that is in train mode already keeps any layers that the user has put in eval mode.
    """
    with ExitStack() as stack:
        if not module.training:
            stack.enter_context(evaluating(module))  # which puts every mode back afterwards
            module.train()
        for layer in module.modules():
            if _COUNTER in layer._buffers:
                stack.enter_context(patch.dict(layer._buffers, {_COUNTER: None}))
        yield


def _variables(module: nn.Module) -> Variables:
    """List the parameters and running statistics. Tied ones go by the first of their paths."""
    variables, first_paths = {}, dict[int, str]()
    for path, tensor in named_tensors(module).items():
        is_parameter = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if is_parameter or path.endswith(_STATISTICS):
            axes = _STORED_AXES.get(tensor.ndim, tuple(range(tensor.ndim)))
            role: Role = "parameter" if tensor.requires_grad else "constant"
            entry = Entry(tuple(tensor.shape), role if is_parameter else "statistic", axes)
            variables[path] = first_paths.setdefault(id(tensor), path), entry
    return variables


def _run(scores: ScoresModule, images: Tensor) -> Tensor:
    """Run the module with BatchNorm left out, and always with the same noise."""
    cards = [images.device] if images.is_cuda else []
    with torch.random.fork_rng(cards), _ReplaceBatchNorm(lambda x, *others: x.clone()):
        torch.default_generator.manual_seed(0)
        for card in cards:
            torch.cuda.default_generators[card.index].manual_seed(0)
        return torch.func.functional_call(scores, weights_to_run(scores), images.clone())


def _check_traceable(scores: ScoresModule, images: Tensor) -> None:
    """Refuse what a trace of one image would silently miss."""
    state_before = random_state()
    with torch.no_grad():
        first, second = (_run(scores, images[[0, other]])[0] for other in (0, 1))
    if random_state() != state_before:
        raise ConversionError(
            "In train mode the module draws from `random` or NumPy, and a trace would freeze that "
            "draw. Use PyTorch's generator, as in `torch.rand`."
        )
    if not torch.allclose(first, second, rtol=1e-4, atol=0, equal_nan=True):
        raise ConversionError(
            "In train mode the images of a batch affect each other, and not only through BatchNorm."
        )


def _trace(
    scores: ScoresModule, images: Tensor, shape: Shape, variables: Variables, mode: str
) -> Lowerer:
    """Trace and lower the module in the mode that it is in."""
    image = images[:1].clone().requires_grad_()
    with with_exact_gradients(), RecordReads(image) as recorder:
        functions = find_autograd_functions(_run(scores, image))
    marking = _ReplaceBatchNorm(_batch_norm_marker)
    program = export(
        scores, shape, recorder.constant_reads, functions, variables=variables, train_mode=marking
    )
    if mutated := list(program.graph_signature.buffers_to_mutate.values()):
        raise ConversionError(
            f"The module changes {some(list(map(unwrapped_name, mutated)))} as it runs. Training "
            "follows no such state but BatchNorm's."
        )
    with torch.no_grad():
        return Lowerer(program, shape, variables, prefix=f"{mode} ")


def _with_counter(norm: BatchNorm, module: nn.Module) -> BatchNorm:
    """Add what the trace does not show: the counter, and a momentum of None."""
    path = norm.mean.rpartition(".")[0]
    layer = module.get_submodule(path)
    if getattr(layer, _COUNTER, None) is None:
        return norm
    momentum = norm.momentum if getattr(layer, "momentum", 0) is not None else None
    return norm._replace(counter=f"{path}.{_COUNTER}".lstrip("."), momentum=momentum)


class Traced(NamedTuple):
    """A module's graphs, the constants that they read, and its tensors' names and entries."""

    modes: Modes
    constants: Weights
    tensors: Mapping[int, tuple[str, Entry]]

    def describe(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Entry], dict[str, str]]:
        """Return the `tensors` and the `keys` of a `ConvertedNetwork` with this state dict."""
        if missing := [key for key, tensor in state.items() if id(tensor) not in self.tensors]:
            raise ConversionError(
                f"{some(missing)} of the state dict are not the module's own tensors. Convert the "
                "module again, and without hooks on its state dict."
            )
        found = {key: self.tensors[id(tensor)] for key, tensor in state.items()}
        return dict(found.values()), {key: name for key, (name, _) in found.items()}


def _describe_tensors(
    module: nn.Module, variables: Variables, training: Graph
) -> dict[int, tuple[str, Entry]]:
    """As in PyTorch, a parameter that the logits do not depend on is left as it is."""
    read = {name for node in training.nodes for name in node.inputs}
    tensors: dict[int, tuple[str, Entry]] = {}
    for path, tensor in named_tensors(module).items():
        role: Role = "counter" if path.endswith(_COUNTER) else "constant"
        as_it_is = Entry(tuple(tensor.shape), role, tuple(range(tensor.ndim)))
        name, entry = variables.get(path, (path, as_it_is))
        if entry.role == "parameter" and name not in read:
            entry = entry._replace(role="constant")
        tensors.setdefault(id(tensor), (name, entry))
    return tensors


def trace_for_training(scores: ScoresModule, shape: Shape, task: TaskName) -> Traced:
    """Trace the module in both modes, for images of this (H, W, C)."""
    module = scores.module
    if isinstance(module, UnflattenedModule):
        raise ConversionError("A torch.export file holds one mode only. Train the module itself.")
    variables = _variables(module)
    with as_conversion_error(shape, "In train mode the module fails"), torch.inference_mode(False):
        images = pixels_for(module, sample_images(shape, 2))
        with _in_train_mode(module):
            _check_traceable(scores, images)
            training = _trace(scores, images, shape, variables, "train")
        with evaluating(module):
            evaluation = _trace(scores, images, shape, variables, "eval")

    def graph_of(lowerer: Lowerer) -> tuple[Graph, Weights]:
        logits, _ = find_logits(lowerer.builder, lowerer.output, task)
        moments = [norm.moments for norm in lowerer.builder.batch_norms]
        return build_graph(lowerer, module, shape, logits, moments)

    train_graph, train_constants = graph_of(training)
    eval_graph, eval_constants = graph_of(evaluation)
    batch_norms = tuple(_with_counter(norm, module) for norm in training.builder.batch_norms)
    return Traced(
        Modes(eval_graph, train_graph, batch_norms),
        {**train_constants, **eval_constants},
        _describe_tensors(module, variables, train_graph),
    )
