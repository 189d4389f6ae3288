"""Reductions, softmax and the normalisation layers."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape
from torch_bridge.conversion.lowering.registry import lowers

Dims = int | Sequence[int] | None


def _normalize_dims(x: Value, dims: Dims) -> list[int]:
    """As in PyTorch, no dims means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % x.ndim for dim in dims or range(x.ndim)]


def _stored_axes(x: Value, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 + position for position, dim in enumerate(x.order) if dim in dims)


def _drop(b: Builder, x: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else reshape(b, x, [n for dim, n in enumerate(x.shape) if dim not in dims])


def reduce_over(
    op: str, b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    dims = _normalize_dims(x, dims)
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    order = [dim for dim in x.order if dim not in dims]
    reduced = b.apply(op, [b.arrange(x, x.order)], shape, order, axes=_stored_axes(x, dims))
    return _drop(b, reduced, dims, keepdim)


for _op in ("sum", "mean", "amax", "amin"):
    lowers(_op)(partial(reduce_over, _op))
lowers("max.default")(partial(reduce_over, "amax"))
lowers("min.default")(partial(reduce_over, "amin"))


@lowers("max.dim")
def max_along(b: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    best, index = (b.along(op, x, dim, 1) for op in ("first_max", "argmax"))
    return _drop(b, best, [dim % x.ndim], keepdim), _drop(b, index, [dim % x.ndim], keepdim)


@lowers("min.dim")
def _min_along(b: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    best, index = max_along(b, b.elementwise("neg", x), dim, keepdim)
    return b.elementwise("neg", best), index


@lowers("linalg_vector_norm")
def _vector_norm(
    b: Builder, x: Value, p: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if p == 2:
        return reduce_over("norm", b, x, dims, keepdim)
    if p not in (1, float("inf")):
        raise NotLowerable(f"has order {p}; 1, 2 and infinity are supported")
    return reduce_over("sum" if p == 1 else "amax", b, b.elementwise("abs", x), dims, keepdim)


@lowers("std.correction")
def _deviation(
    b: Builder, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Value:
    """As a norm, whose gradient at 0 is 0, where a square root's would be NaN."""
    centred = b.elementwise("sub", x, reduce_over("mean", b, x, dims, keepdim=True))
    freedom = prod(x.sizes(_normalize_dims(x, dims))) - (1 if correction is None else correction)
    return b.elementwise("div", reduce_over("norm", b, centred, dims, keepdim), freedom**0.5)


@lowers("var.correction")
def _variance(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    deviation = _deviation(b, x, *args, **kwargs)
    return b.elementwise("mul", deviation, deviation)


def softmax_along(op: str, b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return b.along(op, x, dim, x.shape[dim])


lowers("softmax", "_softmax")(partial(softmax_along, "softmax"))
lowers("log_softmax", "_log_softmax")(partial(softmax_along, "log_softmax"))


def _standardize(b: Builder, x: Value, dims: Sequence[int], eps: float) -> Value:
    axes = _stored_axes(x, dims)
    return b.apply("standardize", [b.arrange(x, x.order)], x.shape, x.order, axes=axes, eps=eps)


def _affine(b: Builder, x: Value, weight: Operand | None, bias: Operand | None, ones: int) -> Value:
    """Scale and shift, by parameters that line up with `x` after `ones` trailing axes."""
    for op, parameter in (("mul", weight), ("add", bias)):
        if isinstance(parameter, Value):
            x = b.elementwise(op, x, reshape(b, parameter, (*parameter.shape, *[1] * ones)))
        elif parameter is not None:
            x = b.elementwise(op, x, b.view(parameter, (*parameter.shape, *[1] * ones)))
    return x


@lowers("layer_norm")
def _layer_norm(
    b: Builder,
    x: Value,
    shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    standard = _standardize(b, x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(b, standard, weight, bias, 0)


@lowers("group_norm")
def _group_norm(
    b: Builder,
    x: Value,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    grouped = reshape(b, x, (x.shape[0], groups, -1, *x.shape[2:]))
    standard = reshape(b, _standardize(b, grouped, range(2, grouped.ndim), eps), x.shape)
    return _affine(b, standard, weight, bias, x.ndim - 2)


@lowers("batch_norm")
def _batch_norm(
    b: Builder,
    x: Value,
    weight: Operand | None,
    bias: Operand | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
) -> Value:
    if training:
        raise NotLowerable("uses batch statistics even in eval mode, so images affect each other")
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    order = (*(dim for dim in x.order if dim != 1), 1)
    inputs = [b.arrange(x, order), *map(b.weight, (mean, variance, weight, bias))]
    return b.apply("batch_norm", inputs, x.shape, order, eps=eps)


@lowers("_native_batch_norm_legit_no_training")
def _functional_batch_norm(b: Builder, x: Value, *arguments: Any) -> tuple[Value, None, None]:
    weight, bias, mean, variance, momentum, eps = arguments
    return _batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps), None, None


@lowers("instance_norm")
def _instance_norm(b: Builder, x: Value, *arguments: Any) -> Value:
    weight, bias, mean, variance, use_own_statistics, momentum, eps, _ = arguments
    if use_own_statistics:
        return _group_norm(b, x, x.shape[1], weight, bias, eps)
    return _batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)
