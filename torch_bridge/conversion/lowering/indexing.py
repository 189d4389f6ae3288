"""Operators that select, join or pad values without computing on them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Literal

import numpy as np
import torch

from jaxperturb.ops.windows import ceil_div
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape, unsqueeze
from torch_bridge.conversion.lowering.registry import lowers

_NUMPY_PAD_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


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
        return torch.empty(x.shape).narrow(dim, 0, 0)  # An empty tensor is a constant.
    return b.along("slice", x, dim, len(kept), start=kept[0], stop=kept[-1] + 1, step=step)


@lowers("select")
def select(b: Builder, x: Value, dim: int, index: int) -> Value:
    dim %= x.ndim
    index %= x.shape[dim]
    row = b.along("slice", x, dim, 1, start=index, stop=index + 1, step=1)
    return reshape(b, row, x.shape[:dim] + x.shape[dim + 1 :])


@lowers("unbind")
def _unbind(b: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [select(b, x, dim, index) for index in range(x.shape[dim])]


@lowers("split", "split_with_sizes")
def _split(b: Builder, x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Operand]:
    if isinstance(sizes, int):
        sizes = [sizes] * ceil_div(x.shape[dim], sizes)
    boundaries = accumulate(sizes, initial=0)
    return [slice_along(b, x, dim, start, end) for start, end in pairwise(boundaries)]


@lowers("chunk")
def _chunk(b: Builder, x: Value, chunks: int, dim: int = 0) -> list[Operand]:
    return _split(b, x, ceil_div(x.shape[dim], chunks), dim)


@lowers("cat", "concat", "concatenate")
def concatenate(b: Builder, parts: Sequence[Operand], dim: int = 0) -> Value:
    parts = [part for part in parts if 0 not in part.shape]
    # The result is laid out like the part that has the most axes longer than 1.
    guide = max((p for p in parts if isinstance(p, Value)), key=lambda p: len(p.order))
    dim %= guide.ndim
    joins_single_channels = guide.ndim == 4 and dim == 1 and guide.shape[1] == 1
    order = guide.order_ending_in(dim) if joins_single_channels else guide.order_with([dim])
    shape = (*guide.shape[:dim], sum(part.shape[dim] for part in parts), *guide.shape[dim + 1 :])
    inputs = [b.arrange(part, order) for part in parts]
    return b.apply("concatenate", inputs, shape, order, axis=1 + order.index(dim))


@lowers("stack")
def stack(b: Builder, parts: Sequence[Operand], dim: int = 0) -> Value:
    return concatenate(b, [unsqueeze(b, part, dim) for part in parts], dim)


@lowers("index_select")
def take(b: Builder, x: Operand, dim: int, indices: Operand) -> Value:
    """Gather the entries at constant `indices`, which are flattened, along one axis."""
    if isinstance(x, torch.Tensor) or isinstance(indices, Value):
        raise NotLowerable("has indices that depend on the image")
    return b.along("take", x, dim, indices.numel(), b.weight(indices.flatten() % x.shape[dim]))


@lowers("index")
def _index(b: Builder, x: Value, indices: Sequence[Operand | None]) -> Value:
    """Lower `x[indices]`, where None stands for ":". The indexed axes are merged into one."""
    if isinstance(x, torch.Tensor) or any(isinstance(index, Value) for index in indices):
        raise NotLowerable("has indices that depend on the image")
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    span = slice(dims[0], dims[-1] + 1)
    if dims[0] > 0 and len(dims) < len(indices[span]):
        raise NotLowerable("has index tensors with a slice between them")
    # Indexing the positions themselves shows which element goes where.
    positions = torch.arange(prod(x.shape[span])).view(x.shape[span])
    on_cpu = [index.cpu() if isinstance(index, torch.Tensor) else None for index in indices[span]]
    chosen = torch.ops.aten.index(positions, on_cpu)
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
    if not dims:  # PyTorch then rolls the flattened tensor.
        return reshape(b, _roll(b, reshape(b, x, [-1]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = concatenate(b, [slice_along(b, x, dim, cut), slice_along(b, x, dim, 0, cut)], dim)
    return x


@lowers("repeat")
def _repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    x = x.with_rank(len(repeats))
    for dim, count in enumerate(repeats):
        if count > 1:
            x = concatenate(b, [x] * count, dim)
    return x


def _padded_positions(length: int, before: int, after: int, mode: str) -> torch.Tensor:
    """The position that each entry of a padded axis is copied from. Negative padding crops."""
    added = max(before, 0), max(after, 0)
    positions = np.pad(np.arange(length), added, _NUMPY_PAD_MODES[mode])
    start = max(-before, 0)
    return torch.tensor(positions[start : start + length + before + after])


@lowers("pad")
def _pad(
    b: Builder, x: Value, amounts: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    # PyTorch lists a (before, after) pair for each axis, beginning with the last.
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    padding = {x.ndim - 1 - index: pair for index, pair in enumerate(pairs) if any(pair)}
    if not padding:
        return x
    if mode != "constant":
        for dim, (before, after) in padding.items():
            x = take(b, x, dim, _padded_positions(x.shape[dim], before, after, mode))
        return x
    order = x.order_with(padding)
    shape = [size + sum(padding.get(dim, ())) for dim, size in enumerate(x.shape)]
    stored_padding = ((0, 0), *(padding.get(dim, (0, 0)) for dim in order))
    inputs = [b.arrange(x, order)]
    return b.apply("pad", inputs, shape, order, padding=stored_padding, value=value or 0)


@lowers("constant_pad_nd")
def _constant_pad(b: Builder, x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    return _pad(b, x, amounts, value=value)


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
    """Lower `x[start:end:step] = source`, by joining the two and picking each entry from either."""
    size = x.shape[dim]
    picks = torch.arange(size)
    picks[start:end:step] = size + torch.arange(source.shape[dim])
    return take(b, concatenate(b, [x, source], dim), dim, picks)


@lowers("select_scatter")
def _select_scatter(b: Builder, x: Operand, source: Operand, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return _slice_scatter(b, x, unsqueeze(b, source, dim), dim, index, index + 1)
