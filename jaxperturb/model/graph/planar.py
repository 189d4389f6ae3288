"""Move a small network's narrow layers to the planar kernels."""

from math import prod

from jaxperturb.model.graph.rewrite import Rewrite
from jaxperturb.model.graph.structure import Node
from jaxperturb.ops.cpu.kernels import NARROW
from jaxperturb.ops.windows import Window

# A network with more values for each image runs too few images at once to fill a register.
MOST_VALUES = 2**16
_TWIN = ":planar"
_ANY_LAYOUT = ("relu", "hardtanh", "tanh", "sigmoid", "silu", "gelu", "max_pool", "sum_pool")


def _is_narrow(node: Node) -> bool:
    settings = dict(node.settings)
    if node.op == "conv":
        window = settings["window"]
        dense = settings["groups"] == 1 and window.stride == window.dilation == (1, 1)
        return dense and node.shape[2] <= NARROW
    return node.op == "gabor" and node.shape[2] <= NARROW


def use_planar_kernels(rewrite: Rewrite) -> None:
    """Each node that moves gets a planar twin, which the next one reads directly."""
    small = sum(map(prod, rewrite.shapes.values())) <= MOST_VALUES
    if not small or not any(map(_is_narrow, rewrite.nodes.values())):
        return
    readers, twins, nodes = rewrite.readers(), dict[object, str](), []
    for node in rewrite.nodes.values():
        source, *weights = node.inputs or (None,)
        if _is_narrow(node) or (node.op == "linear" and len(node.shape) == 1):
            op, settings = f"planar_{node.op}", [s for s in node.settings if s[0] != "groups"]
        elif node.op in _ANY_LAYOUT and source in twins:
            op, settings = node.op, list(node.settings)
        else:
            nodes.append(node)
            continue
        if (planar_source := twins.get(source)) is None:
            planar_source = f"{node.name}:planar input"
            nodes.append(Node(planar_source, "swap", node.inputs[:1], rewrite.shapes[source]))
        twin = Node(node.name + _TWIN, op, (planar_source, *weights), node.shape, tuple(settings))
        nodes += [twin, Node(node.name, "swap", (twin.name,), node.shape)]
        # A value that is also read elsewhere, such as a named layer, must pass through its name.
        if readers[node.name] == 1:
            twins[node.name] = twin.name
    rewrite.nodes = {node.name: node for node in nodes}
    rewrite.prune()
    _trim_unread_edges(rewrite, set(twins.values()))


def _trim_unread_edges(rewrite: Rewrite, private: set[str]) -> None:
    """A pool leaves an odd row unread, and then the layers before it need not compute that row."""
    for name in reversed(list(rewrite.nodes)):
        node = rewrite.nodes[name]
        settings = dict(node.settings)
        if not node.name.endswith(_TWIN) or len(node.shape) != 3:
            continue
        source, window = rewrite.nodes[str(node.inputs[0])], settings.get("window", Window((1, 1)))
        ends = [
            (node.shape[a] - 1) * window.stride[a] + window.reach(a) + 1 - window.padding[a][0]
            for a in (0, 1)
        ]
        if source.name in private:
            size = (max(1, min(end, have)) for end, have in zip(ends, source.shape, strict=False))
            source = rewrite.nodes[source.name] = source._replace(shape=(*size, source.shape[2]))
        if "window" in settings:
            padding = tuple((window.padding[a][0], ends[a] - source.shape[a]) for a in (0, 1))
            settings["window"] = window._replace(padding=padding)
            rewrite.nodes[node.name] = node._replace(settings=tuple(settings.items()))
