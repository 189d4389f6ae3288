"""Layer, group, batch and instance normalisation."""

from collections.abc import Sequence

import torch

from jaxperturb.model.network import BatchNorm
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape, reshape_operand
from torch_bridge.conversion.lowering.reductions import stored_axes
from torch_bridge.conversion.lowering.registry import LOWERINGS, lowers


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
    mean: Operand,
    variance: Operand,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
) -> Value:
    if training and b.is_fixed(x):  # weight standardisation
        return _train_batch_norm(b, x, weight, bias, None, None, momentum, eps)
    if training:
        raise NotLowerable("uses batch statistics even in eval mode, so images affect each other")
    order = x.order_ending_in(1)
    inputs = [b.arrange(x, order), *map(b.weight, (mean, variance)), *_gain(b, x, weight, bias)]
    return b.apply("batch_norm", inputs, x.shape, order, eps=eps)


def _gain(b: Builder, x: Value, weight: Operand | None, bias: Operand | None) -> list[str]:
    """Store a BatchNorm's weight and bias. One without them has ones and zeros."""
    weight = torch.ones(x.shape[1]) if weight is None else weight
    bias = torch.zeros(x.shape[1]) if bias is None else bias
    return [b.weight(weight), b.weight(bias)]


def _train_batch_norm(
    b: Builder,
    x: Value,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    momentum: float,
    eps: float,
) -> Value:
    """Lower the marker that `conversion.train_mode` puts in place of a BatchNorm in train mode."""
    order = x.order_ending_in(1)
    shape = x.sizes(order)
    inputs = [b.arrange(x, order), *_gain(b, x, weight, bias)]
    pair = b.emit("train_batch_norm", inputs, shape, eps=eps)
    if mean is not None and variance is not None:
        if not (isinstance(mean, Value) and isinstance(variance, Value)):
            raise NotLowerable("has statistics that are not called running_mean and running_var")
        moments = b.emit("item", [pair], shape[-1:], index=1)
        b.batch_norms.append(BatchNorm(moments, b.weight(mean), b.weight(variance), momentum))
    return b.apply("item", [pair], x.shape, order, index=0)


LOWERINGS["jaxperturb.train_batch_norm"] = _train_batch_norm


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
    if use_input_stats and mean is not None:
        raise NotLowerable("updates running statistics")
    if use_input_stats:
        return _group_norm(b, x, x.shape[1], weight, bias, eps)
    return _batch_norm(
        b, x, weight, bias, mean, variance, training=False, momentum=momentum, eps=eps
    )
