"""The graph of a converted model, and how to run it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from jax import Array, lax

from jaxperturb.model.graph.operators import run_nodes

INPUT = "<input>"
_KINDS = {"einsum": "product", "conv": "conv", "gabor": "conv"}


class Node(NamedTuple):
    """One operator call. An input is the name of a node or a weight, or a literal number.

    Every value has a leading batch axis, which `shape` leaves out and axis settings count.
    """

    name: str
    op: str
    inputs: tuple[str | float, ...]
    shape: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...] = ()


class Layer(NamedTuple):
    """A named module's output.

    Attributes:
        name: The module's name. Its second call is "name@1", and so on.
        kind: The module's class name.
        node: The node that holds the value.
        shape: In the model's own framework, for a batch of one image.
        order: The axes longer than 1, from outermost to innermost in the node's array.
    """

    name: str
    kind: str
    node: str
    shape: tuple[int, ...]
    order: tuple[int, ...]


class Step(NamedTuple):
    """An operation that depends on the image, in a converted model or in a JAX function.

    Attributes:
        name: As `Layer.node` has it.
        inputs: The steps that it reads, with None for whatever does not depend on the image.
        shape: Of its result for one image.
        kind: "product" for a matrix product as in attention, "conv" for a convolution, or "".
        parts: For a concatenation, each input's length along the axis.
    """

    name: str
    inputs: tuple[str | None, ...]
    shape: tuple[int, ...]
    kind: str = ""
    parts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Graph:
    """Nodes in running order. Equal graphs share their compiled programs.

    `buffers` names the weights that are not trained, such as statistics. They have no gradient.
    """

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    output: str
    layers: tuple[Layer, ...] = ()
    buffers: tuple[str, ...] = ()

    @cached_property
    def _hash(self) -> int:
        return hash((self.input_shape, self.nodes, self.output))

    def __hash__(self) -> int:
        return self._hash  # `jit` asks on every call

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes on {self.input_shape})"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {INPUT: self.input_shape} | {node.name: node.shape for node in self.nodes}

    def value_count(self, weights: Mapping[str, Array]) -> int:
        """The values that one image's forward pass makes, a Gabor layer's responses included."""
        gabors = [node for node in self.nodes if node.op == "gabor"]
        responses = [prod(n.shape[:2]) * len(weights[str(n.inputs[1])]) for n in gabors]
        return sum(map(prod, self.shapes.values())) + sum(responses)

    def dataflow(self, weights: Mapping[str, Array]) -> tuple[Step, ...]:
        def step(node: Node) -> Step:
            inputs = tuple(str(name) if name in self.shapes else None for name in node.inputs)
            parts: tuple[int, ...] = ()
            if node.op == "concatenate":
                axis, names = dict(node.settings)["axis"], map(str, node.inputs)
                shapes = (weights[n].shape if n in weights else (1, *self.shapes[n]) for n in names)
                parts = tuple(shape[axis] for shape in shapes)
            kind = _KINDS.get(node.op.rpartition("_")[2], "")  # the fast forms have a prefix
            return Step(node.name, inputs, node.shape, kind, parts)

        return tuple(map(step, self.nodes))

    def __call__(self, weights: Mapping[str, Array], x: Array) -> Array:
        return self.probe(weights, x, {})[0]

    def probe(
        self, weights: Mapping[str, Array], x: Array, nudges: Mapping[str, Array | None]
    ) -> tuple[Array, dict[str, Array]]:
        """Run on a batch, and return the values of the nodes in `nudges` too.

        A nudge is added to its node's value, so the gradient of a zero nudge is that node's.
        """
        values = dict(weights)
        values |= {name: lax.stop_gradient(values[name]) for name in self.buffers if name in values}
        nudge = nudges.get(INPUT)
        values[INPUT] = x if nudge is None else x + nudge.reshape(x.shape)
        run_nodes(self.nodes, values, nudges)
        return values[self.output], {name: values[name] for name in nudges}


def prune(
    nodes: Iterable[Node], weights: Mapping[str, Any], outputs: Iterable[str]
) -> tuple[tuple[Node, ...], dict[str, Any]]:
    """The nodes and weights that `outputs` depend on."""
    needed: set[str | float] = set(outputs)
    kept = []
    for node in reversed(list(nodes)):
        if node.name in needed:
            needed.update(node.inputs)
            kept.append(node)
    return tuple(reversed(kept)), {name: w for name, w in weights.items() if name in needed}
