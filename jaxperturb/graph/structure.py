"""The graph of a converted model, and how to run it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from jax import Array

from jaxperturb.graph.operators import find_operator

INPUT = "<input>"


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


@dataclass(frozen=True)
class Graph:
    """Nodes in running order. Equal graphs share their compiled programs."""

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    output: str
    layers: tuple[Layer, ...] = ()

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

    def __call__(self, weights: Mapping[str, Array], x: Array) -> Array:
        return self.probe(weights, x, {})[0]

    def probe(
        self, weights: Mapping[str, Array], x: Array, nudges: Mapping[str, Array | None]
    ) -> tuple[Array, dict[str, Array]]:
        """Run on a batch, and return the values of the nodes in `nudges` too.

        A nudge is added to its node's value, so the gradient of a zero nudge is that node's.
        """
        values = dict(weights)

        def store(name: str, value: Array) -> None:
            nudge = nudges.get(name)
            values[name] = value if nudge is None else value + nudge.reshape(value.shape)

        store(INPUT, x)
        for node in self.nodes:
            inputs = [values[i] if isinstance(i, str) else i for i in node.inputs]
            store(node.name, find_operator(node.op)(*inputs, **dict(node.settings)))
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
