"""From a lowered trace to the graph of its logits, and that graph's weights."""

from collections.abc import Collection

import jax
from jax import Array
from torch import nn

from jaxperturb.model.graph import INPUT, Graph
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.heads import TaskName
from jaxperturb.ops.backend import default_device
from torch_bridge.conversion.lowering.builder import Builder, Shape, Value
from torch_bridge.conversion.lowering.program import Lowerer
from torch_bridge.errors import ConversionError
from torch_bridge.tensors import card_of


def find_logits(b: Builder, scores: object, task: TaskName | None) -> tuple[str, TaskName | None]:
    """Return the node of the (batch, outputs) logits behind the module's scores, and their task."""
    if not isinstance(scores, Value):
        raise ConversionError("The module's output does not depend on the image.")
    if len(scores.order) > 1:
        raise ConversionError(
            f"The module returns shape {scores.shape} for one image; a classifier returns "
            "(1, classes). Does it lack its head?"
        )
    output_count = max(scores.shape, default=1)
    last = b.nodes.get(scores.node)
    while last and last.op in ("reshape", "cast"):
        last = b.nodes.get(str(last.inputs[0]))
    logits = scores.node
    # The head applies a softmax or sigmoid itself, and a second would flatten the probabilities.
    if last and last.op in ("softmax", "sigmoid") and task != "regression":
        if last.op == "softmax" and task == "multilabel":
            raise ConversionError(
                "The module ends in a softmax, so its labels are not independent."
            )
        logits = str(last.inputs[0])
        if last.op == "sigmoid" and output_count > 1 and task is None:
            task = "multilabel"
    return b.arrange(Value.of(logits, (output_count,), (0,)), (0,)), task


def build_graph(
    lowerer: Lowerer, module: nn.Module, shape: Shape, logits: str, keep: Collection[str] = ()
) -> tuple[Graph, dict[str, Array]]:
    """Return the graph and its weights, with only what `logits` and `keep` depend on."""
    builder = lowerer.builder
    nodes, weights = prune(builder.nodes.values(), builder.weights, [logits, *keep])
    kept = {INPUT, *(node.name for node in nodes)}
    layers = tuple(layer for layer in lowerer.layers(module) if layer.node in kept)
    buffers = tuple(name for name in builder.buffers if name in weights)
    return Graph(shape, nodes, logits, layers, buffers), _on_one_device(weights, module)


def _on_one_device(weights: dict[str, Array], module: nn.Module) -> dict[str, Array]:
    """Bring the constants that tracing made to the module's card, unless the user chose another."""
    cards = filter(None, map(card_of, (*module.parameters(), *module.buffers())))
    card = next(cards, None)
    if card is None:
        return weights
    return jax.device_put(weights, default_device() if jax.default_device.value else card)
