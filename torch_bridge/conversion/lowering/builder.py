"""Building a graph, while tracking how each PyTorch tensor is laid out in it.

The model is traced on one image, and every array in the graph gains a leading batch axis. So any
batch size runs, and no image can affect another.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import torch

from jaxperturb.model.entries import Entry
from jaxperturb.model.graph import INPUT, Graph, Node
from jaxperturb.model.graph.node import KEYS
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.network import BatchNorm
from torch_bridge.tensors import to_jax

Shape = tuple[int, ...]
Axes = tuple[int, ...]


class NotLowerable(Exception):
    """A lowering cannot handle these arguments. The message completes "The operator X ..."."""


def long_axes(shape: Sequence[int]) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the image, or in a graph for training on a trained weight.

    Permuting its axes, and most reshapes, only change `shape` and `order`. No data moves until an
    operator needs another order, so a network stays channels-last throughout.

    Attributes:
        node: The name of the graph's node that holds the data.
        shape: The shape in PyTorch, for a batch of one image.
        order: The axes longer than 1, from outermost to innermost in the node's array. A feature
            map of shape (1, C, H, W) that is stored channels-last has the order (2, 3, 1).
    """

    node: str
    shape: Shape
    order: Axes

    @classmethod
    def of(cls, node: str, shape: Sequence[int], order: Sequence[int]) -> "Value":
        """Make a Value from an `order` that may also list axes of size 1."""
        return cls(node, tuple(shape), tuple(axis for axis in order if shape[axis] != 1))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def sizes(self, axes: Sequence[int]) -> Shape:
        """The size of each of `axes`."""
        return tuple(self.shape[axis] for axis in axes)

    def order_with(self, axes: Iterable[int]) -> Axes:
        """The present order, with those of `axes` that it lacks put in front."""
        return (*(axis for axis in axes if axis not in self.order), *self.order)

    def order_ending_in(self, last: int) -> Axes:
        """The present order, with the axis `last` moved to the innermost place."""
        return (*(axis for axis in self.order if axis != last), last)

    def with_rank(self, ndim: int) -> "Value":
        """Add leading axes of size 1, as broadcasting does, until there are `ndim` axes."""
        added = ndim - self.ndim
        order = tuple(axis + added for axis in self.order)
        return Value(self.node, (1,) * added + self.shape, order)


@dataclass(frozen=True)
class Complex:
    """A complex tensor that depends on the image. `parts` is its `view_as_real`."""

    parts: Value


# A tensor that depends on the image, or a constant one.
Operand = Value | torch.Tensor


