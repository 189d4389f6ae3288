"""Operators that move, select or join values without computing on them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Shape, Value
from torch_bridge.conversion.lowering.registry import lowers


@lowers("contiguous", "clone", "alias")
def _same(b: Builder, x: Value, **memory_format: Any) -> Value:
    return x


@lowers("_assert_tensor_metadata")
def _nothing(b: Builder, *args: Any, **kwargs: Any) -> None:
    return None


@lowers("permute")
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    dims = [dim % x.ndim for dim in dims]
    return Value(x.node, x.sizes(dims), tuple(dims.index(axis) for axis in x.order))


@lowers("movedim", "moveaxis")
def _movedim(b: Builder, x: Value, source: Any, destination: Any) -> Value:
    numbered = torch.empty(tuple(range(x.ndim)), device="meta")
    return permute(b, x, numbered.movedim(source, destination).shape)


@lowers("transpose", "swapaxes", "swapdims", "t", "mT")
def transpose(b: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(b, x, dims)


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of old and new axes that hold the same elements."""
    old_axes, new_axes = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    while old_axes:
        before, after = [old_axes.pop(0)], [new_axes.pop(0)]
        while surplus := prod(old[a] for a in before) - prod(new[a] for a in after):
            if surplus > 0:
                after.append(new_axes.pop(0))
            else:
                before.append(old_axes.pop(0))
        yield before, after


@lowers("view.default", "reshape", "_unsafe_view")
def reshape(b: Builder, x: Value, shape: Sequence[int]) -> Value:
    """Data moves only where axes that merge are not already side by side."""
    if 0 in x.shape:
        raise NotLowerable("reshapes an empty tensor")
    new = tuple(torch.empty(x.shape, device="meta").reshape(list(shape)).shape)
    runs = sorted(_matching_axes(x.shape, new), key=lambda run: max(map(x.order.index, run[0])))
    gathered = tuple(axis for before, _ in runs for axis in before)
    node = x.node if gathered == x.order else b.arrange(x, gathered)
    return Value(node, new, tuple(axis for _, after in runs for axis in after))


@lowers("view_as", "reshape_as")
def _reshape_as(b: Builder, x: Value, like: torch.Tensor) -> Value:
    return reshape(b, x, like.shape)


def _reshapes_like(name: str) -> None:
    """Let PyTorch work out the shape of an operator that only reshapes."""

    @lowers(name)
    def lowering(b: Builder, x: Value, *args: Any) -> Value:
        result = getattr(torch.ops.aten, name)(torch.empty(x.shape, device="meta"), *args)
        return reshape(b, x, result.shape)


for _name in ("flatten", "unflatten", "squeeze", "unsqueeze"):
    _reshapes_like(_name)


def _unsqueeze(b: Builder, x: Operand, dim: int) -> Operand:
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
    order = x.order_with([axis for axis, size in enumerate(shape) if size != 1])
    stored = tuple(shape[axis] for axis in order)
    return b.apply("broadcast", [b.arrange(x, order)], shape, order, to=stored)


@lowers("expand_as")
def _expand_as(b: Builder, x: Value, like: torch.Tensor) -> Value:
    return expand(b, x, like.shape)


