"""The graph of a converted model, and how to run it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.model.graph.node import INPUT, KEYS, Node
from jaxperturb.model.graph.operators import perturbed, run_nodes
from jaxperturb.model.graph.stages import Stages, image_by_image
from jaxperturb.ops.noise import sample_keys

Weight = TypeVar("Weight")

# The `Step.kind` of the operators that have one.
_STEP_KINDS = {"einsum": "product", "conv": "conv", "gabor": "conv"}


class Layer(NamedTuple):
    """The output of a named module.

    Attributes:
        name: The module's name. Its second call is "name@1", and so on.
        kind: The module's class name.
        node: The name of the node that holds the output.
        shape: The output's shape in the model's own framework, for a batch of one image.
        order: The axes of `shape` that are longer than 1, in the order that the node's array has.
    """

    name: str
    kind: str
    node: str
    shape: tuple[int, ...]
    order: tuple[int, ...]


class Operation(NamedTuple):
    """An operation that depends on the image, in a converted model or in a JAX function.

    Attributes:
        name: The operation's name, which `Layer.node` refers to.
        inputs: The names of the steps that it reads. None is a value that is independent of the
            image.
        shape: The shape of its result for one image.
        kind: "product" for a matrix product as in attention, "conv" for a convolution, or "".
        parts: For a concatenation, the length of each input along the joined axis.
    """

    name: str
    inputs: tuple[str | None, ...]
    shape: tuple[int, ...]
    kind: str = ""
    parts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Graph:
    """A network without its weights. Equal graphs share their compiled programs.

    Attributes:
        input_shape: The (H, W, C) of one image.
        nodes: The operator calls, in the order in which they run.
        output: The name of the node that holds the logits.
        layers: The outputs of the named modules.
        buffers: The names of weights that are not trained, such as BatchNorm's statistics. They
            have no gradient.
        stages: How a frozen form's forward pass is divided on a CPU, if it is.
    """

    input_shape: tuple[int, ...]
    nodes: tuple[Node, ...]
    output: str
    layers: tuple[Layer, ...] = ()
    buffers: tuple[str, ...] = ()
    stages: Stages | None = None

    @cached_property
    def _hash(self) -> int:
        return hash((self.input_shape, self.nodes, self.output))

    def __hash__(self) -> int:
        return self._hash  # cached, since `jit` hashes the graph on every call

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes on {self.input_shape})"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of the input and of each node, by name, without the batch axis."""
        return {INPUT: self.input_shape} | {node.name: node.shape for node in self.nodes}

    @cached_property
    def is_random(self) -> bool:
        """Whether a node draws noise."""
        return any(KEYS in node.inputs for node in self.nodes)

    def activation_count(self, weights: Mapping[str, Array]) -> int:
        """Count the values in one image's activations, with a Gabor layer's filter responses."""
        count = sum(prod(shape) for shape in self.shapes.values())
        for node in self.nodes:
            if node.op == "gabor":
                # The mixing matrix has a row for each response at one pixel.
                mixing = weights[str(node.inputs[1])]
                count += prod(node.shape[:2]) * len(mixing)
        return count

    def dataflow(self, weights: Mapping[str, Array]) -> tuple[Operation, ...]:
        """Describe each node as a `Operation`, which is how a JAX function is described too."""

        def full_shape(name: str) -> tuple[int, ...]:
            return weights[name].shape if name in weights else (1, *self.shapes[name])

        steps = []
        for node in self.nodes:
            inputs = tuple(str(name) if name in self.shapes else None for name in node.inputs)
            parts: tuple[int, ...] = ()
            plain_op = node.op.split("_")[-1]  # a fast form has a prefix, as in "frozen_conv"
            if plain_op == "concatenate":
                parts = tuple(full_shape(str(name))[node.setting("axis")] for name in node.inputs)
            steps.append(
                Operation(node.name, inputs, node.shape, _STEP_KINDS.get(plain_op, ""), parts)
            )
        return tuple(steps)

    def __call__(self, weights: Mapping[str, Array], x: Array, key: Array | None = None) -> Array:
        """Return the logits of a batch of normalised images."""
        logits, _ = self.probe(weights, x, {}, key)
        return logits

    def probe(
        self,
        weights: Mapping[str, Array],
        x: Array,
        perturbations: Mapping[str, Array | None],
        key: Array | None = None,
    ) -> tuple[Array, dict[str, Array]]:
        """Return a batch's logits, and the values of the nodes that `perturbations` names.

        A perturbation that is not None is added to its node's value. So the gradient with respect
        to a perturbation of zeros is the gradient at that node. A graph that `is_random` needs a
        `key`: one for the batch, or one for each image.
        """
        values = dict(weights)
        if key is not None:
            values[KEYS] = key.ravel() if key.shape else sample_keys(key, jnp.arange(len(x)))
        values |= {name: lax.stop_gradient(values[name]) for name in self.buffers if name in values}
        values[INPUT] = perturbed(x, perturbations.get(INPUT))
        early = self.nodes[: self.stages.early] if self.stages and len(x) > 1 else ()
        if early and not any(node.name in perturbations for node in early):
            read = {name: values[name] for name in prune(early, weights, [early[-1].name])[1]}
            values[early[-1].name] = image_by_image(early, read, values[INPUT])
            run_nodes(self.nodes[len(early) :], values, perturbations)
        else:
            run_nodes(self.nodes, values, perturbations)
        return values[self.output], {name: values[name] for name in perturbations}


def prune(
    nodes: Iterable[Node], weights: Mapping[str, Weight], outputs: Iterable[str]
) -> tuple[tuple[Node, ...], dict[str, Weight]]:
    """Return only the nodes and the weights that `outputs` depend on."""
    needed: set[str | float] = set(outputs)
    needed_nodes = []
    for node in reversed(list(nodes)):
        if node.name in needed:
            needed.update(node.inputs)
            needed_nodes.append(node)
    needed_weights = {name: weight for name, weight in weights.items() if name in needed}
    return tuple(reversed(needed_nodes)), needed_weights


def fold_weights(graph: Graph, weights: Mapping[str, Array]) -> tuple[Graph, dict[str, Array]]:
    """Compute the nodes that depend on weights alone, and make their values weights.

    Returns the other nodes as a graph, and the weights that it reads.
    """
    from_image = {INPUT, KEYS}
    for node in graph.nodes:
        if not from_image.isdisjoint(node.inputs):
            from_image.add(node.name)
    values = dict(weights)
    run_nodes((node for node in graph.nodes if node.name not in from_image), values, {})
    remaining = [node for node in graph.nodes if node.name in from_image]
    nodes, values = prune(remaining, values, [graph.output])
    layers = tuple(layer for layer in graph.layers if layer.node in from_image)
    return replace(graph, nodes=nodes, layers=layers), values
