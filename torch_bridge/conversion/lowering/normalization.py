"""Layer, group, batch and instance normalisation."""

from collections.abc import Sequence

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape, reshape_operand
from torch_bridge.conversion.lowering.reductions import stored_axes
from torch_bridge.conversion.lowering.registry import lowers


def _standardize(b: Builder, x: Value, dims: Sequence[int], eps: float) -> Value:
    """Bring `x` to mean 0 and variance 1 over `dims`."""
    axes = stored_axes(x, dims)
    return b.apply("standardize", [b.arrange(x, x.order)], x.shape, x.order, axes=axes, eps=eps)


def _affine(
    b: Builder, x: Value, weight: Operand | None, bias: Operand | None, trailing_axes: int
) -> Value:
    """Compute `x * weight + bias`, where both broadcast over the last `trailing_axes` axes."""
    for op, parameter in (("mul", weight), ("add", bias)):
        if parameter is not None:
            shape = (*parameter.shape, *[1] * trailing_axes)
            x = b.elementwise(op, x, reshape_operand(b, parameter, shape))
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
    standardized = _standardize(b, x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(b, standardized, weight, bias, trailing_axes=0)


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
    standardized = reshape(b, _standardize(b, grouped, range(2, grouped.ndim), eps), x.shape)
    return _affine(b, standardized, weight, bias, trailing_axes=x.ndim - 2)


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
    order = x.order_ending_in(1)
    inputs = [b.arrange(x, order), *map(b.weight, (mean, variance, weight, bias))]
    return b.apply("batch_norm", inputs, x.shape, order, eps=eps)


@lowers("_native_batch_norm_legit_no_training")
def _decomposed_batch_norm(
    b: Builder,
    x: Value,
    weight: Operand | None,
    bias: Operand | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    eps: float,
) -> tuple[Value, None, None]:
    """The other two results are batch statistics, which only training uses."""
    y = _batch_norm(b, x, weight, bias, mean, variance, training=False, momentum=momentum, eps=eps)
    return y, None, None


@lowers("instance_norm")
def _instance_norm(
    b: Builder,
    x: Value,
    weight: Operand | None,
    bias: Operand | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    if use_input_stats:
        return _group_norm(b, x, x.shape[1], weight, bias, eps)
    return _batch_norm(
        b, x, weight, bias, mean, variance, training=False, momentum=momentum, eps=eps
    )
