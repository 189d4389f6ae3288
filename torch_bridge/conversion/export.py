"""Tracing a module with `torch.export`, into a program that can be lowered."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import fx, nn
from torch.autograd import Function
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_bridge.conversion.constant_reads import RecordedReads, ReplayReads
from torch_bridge.conversion.custom_gradients import DetachUnderNoGrad, tracing_backward
from torch_bridge.conversion.lowering.program import (
    data_inputs,
    is_random,
    is_structural,
    unwrapped_name,
)
from torch_bridge.conversion.lowering.registry import find_lowering
from torch_bridge.conversion.modules import ScoresModule, evaluating, example_input, pick_scores
from torch_bridge.conversion.precision import consistent_cudnn_flags
from torch_bridge.errors import ConversionError


class _ScoresUnderModes(nn.Module):
    """Enters function modes within `forward`, as they must lie inside those of `torch.export`."""

    def __init__(self, scores: ScoresModule, modes: Sequence[TorchFunctionMode]) -> None:
        super().__init__()
        # Holding `scores` itself would add a level to the names of all weights and submodules.
        self.module = scores.module
        self.output = scores.output
        self.modes = modes
        self.training = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            return pick_scores(self.module(x), self.output)


@contextmanager
def as_conversion_error(
    input_shape: tuple[int, ...], summary: str, advice: str = ""
) -> Iterator[None]:
    """Raise any error from the user's module as a `ConversionError` that starts with `summary`."""
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConversionError(
            f"{summary} on an (H, W, C) = {input_shape} image. Check that it takes that shape"
            f"{advice}. {type(error).__name__}: {reason}"
        ) from error


def export(
    scores: ScoresModule,
    input_shape: tuple[int, ...],
    constant_reads: RecordedReads,
    autograd_functions: Sequence[type[Function]] | None = None,
    *,
    variables: Collection[str] = (),
    train_mode: TorchFunctionMode | None = None,
) -> ExportedProgram:
    """Trace one image through the module, by default as in eval mode.

    Args:
        scores: The module.
        input_shape: The (H, W, C) of the image.
        constant_reads: What the module reads from tensors that do not depend on the image.
        autograd_functions: The Functions whose `backward` goes into the trace. With any list, even
            an empty one, the trace also keeps the module's `no_grad`. None gives the plain trace.
        variables: The paths of the tensors that training changes. What reads them is lowered too.
        train_mode: The function mode under which to trace the module as it is, in place of
            eval mode.
    """
    keeps_gradient = autograd_functions is not None
    modes: list[TorchFunctionMode] = []
    if keeps_gradient:
        modes.append(DetachUnderNoGrad())
    if constant_reads:
        modes.append(ReplayReads(constant_reads))
    if train_mode:
        modes.append(train_mode)
    module = _ScoresUnderModes(scores, modes)
    advice = ", and that its control flow does not depend on pixel values"
    with (
        as_conversion_error(input_shape, "torch.export cannot trace the module", advice),
        consistent_cudnn_flags(),
        nullcontext() if train_mode else evaluating(module),
        torch.inference_mode(torch.is_inference_mode_enabled() and not keeps_gradient),
        torch.set_grad_enabled(keeps_gradient),
        tracing_backward(autograd_functions or ()),
    ):
        program = torch.export.export(module, (example_input(module, input_shape),))
    # Decomposing takes longer than the trace itself, so only programs that need it get it.
    return _decompose(program) if _needs_decomposing(program, variables) else program


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """Have PyTorch remove in-place operators, and rewrite unknown ones in simpler operators."""
    rules = torch.export.default_decompositions()
    with consistent_cudnn_flags():
        return program.run_decompositions(
            {op: rule for op, rule in rules.items() if not find_lowering(op)}
        )


def _needs_decomposing(program: ExportedProgram, variables: Collection[str]) -> bool:
    from_image = _nodes_to_lower(program, variables)
    all_known = all(is_structural(node) or find_lowering(node.target) for node in from_image)
    return not all_known or _mutates_shared_memory(program.graph, from_image)


def _nodes_to_lower(program: ExportedProgram, variables: Collection[str]) -> set[fx.Node]:
    """The nodes that depend on the image, or on one of the `variables`."""
    signature = program.graph_signature
    names = {*signature.user_inputs}
    names |= {
        s.arg.name for s in signature.input_specs if unwrapped_name(str(s.target)) in variables
    }
    images = {node for node in program.graph.nodes if node.name in names}
    from_image = set(images)
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        if is_random(node) or from_image.intersection(data_inputs(node)):  # noise is each image's
            from_image.add(node)
    return from_image - images


def _storages(node: fx.Node) -> list[StorageWeakRef]:
    """The memory behind a node's results. Views of one tensor have the same."""
    tensors = [t for t in pytree.tree_leaves(node.meta.get("val")) if isinstance(t, torch.Tensor)]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def _mutates_shared_memory(graph: fx.Graph, from_image: set[fx.Node]) -> bool:
    """Whether some in-place operator has an effect that its out-of-place form would not have.

    That is so if it changes an input of the program, or memory that is read later through a view.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    views: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is not None and schema.is_mutable:
            aliases = [alias for storage in _storages(node) for alias in views[storage]]
            readers = [user for alias in aliases for user in alias.users]
            is_read_later = any(position[reader] > position[node] for reader in readers)
            involves_image = not from_image.isdisjoint([node, *aliases])
            changes_an_input = any(alias.op == "placeholder" for alias in aliases)
            if changes_an_input or (is_read_later and involves_image):
                return True
        for storage in _storages(node):
            views[storage].append(node)
    return False
