"""The graph of a converted model, and how to run it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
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
    """A named module's output: its node, its shape in PyTorch, and the order of its axes here."""

    name: str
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

    def __call__(
        self,
        weights: Mapping[str, Array],
        x: Array,
        hooks: Mapping[str, Callable[[Array], Array]] | None = None,
    ) -> Array:
        """Run on a batch. A hook, named for a node, sees that node's value and replaces it."""
        hooks = hooks or {}
        values = {**weights, INPUT: hooks[INPUT](x) if INPUT in hooks else x}
        for node in self.nodes:
            inputs = [values[i] if isinstance(i, str) else i for i in node.inputs]
            value = find_operator(node.op)(*inputs, **dict(node.settings))
            values[node.name] = hooks[node.name](value) if node.name in hooks else value
        return values[self.output]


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
