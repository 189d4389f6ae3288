"""Sums, extremes, vector norms, variances and softmax."""

from collections.abc import Sequence
from functools import partial
from math import inf, prod

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Value
from torch_bridge.conversion.lowering.layout import reshape
from torch_bridge.conversion.lowering.registry import lowers

Dims = int | Sequence[int] | None


def _resolve_dims(x: Value, dims: Dims) -> list[int]:
    """A list of non-negative dims. As in PyTorch, None or an empty list means all of them."""
    if isinstance(dims, int):
        dims = [dims]
    return [dim % x.ndim for dim in dims or range(x.ndim)]


def stored_axes(x: Value, dims: Sequence[int]) -> tuple[int, ...]:
    """Where PyTorch's `dims` lie in the array that holds `x`, whose axis 0 is the batch."""
    return tuple(1 + position for position, dim in enumerate(x.order) if dim in dims)


def _squeeze(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return reshape(b, x, [size for dim, size in enumerate(x.shape) if dim not in dims])


def reduce_over(
    op: str,
    b: Builder,
    x: Value,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    """Apply the graph's reduction `op`, such as "sum", over `dims`."""
    dims = _resolve_dims(x, dims)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    order = [dim for dim in x.order if dim not in dims]
    reduced = b.apply(op, [b.arrange(x, x.order)], shape, order, axes=stored_axes(x, dims))
    return reduced if keepdim else _squeeze(b, reduced, dims)


for _op in ("sum", "mean", "amax", "amin"):
    lowers(_op)(partial(reduce_over, _op))
lowers("max.default")(partial(reduce_over, "amax"))
lowers("min.default")(partial(reduce_over, "amin"))


@lowers("max.dim")
def max_along(b: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """The maxima and their indices. In a tie only the first gets a gradient, unlike in `amax`."""
    dim %= x.ndim
    values = b.along("first_max", x, dim, 1)
    indices = b.along("argmax", x, dim, 1)
    if keepdim:
        return values, indices
    return _squeeze(b, values, [dim]), _squeeze(b, indices, [dim])


@lowers("min.dim")
def _min_along(b: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    values, indices = max_along(b, b.elementwise("neg", x), dim, keepdim)
    return b.elementwise("neg", values), indices


@lowers("linalg_vector_norm")
def _vector_norm(
    b: Builder,
    x: Value,
    p: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    if p == 2:
        return reduce_over("norm", b, x, dims, keepdim)
    if p not in (1, inf):
        raise NotLowerable(f"has order {p}; 1, 2 and infinity are supported")
    return reduce_over("sum" if p == 1 else "amax", b, b.elementwise("abs", x), dims, keepdim)


@lowers("std.correction")
def _std(
    b: Builder, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Value:
    """This uses a norm, whose gradient at 0 is 0, where that of a square root would be NaN."""
    centred = b.elementwise("sub", x, reduce_over("mean", b, x, dims, keepdim=True))
    count = prod(x.sizes(_resolve_dims(x, dims)))
    degrees_of_freedom = count - (1 if correction is None else correction)
    norm = reduce_over("norm", b, centred, dims, keepdim)
    return b.elementwise("div", norm, degrees_of_freedom**0.5)


@lowers("var.correction")
def _variance(
    b: Builder, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Value:
    std = _std(b, x, dims, correction, keepdim)
    return b.elementwise("mul", std, std)


def softmax_along(op: str, b: Builder, x: Value, dim: int, dtype: object = None) -> Value:
    """`op` is "softmax" or "log_softmax". Both stay in float32, whatever `dtype` asks for."""
    return b.along(op, x, dim, x.shape[dim])


lowers("softmax", "_softmax")(partial(softmax_along, "softmax"))
lowers("log_softmax", "_log_softmax")(partial(softmax_along, "log_softmax"))
