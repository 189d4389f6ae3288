"""A network in two stages on a CPU: the early layers image by image, and the rest at once.

Early layers have large feature maps and few weights, and one image's maps stay in the cache. Late
layers have small maps and many weights, which many images should share the reading of.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple

import jax
from jax import Array, lax

from jaxperturb.model.graph.node import INPUT, KEYS, Node
from jaxperturb.model.graph.operators import run_nodes
from jaxperturb.ops.cpu.kernel_choice import SMALL_MAP_PIXELS
from jaxperturb.runtime.devices import power_of_two_within
from jaxperturb.types import AnyArray, PyTree

# With fewer activations than this in one image's early layers, a whole chunk stays in the cache.
_MIN_EARLY_VALUES = 2**20
# A feature map with fewer pixels makes, by itself, too few rows for an efficient matrix product.
_MIN_EARLY_PIXELS = 2**11
# An activation costs about this many times the memory traffic of a weight, which is only read.
_ACTIVATION_TRAFFIC = 3
# The most images in a chunk, and the most activations that their late layers may have.
_MAX_IMAGES = 16
_MAX_LATE_VALUES = 2**26
# For its backward pass, each of these operators saves at most a byte for each value.
_SAVE_ONLY_BYTES = ("frozen_conv", "lean_relu", "unrolled_max_pool", "add")


class Stages(NamedTuple):
    """How a graph is divided.

    Attributes:
        early: How many of its first nodes run image by image. Later nodes read only the last.
        images: How many images are worth running together, if no gradient is taken.
    """

    early: int
    images: int


def _possible_cuts(nodes: Sequence[Node]) -> Iterator[int]:
    """Yield each count of first nodes of which only the last is read later, up to a small map."""
    last_reader = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    reach = last_reader.get(INPUT, 0)
    for index, node in enumerate(nodes):
        if reach <= index and len(node.shape) == 3:
            yield index + 1
            if prod(node.shape[:2]) <= SMALL_MAP_PIXELS:
                return
        reach = max(reach, last_reader.get(node.name, len(nodes)))


def plan_stages(nodes: Sequence[Node], weights: Mapping[str, AnyArray]) -> Stages | None:
    """Divide a frozen graph where that saves the most memory traffic, or return None."""
    if any(KEYS in node.inputs for node in nodes):
        return None

    def weights_read(node: Node) -> int:
        return max((weights[str(name)].size for name in node.inputs if name in weights), default=0)

    activations = list(accumulate((prod(node.shape) for node in nodes), initial=0))
    read = list(accumulate(map(weights_read, nodes), initial=0))
    early = max(
        _possible_cuts(nodes),
        key=lambda cut: _ACTIVATION_TRAFFIC * activations[cut] - read[cut],
        default=0,
    )
    maps = [prod(node.shape[:2]) for node in nodes[:early] if len(node.shape) == 3]
    if activations[early] < _MIN_EARLY_VALUES or max(maps) < _MIN_EARLY_PIXELS:
        return None
    late_values = max(activations[-1] - activations[early], 1)
    return Stages(early, power_of_two_within(_MAX_LATE_VALUES / late_values, _MAX_IMAGES))


def _at_once(nodes: tuple[Node, ...], weights: Mapping[str, Array], x: Array) -> Array:
    values = {**weights, INPUT: x}
    run_nodes(nodes, values, {})
    return values[nodes[-1].name]


def _in_turn(nodes: tuple[Node, ...], weights: Mapping[str, Array], x: Array) -> Array:
    return lax.map(lambda image: _at_once(nodes, weights, image[None])[0], x)


_in_turn_unless_differentiated = jax.custom_vjp(_in_turn, nondiff_argnums=(0,))


def _forward(nodes: tuple[Node, ...], weights: Mapping[str, Array], x: Array) -> PyTree:
    return jax.vjp(partial(_at_once, nodes, weights), x)


def _backward(nodes: tuple[Node, ...], pull_back: PyTree, gradient: Array) -> tuple[None, Array]:
    return None, pull_back(gradient)[0]


_in_turn_unless_differentiated.defvjp(_forward, _backward)


def image_by_image(nodes: tuple[Node, ...], weights: Mapping[str, Array], x: Array) -> Array:
    """Return the last node's value for a batch.

    For a gradient, the loop copies all that each image saves. Unless that is only bytes, the copies
    cost more than the cache gains, and the gradient takes the batch at once.
    """
    if all(node.op in _SAVE_ONLY_BYTES for node in nodes):
        return _in_turn(nodes, weights, x)
    return _in_turn_unless_differentiated(nodes, weights, x)
