"""A graph that is being rewritten."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxperturb.model.graph.structure import Graph, Node, prune


class Rewrite:
    """Nodes keep their names wherever their value stays the same."""

    def __init__(self, graph: Graph, weights: Mapping[str, Array], outputs: Collection[str]):
        self.nodes = {node.name: node for node in graph.nodes}
        self.shapes: dict[Any, tuple[int, ...]] = dict(graph.shapes)
        self.weights: dict[Any, Any] = dict(weights)
        self.outputs = outputs

    def matching(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.op in ops]

    def readers(self) -> Counter[str | float]:
        return Counter([*self.outputs, *(i for node in self.nodes.values() for i in node.inputs)])

    def with_private_source(self, op: str) -> Iterator[tuple[Node, Node | None]]:
        """Each `op` node, and the node that feeds it if nothing else reads that one."""
        readers = self.readers()
        for node in self.matching(op):
            source = node.inputs[0]
            yield node, self.nodes.get(str(source)) if readers[source] == 1 else None

    def read(self, names: Collection[str | float]) -> list[np.ndarray]:
        return [np.asarray(self.weights[name]) for name in names]

    def store(self, node: Node, **arrays: np.ndarray) -> list[str]:
        named = {f"{node.name}:{role}": array for role, array in arrays.items()}
        self.weights |= named
        return list(named)

    def prune(self) -> None:
        nodes, self.weights = prune(self.nodes.values(), self.weights, self.outputs)
        self.nodes = {node.name: node for node in nodes}
