"""Builds a graph while tracking how each PyTorch tensor is laid out in it.

The model is traced on one image, and every array in the graph gains a leading batch axis. So
any batch size runs, and no image can affect another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax
import torch

from jaxperturb.model.graph import INPUT, Graph, Node
from jaxperturb.model.graph.structure import prune
from torch_bridge.tensors import to_jax

Shape = tuple[int, ...]


class NotLowerable(Exception):
    """A lowering cannot serve these arguments. The message completes "the operator X ..."."""


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the image.

    `shape` is PyTorch's. `order` lists the axes longer than 1 from outermost to innermost in the
    array `node`, so permuting axes, and most reshapes, cost nothing until an operator needs them.
    """

    node: str
    shape: Shape
    order: Shape

    @classmethod
    def of(cls, node: str, shape: Sequence[int], order: Sequence[int]) -> "Value":
        return cls(node, tuple(shape), tuple(axis for axis in order if shape[axis] != 1))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def order_with(self, axes: Sequence[int]) -> Shape:
        """The present order, extended to hold `axes`."""
        return (*(axis for axis in axes if axis not in self.order), *self.order)

    def with_rank(self, ndim: int) -> "Value":
        added = ndim - self.ndim
        return Value(self.node, (1,) * added + self.shape, tuple(a + added for a in self.order))


@dataclass(frozen=True)
class Complex:
    """A complex tensor that depends on the image. `parts` is its `view_as_real`."""

    parts: Value


Operand = Value | torch.Tensor


class Builder:
    """Collects the nodes and weights of a graph."""

    def __init__(self, input_shape: Shape) -> None:
        height, width, channels = input_shape
        self.input = Value.of(INPUT, (1, channels, height, width), (2, 3, 1))
        # PyTorch's own stand-in for the result of the operator that is being lowered.
        self.expected: Any = None
        # Whether any constant that this operator reads follows from a parameter.
        self.reads_parameters = False
        self.parameters: set[str] = set()
        self.buffers: list[str] = []
        self.nodes: dict[str, Node] = {}
        self.weights: dict[str, jax.Array] = {}
        self._shapes = {INPUT: input_shape}
        self._tensor_names: dict[Operand, str] = {}
        self._stored: dict[tuple, str] = {}
        self._emitted: dict[tuple, str] = {}

    def name_tensor(self, tensor: torch.Tensor, name: str) -> None:
        self._tensor_names[tensor] = name

    def emit(self, op: str, inputs: Sequence[str | float], shape: Shape, **settings: Any) -> str:
        """Add a node, or find its twin, and return its name."""
        call = op, tuple(inputs), tuple(shape), tuple(settings.items())
        if call not in self._emitted:
            name = self._emitted[call] = f"{op}#{len(self.nodes)}"
            self.nodes[name] = Node(name, *call)
            self._shapes[name] = tuple(shape)
        return self._emitted[call]

    def traced_shape(self, name: str) -> Shape:
        """The shape that a node really comes out with, by running the graph so far abstractly."""
        nodes, weights = prune(self.nodes.values(), self.weights, [name])
        graph = Graph(self._shapes[INPUT], nodes, name)
        image = jax.ShapeDtypeStruct((1, *graph.input_shape), "float32")
        return jax.eval_shape(graph, weights, image).shape[1:]

    def view(self, tensor: Operand, shape: Sequence[int]) -> torch.Tensor:
        """Reshape a constant, keeping its name."""
        reshaped = _constant(tensor).reshape(tuple(shape))
        if tensor in self._tensor_names:
            self.name_tensor(reshaped, self._tensor_names[tensor])
        return reshaped

    def weight(self, tensor: Operand, axes: Sequence[int] = (), shape: Shape | None = None) -> str:
        """Store a constant, permuted and reshaped, under its state-dict key if it has one."""
        array = _constant(tensor).permute(tuple(axes or range(tensor.ndim)))
        name = self._tensor_names.get(tensor)
        layout = name, tensor.shape, tuple(axes), shape
        if name is not None and layout in self._stored:
            return self._stored[layout]
        is_trained = self.reads_parameters if name is None else name in self.parameters
        if name is None or name in self.weights:
            name = f"{name or 'constant'}#{len(self.weights)}"
        if not is_trained:
            self.buffers.append(name)
        if array.dtype != torch.bool:
            array = array.float() if array.is_floating_point() else array.int()
        self._stored[layout], self.weights[name] = name, to_jax(array.reshape(shape or array.shape))
        return name

    def reshaped(self, node: str, shape: Shape) -> str:
        if self._shapes[node] == shape:
            return node
        return self.emit("reshape", [node], shape, to=shape)

    def arrange(self, x: Operand, order: Sequence[int]) -> str:
        """The name of an array (batch, *axes of `x` in `order`). Axes left out must have size 1."""
        if isinstance(x, torch.Tensor):
            rest = [axis for axis in range(x.ndim) if axis not in order]
            return self.weight(x, [*rest, *order], (1, *(x.shape[axis] for axis in order)))
        wanted = tuple(axis for axis in order if x.shape[axis] != 1)
        if wanted != x.order:
            source = self.reshaped(x.node, x.sizes(x.order))
            axes = (0, *(1 + x.order.index(axis) for axis in wanted))
            x = replace(x, node=self.emit("transpose", [source], x.sizes(wanted), axes=axes))
        return self.reshaped(x.node, x.sizes(order))

    def apply(
        self,
        op: str,
        inputs: Sequence[str | float],
        shape: Sequence[int],
        order: Sequence[int],
        **settings: Any,
    ) -> Value:
        """Emit a node whose result has PyTorch's `shape`, with its axes in `order`."""
        node = self.emit(op, inputs, tuple(shape[axis] for axis in order), **settings)
        return Value.of(node, shape, order)

    def elementwise(self, op: str, *operands: Operand | float, **settings: Any) -> Value:
        """Broadcast the operands, in the layout of the largest one that depends on the image."""
        shape = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        ranked = [self._with_rank(x, len(shape)) for x in operands]
        lead = max((x for x in ranked if isinstance(x, Value)), key=lambda x: prod(x.shape))
        if len(operands) == 1:
            node = self.emit(op, [lead.node], self._shapes[lead.node], **settings)
            return replace(lead, node=node)
        order = lead.order_with([axis for axis, size in enumerate(shape) if size != 1])
        inputs = [x if isinstance(x, int | float) else self.arrange(x, order) for x in ranked]
        return self.apply(op, inputs, shape, order, **settings)

    def along(self, op: str, x: Value, dim: int, size: int, *extra: str, **settings: Any) -> Value:
        """Apply an operator along one axis, which comes out with `size` entries."""
        dim %= x.ndim
        order = x.order_with([dim])
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        inputs = [self.arrange(x, order), *extra]
        return self.apply(op, inputs, shape, order, axis=1 + order.index(dim), **settings)

    def _with_rank(self, x: Operand | float, ndim: int) -> Operand | float:
        if isinstance(x, torch.Tensor):
            return self.view(x, (1,) * (ndim - x.ndim) + x.shape)
        return x.with_rank(ndim) if isinstance(x, Value) else x


def _constant(x: Operand) -> torch.Tensor:
    if isinstance(x, Value):
        raise NotLowerable("has weights that depend on the image")
    return x
