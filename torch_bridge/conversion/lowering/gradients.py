"""A Function's own `backward`, as `torch_bridge.conversion.own_gradients` marks it in a trace."""

from dataclasses import replace

from jaxperturb.model.graph.structure import prune
from torch_bridge.conversion.lowering.builder import Builder, Operand, Value
from torch_bridge.conversion.lowering.registry import LOWERINGS


def _gradient_of(b: Builder, y: Value) -> Value:
    """A reshape to the same shape, which nothing else emits. It only holds the gradient's place."""
    shape = y.sizes(y.order)
    return replace(y, node=b.emit("reshape", [b.arrange(y, y.order)], shape, to=shape))


def _custom_backward(
    b: Builder, y: Operand, x: Operand, arriving: Operand, leaving: Operand
) -> Operand:
    """The nodes that follow from the arriving gradient move into one node of the forward pass."""
    if not (isinstance(y, Value) and isinstance(x, Value) and isinstance(arriving, Value)):
        return y  # `x` is a weight
    result = b.arrange(leaving, x.order)
    nodes, inner = [], {arriving.node}
    for node in prune(b.nodes.values(), {}, [result])[0]:
        if inner.intersection(node.inputs):
            inner.add(node.name)
            nodes.append(node)
    read = [result, *(name for node in nodes for name in node.inputs)]
    saved = list(dict.fromkeys(n for n in read if isinstance(n, str) and n not in inner))
    inputs = [b.arrange(y, arriving.order), b.arrange(x, x.order), *saved]
    rule = {"nodes": tuple(nodes), "reads": (arriving.node, *saved), "result": result}
    return b.apply("custom_backward", inputs, y.shape, arriving.order, **rule)


LOWERINGS["jaxperturb.gradient_of"] = _gradient_of
LOWERINGS["jaxperturb.custom_backward"] = _custom_backward
