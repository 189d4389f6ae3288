"""Lowerings of the two operators that mark a custom `backward` in a trace.

`torch_bridge.conversion.custom_gradients` puts them there, and explains them.
"""

from dataclasses import replace

from jaxperturb.model.graph.structure import prune
from torch_bridge.conversion.lowering.builder import Builder, Operand, Value
from torch_bridge.conversion.lowering.registry import LOWERINGS


def _gradient_of(b: Builder, y: Value) -> Value:
    """Add the placeholder: a reshape to the same shape, which no other lowering emits."""
    shape = y.sizes(y.order)
    return replace(y, node=b.emit("reshape", [b.arrange(y, y.order)], shape, to=shape))


def _custom_backward(
    b: Builder, y: Operand, x: Operand, y_gradient: Operand, x_gradient: Operand
) -> Operand:
    """Add a custom VJP node, which holds the nodes that compute `x_gradient` from `y_gradient`."""
    if not (isinstance(y, Value) and isinstance(x, Value) and isinstance(y_gradient, Value)):
        return y  # `x` is a weight.
    result = b.arrange(x_gradient, x.order)
    ancestors, _ = prune(b.nodes.values(), {}, [result])
    backward_nodes = []
    from_gradient = {y_gradient.node}
    for node in ancestors:
        if from_gradient.intersection(node.inputs):
            from_gradient.add(node.name)
            backward_nodes.append(node)

    # Whatever else those nodes read comes from the forward pass, and must be saved for them.
    names = [result, *(name for node in backward_nodes for name in node.inputs)]
    saved = [n for n in dict.fromkeys(names) if isinstance(n, str) and n not in from_gradient]
    return b.apply(
        "custom_backward",
        [b.arrange(y, y_gradient.order), b.arrange(x, x.order), *saved],
        y.shape,
        y_gradient.order,
        nodes=tuple(backward_nodes),
        reads=(y_gradient.node, *saved),
        result=result,
    )


LOWERINGS["jaxperturb.gradient_of"] = _gradient_of
LOWERINGS["jaxperturb.custom_backward"] = _custom_backward