class Builder:
    """Collects the nodes and weights of a graph.

    Args:
        input_shape: The (H, W, C) of an image.
        prefix: Begins the name of every constant, so that two graphs can share a dict of weights.

    Attributes:
        input: The image.
        nodes: The nodes so far, by name, in running order.
        weights: The constants so far, by name.
        buffers: The names of the weights that are not trained, and so get no gradient.
        entries: How each weight that is a whole tensor of the module is laid out.
        batch_norms: The BatchNorms in train mode that have running statistics.
        parameter_names: The state-dict keys of the module's parameters.
        traced_result: What the operator that is being lowered returned in the trace: tensors with
            the right shapes and types, but no values.
        reads_parameters: Whether that operator reads a constant that derives from a parameter.
    """

    def __init__(self, input_shape: Shape, prefix: str = "") -> None:
        height, width, channels = input_shape
        self.input = Value.of(INPUT, (1, channels, height, width), (2, 3, 1))
        self.nodes: dict[str, Node] = {}
        self.weights: dict[str, jax.Array] = {}
        self.buffers: list[str] = []
        self.entries: dict[str, Entry] = {}
        self.batch_norms: list[BatchNorm] = []
        self.parameter_names: set[str] = set()
        self.traced_result: Any = None
        self.reads_parameters = False
        self._prefix = prefix
        self._node_shapes = {INPUT: input_shape}
        self._from_image = {INPUT, KEYS}
        self._variables: dict[Value, str] = {}
        self._tensor_names: dict[Operand, str] = {}
        self._weights_by_layout: dict[tuple, str] = {}
        self._nodes_by_call: dict[tuple, str] = {}

    def name_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """Record a constant's state-dict key, under which `weight` will store it."""
        self._tensor_names[tensor] = name

    def variable(self, name: str, entry: Entry) -> Value:
        """Stand in for a tensor that training changes, so that what reads it is lowered too."""
        self.entries[name] = entry
        stored_shape = tuple(entry.shape[axis] for axis in entry.axes)
        value = self.apply("reshape", [name], entry.shape, entry.axes, to=stored_shape)
        self._variables[value] = name
        return value

    def is_fixed(self, x: Operand | None) -> bool:
        """Whether `x` is the same for every image."""
        return not isinstance(x, Value) or x.node not in self._from_image

    def emit(self, op: str, inputs: Sequence[str | float], shape: Shape, **settings: object) -> str:
        """Add a node, unless an equal one exists, and return its name.

        `shape` is that of the node's array, without the batch axis.
        """
        call = op, tuple(inputs), tuple(shape), tuple(settings.items())
        if call not in self._nodes_by_call:
            name = f"{op}#{len(self.nodes)}"
            self.nodes[name] = Node(name, *call)
            self._node_shapes[name] = tuple(shape)
            self._nodes_by_call[call] = name
            if not self._from_image.isdisjoint(inputs):
                self._from_image.add(name)
        return self._nodes_by_call[call]

    def actual_shape(self, name: str) -> Shape:
        """The shape that JAX gives a node, which may not be the one that was declared for it."""
        nodes, weights = prune(self.nodes.values(), self.weights, [name])
        graph = Graph(self._node_shapes[INPUT], nodes, name)
        image = jax.ShapeDtypeStruct((1, *graph.input_shape), "float32")
        return jax.eval_shape(graph, weights, image, jax.random.key(0)).shape[1:]

    def reshape_constant(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Reshape a constant, which keeps its name."""
        reshaped = tensor.reshape(tuple(shape))
        if tensor in self._tensor_names:
            self.name_tensor(reshaped, self._tensor_names[tensor])
        return reshaped

    def weight(self, tensor: Operand, axes: Sequence[int] = (), shape: Shape | None = None) -> str:
        """Store a constant, permuted by `axes` and then reshaped to `shape`, and return its name.

        The name is its state-dict key. A constant without a key, or a second layout of one with a
        key, also gets "#" and a number.
        """
        axes = tuple(axes or range(tensor.ndim))
        if isinstance(tensor, Value):
            return self._computed_weight(tensor, axes)
        array = tensor.permute(axes)
        key = self._tensor_names.get(tensor)
        layout = key, tensor.shape, tuple(axes), shape
        if key is not None and layout in self._weights_by_layout:
            return self._weights_by_layout[layout]
        if key is None or key in self.weights or self._prefix:
            name = f"{self._prefix}{key or 'constant'}#{len(self.weights)}"
        else:
            name = key
            self.entries[name] = Entry(tuple(tensor.shape), "constant", axes)
        is_trained = self.reads_parameters if key is None else key in self.parameter_names
        if not is_trained:
            self.buffers.append(name)
        if array.dtype != torch.bool:
            array = array.float() if array.is_floating_point() else array.int()
        self.weights[name] = to_jax(array.reshape(shape or array.shape))
        self._weights_by_layout[layout] = name
        return name

    def _computed_weight(self, x: Value, axes: Axes) -> str:
        """Return the name of `x` as an array with these `axes`, and without a batch axis."""
        if not self.is_fixed(x):
            raise NotLowerable("has weights that depend on the image")
        name = self._variables.get(x)
        if name is not None and self.entries[name].axes == axes:
            return name
        return self.emit("unbatch", [self.arrange(x, axes)], x.sizes(axes))

    def reshape_node(self, node: str, shape: Shape) -> str:
        """The name of a node that holds the data of `node` in this shape."""
        if self._node_shapes[node] == shape:
            return node
        return self.emit("reshape", [node], shape, to=shape)

    def arrange(self, x: Operand, order: Sequence[int]) -> str:
        """Lay `x` out as an array (batch, *axes in `order`), and return that array's name.

        Axes that `order` leaves out must have size 1. A constant gets a batch axis of size 1.
        """
        if isinstance(x, torch.Tensor):
            left_out = [axis for axis in range(x.ndim) if axis not in order]
            return self.weight(x, [*left_out, *order], (1, *(x.shape[axis] for axis in order)))
        node = x.node
        new_order = tuple(axis for axis in order if x.shape[axis] != 1)
        if new_order != x.order:
            source = self.reshape_node(node, x.sizes(x.order))
            axes = (0, *(1 + x.order.index(axis) for axis in new_order))
            node = self.emit("transpose", [source], x.sizes(new_order), axes=axes)
        return self.reshape_node(node, x.sizes(order))

    def apply(
        self,
        op: str,
        inputs: Sequence[str | float],
        shape: Sequence[int],
        order: Sequence[int],
        **settings: object,
    ) -> Value:
        """Add a node whose result has PyTorch's `shape`, and is stored with its axes in `order`."""
        node = self.emit(op, inputs, tuple(shape[axis] for axis in order), **settings)
        return Value.of(node, shape, order)

    def elementwise(self, op: str, *operands: Operand | float, **settings: object) -> Value:
        """Add an elementwise node, with broadcasting.

        The result is laid out like the largest operand that depends on the image.
        """
        shape = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        aligned = [self._with_rank(x, len(shape)) for x in operands]
        largest = max((x for x in aligned if isinstance(x, Value)), key=lambda x: prod(x.shape))
        if len(operands) == 1:
            node = self.emit(op, [largest.node], self._node_shapes[largest.node], **settings)
            return replace(largest, node=node)
        order = largest.order_with(long_axes(shape))
        inputs = [x if isinstance(x, int | float) else self.arrange(x, order) for x in aligned]
        return self.apply(op, inputs, shape, order, **settings)

    def along(
        self, op: str, x: Value, dim: int, size: int, *weights: str, **settings: object
    ) -> Value:
        """Add a node that works along the axis `dim`, which comes out with `size` entries."""
        dim %= x.ndim
        order = x.order_with([dim])
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        inputs = [self.arrange(x, order), *weights]
        return self.apply(op, inputs, shape, order, axis=1 + order.index(dim), **settings)

    def _with_rank(self, x: Operand | float, ndim: int) -> Operand | float:
        if isinstance(x, torch.Tensor):
            return self.reshape_constant(x, (1,) * (ndim - x.ndim) + x.shape)
        return x.with_rank(ndim) if isinstance(x, Value) else x
