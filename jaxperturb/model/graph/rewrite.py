"""A mutable copy of a graph, for the passes that derive its fast forms."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from jax import Array

from jaxperturb.checks import is_traced
from jaxperturb.model.graph.node import Node
from jaxperturb.model.graph.structure import Graph, prune
from jaxperturb.types import AnyArray


class Rewrite:
    """A graph and its weights, which passes edit in place.

    A pass keeps a node's name wherever its value stays the same, so that layers can still be found.

    Attributes:
        nodes: The nodes by name, in the order in which they run.
        shapes: The shapes of the original graph's input and nodes, by name.
        weights: The weights by name.
        outputs: The names of the nodes whose values must remain.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Array], outputs: Collection[str]):
        self.nodes = {node.name: node for node in graph.nodes}
        self.shapes = dict(graph.shapes)
        self.weights: dict[str, AnyArray] = dict(weights)
        self.outputs = outputs

    def matching(self, *ops: str) -> list[Node]:
        """Return the nodes that call one of these operators."""
        return [node for node in self.nodes.values() if node.op in ops]

    def count_readers(self) -> Counter[str | float]:
        """Count how often each value is read. Being one of the `outputs` counts as once."""
        readers: Counter[str | float] = Counter(self.outputs)
        for node in self.nodes.values():
            readers.update(node.inputs)
        return readers

    def with_private_source(self, op: str) -> Iterator[tuple[Node, Node | None]]:
        """Yield each node that calls `op`, together with the node that is its first input.

        The second is None unless that input is a node that nothing else reads, which a pass is
        free to change.
        """
        readers = self.count_readers()
        for node in self.matching(op):
            source = node.inputs[0]
            if readers[source] == 1:
                yield node, self.nodes.get(str(source))
            else:
                yield node, None

    def read(self, name: str | float) -> AnyArray:
        """Return the weight that a node's input names. It is on the host, unless it is traced."""
        weight = self.weights[str(name)]
        return weight if is_traced(weight) else np.asarray(weight)

    def store(self, node: Node, role: str, weight: AnyArray) -> str:
        """Add a new weight for `node`, and return the name that it gets."""
        name = f"{node.name}:{role}"
        self.weights[name] = weight
        return name

    def prune(self) -> None:
        """Drop the nodes and the weights that the outputs no longer depend on."""
        nodes, self.weights = prune(self.nodes.values(), self.weights, self.outputs)
        self.nodes = {node.name: node for node in nodes}
