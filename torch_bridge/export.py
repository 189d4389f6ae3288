"""Traces a module with `torch.export`, in a form that the lowerings can take."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from torch_bridge.errors import ConversionError
from torch_bridge.lowering.program import data_inputs, is_structural
from torch_bridge.lowering.registry import find_lowering
from torch_bridge.modules import evaluating, example_input


def export(module: nn.Module, input_shape: tuple[int, ...]) -> ExportedProgram:
    """Trace one (H, W, C) image through `module`, as in eval mode."""
    try:
        with evaluating(module), torch.no_grad():
            program = torch.export.export(module, (example_input(module, input_shape),))
    except ConversionError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConversionError(
            f"torch.export cannot trace the module on an (H, W, C) = {input_shape} image. Check "
            "that it takes that shape, and that its control flow does not depend on pixel values. "
            f"{type(error).__name__}: {reason}"
        ) from error

    # A second trace takes longer than the first, so only programs that need one get it.
    dynamic = _nodes_that_read_the_image(program)
    unknown = any(not is_structural(n) and not find_lowering(n.target) for n in dynamic)
    if unknown or _mutates_shared_memory(program.graph, dynamic):
        table = torch.export.default_decompositions()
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
