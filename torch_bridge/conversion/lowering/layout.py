"""Permutes, reshapes and broadcasts. Most only change how a `Value` is read, and add no node."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import torch

from torch_bridge.conversion.lowering.builder import (
    Builder,
    NotLowerable,
    Operand,
    Shape,
    Value,
    long_axes,
)
from torch_bridge.conversion.lowering.registry import lowers


@lowers("contiguous", "clone", "alias")
def _identity(b: Builder, x: Value, **memory_format: object) -> Value:
    return x


@lowers("_assert_tensor_metadata")
def _ignore(b: Builder, *args: object, **kwargs: object) -> None:
    return None


@lowers("permute")
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    dims = [dim % x.ndim for dim in dims]
    return Value(x.node, x.sizes(dims), tuple(dims.index(axis) for axis in x.order))


@lowers("movedim", "moveaxis")
def _movedim(b: Builder, x: Value, source: int, destination: int) -> Value:
    """`source` and `destination` may also both be lists."""
    # Axis i of this tensor has size i, so its shape after the move is the permutation.
    numbered = torch.empty(tuple(range(x.ndim)), device="meta")
    return permute(b, x, numbered.movedim(source, destination).shape)


@lowers("transpose", "swapaxes", "swapdims", "t", "mT")
def transpose(b: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(b, x, dims)


def _matching_axes(old_shape: Shape, new_shape: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Split a reshape into the smallest groups of old and new axes that hold the same elements.

    From (2, 3, 4) to (6, 2, 2), the groups are ([0, 1], [0]) and ([2], [1, 2]).
    """
    old_axes = long_axes(old_shape)
    new_axes = long_axes(new_shape)
    while old_axes:
        old_group = [old_axes.pop(0)]
        new_group = [new_axes.pop(0)]
        while True:
            old_size = prod(old_shape[axis] for axis in old_group)
            new_size = prod(new_shape[axis] for axis in new_group)
            if old_size == new_size:
                break
            if old_size > new_size:
                new_group.append(new_axes.pop(0))
            else:
                old_group.append(old_axes.pop(0))
        yield old_group, new_group


@lowers("view.default", "reshape", "_unsafe_view")
def reshape(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    """Reshape `x`. Data moves only if axes that merge are not already side by side in memory."""
    if 0 in x.shape:
        raise NotLowerable("reshapes an empty tensor")
    new_shape = tuple(torch.empty(x.shape, device="meta").reshape(list(shape)).shape)
    # Each group of axes stays where its innermost axis is stored now.
    groups = sorted(
        _matching_axes(x.shape, new_shape), key=lambda group: max(map(x.order.index, group[0]))
    )
    needed_order = tuple(axis for old_group, _ in groups for axis in old_group)
    new_order = tuple(axis for _, new_group in groups for axis in new_group)
    node = x.node if needed_order == x.order else b.arrange(x, needed_order)
    return Value(node, new_shape, new_order)


def reshape_operand(b: Builder, x: Operand, shape: Sequence[int]) -> Operand:
    """Reshape `x`, whether it depends on the image or is a constant."""
    return reshape(b, x, shape) if isinstance(x, Value) else b.reshape_constant(x, shape)


@lowers("view_as", "reshape_as")
def _reshape_as(b: Builder, x: Value, template: torch.Tensor) -> Value:
    return reshape(b, x, template.shape)


def _reshape_like_torch(name: str, b: Builder, x: Value, *args: object) -> Value:
    """Lower an operator that only reshapes, by letting PyTorch work out the new shape."""
    result = getattr(torch.ops.aten, name)(torch.empty(x.shape, device="meta"), *args)
    return reshape(b, x, result.shape)


for _name in ("flatten", "unflatten", "squeeze", "unsqueeze"):
    lowers(_name)(partial(_reshape_like_torch, _name))


def unsqueeze(b: Builder, x: Operand, dim: int) -> Operand:
    if isinstance(x, torch.Tensor):
        return x.unsqueeze(dim)
    dim %= x.ndim + 1
    return reshape(b, x, (*x.shape[:dim], 1, *x.shape[dim:]))


@lowers("expand")
def expand(b: Builder, x: Value, sizes: Sequence[int], implicit: bool = False) -> Value:
    x = x.with_rank(len(sizes))
    shape = tuple(old if new == -1 else new for old, new in zip(x.shape, sizes, strict=True))
    if shape == x.shape:
        return x
    order = x.order_with(long_axes(shape))
    stored_shape = tuple(shape[axis] for axis in order)
    return b.apply("broadcast", [b.arrange(x, order)], shape, order, to=stored_shape)


@lowers("expand_as")
def _expand_as(b: Builder, x: Value, template: torch.Tensor) -> Value:
    return expand(b, x, template.shape)


@lowers("copy")
def _copy(b: Builder, destination: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    if isinstance(source, torch.Tensor):
        return source.expand(destination.shape)
    return expand(b, source, destination.shape)
