"""The pass that moves a small network's narrow layers to the planar layout of `ops.cpu.planar`."""

from math import prod

from jaxperturb.model.graph.node import Node
from jaxperturb.model.graph.rewrite import Rewrite
from jaxperturb.ops.cpu.kernels import NARROW
from jaxperturb.ops.windows import Window

# A network with more activations for each image runs too few images at once to fill a register.
_MAX_ACTIVATIONS = 2**16
# A network with at most this many channels in every convolution never leaves the planar layout.
_SLIM = 32
_PLANAR_SUFFIX = ":planar"
# These operators work in either layout.
_ANY_LAYOUT = ("relu", "hardtanh", "tanh", "sigmoid", "silu", "gelu", "max_pool", "sum_pool")


def _has_planar_kernel(node: Node) -> bool:
    if node.op == "conv":
        return node.setting("groups") == 1 and node.setting("window").dilation == (1, 1)
    return node.op == "gabor"


def _narrow_layers(rewrite: Rewrite) -> set[str]:
    """Return the names of the layers with so few channels that they are faster as planar."""
    layers = rewrite.matching("conv", "gabor")
    if all(_has_planar_kernel(node) and node.shape[2] <= _SLIM for node in layers):
        return {node.name for node in layers}
    narrow = (node for node in layers if _has_planar_kernel(node) and node.shape[2] <= NARROW)
    return {node.name for node in narrow if node.op == "gabor" or node.setting("window").is_dense}


def use_planar_kernels(rewrite: Rewrite) -> None:
    """Run narrow layers, the activations and pools after them, and linear layers as planar.

    Each such node is replaced by a planar node, and a "swap" back under the old name. A planar node
    reads the planar node before it directly, so most of the swaps are never read, and are pruned.
    """
    activations = sum(prod(shape) for shape in rewrite.shapes.values())
    narrow_layers = _narrow_layers(rewrite)
    if activations > _MAX_ACTIVATIONS or not narrow_layers:
        return

    readers = rewrite.count_readers()
    planar_names: dict[str, str] = {}  # for each node whose reader may take its planar form
    nodes = []
    for node in rewrite.nodes.values():
        is_linear_on_vectors = node.op == "linear" and len(node.shape) == 1
        if node.name in narrow_layers or is_linear_on_vectors:
            op = f"planar_{node.op}"
        elif node.op in _ANY_LAYOUT and node.inputs[0] in planar_names:
            op = node.op
        else:
            nodes.append(node)
            continue

        source = str(node.inputs[0])
        if source in planar_names:
            planar_source = planar_names[source]
        else:
            planar_source = f"{node.name}:planar input"
            nodes.append(Node(planar_source, "swap", (source,), rewrite.shapes[source]))
        name = node.name + _PLANAR_SUFFIX
        settings = tuple((key, value) for key, value in node.settings if key != "groups")
        nodes.append(Node(name, op, (planar_source, *node.inputs[1:]), node.shape, settings))
        nodes.append(Node(node.name, "swap", (name,), node.shape))
        # A value that is also read elsewhere, such as a named layer, must pass through its name.
        if readers[node.name] == 1:
            planar_names[node.name] = name

    rewrite.nodes = {node.name: node for node in nodes}
    rewrite.prune()
    _trim_unread_edges(rewrite, set(planar_names.values()))


def _trim_unread_edges(rewrite: Rewrite, may_shrink: set[str]) -> None:
    """Stop planar nodes from computing last rows and columns that nothing reads.

    For example, a 2×2 pool never reads the last of an odd number of rows. Going backwards, each
    node shrinks its source to the part that it reads, and fits its own padding to that size.
    """
    for name in reversed(list(rewrite.nodes)):
        node = rewrite.nodes[name]
        is_planar_map = name.endswith(_PLANAR_SUFFIX) and len(node.shape) == 3
        if not is_planar_map:
            continue
        source = rewrite.nodes[str(node.inputs[0])]
        settings = dict(node.settings)
        window: Window = settings.get("window", Window((1, 1)))  # an activation has none

        # Where the last window ends in the source. That can be beyond its edge, in the padding.
        (top, _), (left, _) = window.padding
        row_end, column_end = window._replace(padding=((top, 0), (left, 0))).input_size(node.shape)

        rows, columns, channels = source.shape
        if source.name in may_shrink:
            rows = max(1, min(row_end, rows))
            columns = max(1, min(column_end, columns))
            rewrite.nodes[source.name] = source._replace(shape=(rows, columns, channels))
        if "window" in settings:
            padding = (top, row_end - rows), (left, column_end - columns)
            settings["window"] = window._replace(padding=padding)
            rewrite.nodes[name] = node._replace(settings=tuple(settings.items()))
