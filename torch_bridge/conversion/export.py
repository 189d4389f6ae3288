"""Traces a module with `torch.export`, in a form that the lowerings can take."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_bridge.conversion.constant_reads import Answers, ReplayReads
from torch_bridge.conversion.lowering.program import data_inputs, is_structural
from torch_bridge.conversion.lowering.registry import find_lowering
from torch_bridge.conversion.modules import Scores, evaluating, example_input
from torch_bridge.conversion.own_gradients import DetachWithoutGradients, tracing_backward
from torch_bridge.conversion.precision import agreeing_interfaces
from torch_bridge.errors import ConversionError


class _Tracing(nn.Module):
    """`scores` under function modes, which must lie inside those of `torch.export`."""

    def __init__(self, scores: Scores, modes: Sequence[TorchFunctionMode]) -> None:
        super().__init__()
        self.module, self.output, self.modes = scores.module, scores.output, modes
        self.training = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            return Scores.forward(self, x)  # type: ignore[arg-type]


@contextmanager
def naming_failures(input_shape: tuple[int, ...], what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConversionError(
            f"{what} on an (H, W, C) = {input_shape} image. Check that it takes that shape"
            f"{advice}. {type(error).__name__}: {reason}"
        ) from error


def export(
    scores: Scores,
    input_shape: tuple[int, ...],
    answers: Answers,
    functions: Sequence[Any] | None = None,
) -> ExportedProgram:
    """Trace one (H, W, C) image through the module, as in eval mode.

    Args:
        answers: What the module reads from tensors that do not depend on the image.
        functions: To keep the module's own gradient, its Functions. Its `no_grad` is then kept too.
    """
    keeps_gradient = functions is not None
    modes: list[TorchFunctionMode] = [DetachWithoutGradients()] if keeps_gradient else []
    module = _Tracing(scores, [*modes, ReplayReads(answers)] if answers else modes)
    advice = ", and that its control flow does not depend on pixel values"
    with (
        naming_failures(input_shape, "torch.export cannot trace the module", advice),
        agreeing_interfaces(),
        evaluating(module),
        torch.inference_mode(torch.is_inference_mode_enabled() and not keeps_gradient),
        torch.set_grad_enabled(keeps_gradient),
        tracing_backward(functions or ()),
    ):
        program = torch.export.export(module, (example_input(module, input_shape),))

    # A second trace takes longer than the first, so only programs that need one get it.
    dynamic = _nodes_that_read_the_image(program)
    unknown = any(not is_structural(n) and not find_lowering(n.target) for n in dynamic)
    if unknown or _mutates_shared_memory(program.graph, dynamic):
        table = torch.export.default_decompositions()
        with agreeing_interfaces():
            program = program.run_decompositions(
                {op: rule for op, rule in table.items() if not find_lowering(op)}
            )
    return program


def _nodes_that_read_the_image(program: ExportedProgram) -> set[fx.Node]:
    images = {n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs}
    dynamic = set(images)
    for node in program.graph.nodes:
        if node.op == "call_function" and dynamic.intersection(data_inputs(node)):
            dynamic.add(node)
    return dynamic - images


def _storages(node: Any) -> list[StorageWeakRef]:
    tensors = [t for t in pytree.tree_leaves(node.meta.get("val")) if isinstance(t, torch.Tensor)]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def _mutates_shared_memory(graph: fx.Graph, dynamic: set[fx.Node]) -> bool:
    """Whether some in-place operator cannot be read as its pure twin."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    views: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is not None and schema.is_mutable:
            aliases = [alias for storage in _storages(node) for alias in views[storage]]
            read_later = any(position[user] > position[node] for a in aliases for user in a.users)
            touches_image = dynamic.intersection([node, *aliases])
            if (read_later and touches_image) or any(a.op == "placeholder" for a in aliases):
                return True
        for storage in _storages(node):
            views[storage].append(node)
    return False