@lowers("slice")
def slice_along(
    b: Builder,
    x: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Operand:
    kept = range(x.shape[dim])[start:end:step]
    if len(kept) == x.shape[dim]:
        return x
    if not kept:
        return torch.empty(x.shape).narrow(dim, 0, 0)
    return b.along("slice", x, dim, len(kept), start=kept[0], stop=kept[-1] + 1, step=step)


@lowers("select")
def select(b: Builder, x: Value, dim: int, index: int) -> Value:
    dim, index = dim % x.ndim, index % x.shape[dim]
    row = b.along("slice", x, dim, 1, start=index, stop=index + 1, step=1)
    return reshape(b, row, x.shape[:dim] + x.shape[dim + 1 :])


@lowers("unbind")
def _unbind(b: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [select(b, x, dim, index) for index in range(x.shape[dim])]


@lowers("split", "split_with_sizes")
def _split(b: Builder, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Operand]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    return [slice_along(b, x, dim, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@lowers("chunk")
def _chunk(b: Builder, x: Value, chunks: int, dim: int = 0) -> list[Operand]:
    return _split(b, x, -(-x.shape[dim] // chunks), dim)


@lowers("cat", "concat", "concatenate")
def concatenate(b: Builder, parts: Sequence[Operand], dim: int = 0) -> Value:
    parts = [part for part in parts if 0 not in part.shape]
    lead = max((p for p in parts if isinstance(p, Value)), key=lambda p: len(p.order))
    dim %= lead.ndim
    # A stack of single channels is still channels-last.
    order = (*lead.order, dim) if (dim, lead.ndim, lead.shape[dim]) == (1, 4, 1) else None
    order = order or lead.order_with([dim])
    shape = (*lead.shape[:dim], sum(part.shape[dim] for part in parts), *lead.shape[dim + 1 :])
    inputs = [b.arrange(part, order) for part in parts]
    return b.apply("concatenate", inputs, shape, order, axis=1 + order.index(dim))


@lowers("stack")
def stack(b: Builder, parts: Sequence[Operand], dim: int = 0) -> Value:
    return concatenate(b, [_unsqueeze(b, part, dim) for part in parts], dim)


@lowers("index_select")
def take(b: Builder, x: Operand, dim: int, indices: Operand) -> Value:
    if isinstance(x, torch.Tensor) or isinstance(indices, Value):
        raise NotLowerable("has indices that depend on the image")
    return b.along("take", x, dim, indices.numel(), b.weight(indices.flatten() % x.shape[dim]))


@lowers("index")
def _index(b: Builder, x: Value, indices: Sequence[Operand | None]) -> Value:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if isinstance(x, torch.Tensor) or any(isinstance(index, Value) for index in indices):
        raise NotLowerable("has indices that depend on the image")
    # PyTorch says where each element goes, by indexing the positions themselves.
    span = slice(dims[0], dims[-1] + 1)
    positions = torch.arange(prod(x.shape[span])).view(x.shape[span])
    chosen = torch.ops.aten.index(positions, [i if i is None else i.cpu() for i in indices[span]])  # type: ignore[union-attr]
    if dims[0] > 0 and len(dims) < len(indices[span]):
        raise NotLowerable("has index tensors with a slice between them")
    before, after = x.shape[: span.start], x.shape[span.stop :]
    taken = take(b, reshape(b, x, (*before, -1, *after)), span.start, chosen)
    return reshape(b, taken, (*before, *chosen.shape, *after))


@lowers("flip")
def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = take(b, x, dim, torch.arange(x.shape[dim]).flip(0))
    return x


@lowers("roll")
def _roll(b: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return reshape(b, _roll(b, reshape(b, x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = concatenate(b, [slice_along(b, x, dim, cut), slice_along(b, x, dim, 0, cut)], dim)
    return x


@lowers("repeat")
def _repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    x = x.with_rank(len(repeats))
    for dim, count in enumerate(repeats):
        x = concatenate(b, [x] * count, dim) if count > 1 else x
    return x


_NUMPY_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@lowers("pad")
def _pad(
    b: Builder, x: Value, amounts: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    padding = {x.ndim - 1 - index: pair for index, pair in enumerate(pairs) if any(pair)}
    if mode != "constant":
        for dim, (before, after) in padding.items():
            grown = (max(before, 0), max(after, 0))
            sources = np.pad(np.arange(x.shape[dim]), grown, _NUMPY_PAD_MODES[mode])  # type: ignore[call-overload]
            x = take(
                b,
                x,
                dim,
                torch.tensor(sources[grown[0] - before :][: x.shape[dim] + before + after]),
            )
        return x
    if not padding:
        return x
    order = x.order_with(list(padding))
    shape = [size + sum(padding.get(dim, ())) for dim, size in enumerate(x.shape)]
    stored = ((0, 0), *(padding.get(dim, (0, 0)) for dim in order))
    return b.apply("pad", [b.arrange(x, order)], shape, order, padding=stored, value=value or 0)


@lowers("constant_pad_nd")
def _constant_pad(b: Builder, x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    return _pad(b, x, amounts, value=value)


@lowers("copy")
def _copy(b: Builder, target: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    if isinstance(source, torch.Tensor):
        return source.expand(target.shape)
    return expand(b, source, target.shape)


@lowers("slice_scatter")
def _slice_scatter(
    b: Builder,
    x: Operand,
    source: Operand,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    size = x.shape[dim]
    picks = torch.arange(size)
    picks[start:end:step] = size + torch.arange(source.shape[dim])
    return take(b, concatenate(b, [x, source], dim), dim, picks)


@lowers("select_scatter")
def _select_scatter(b: Builder, x: Operand, source: Operand, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return _slice_scatter(b, x, _unsqueeze(b, source, dim), dim, index, index + 1)
