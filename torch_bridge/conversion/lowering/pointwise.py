"""Elementwise operators: arithmetic, logic, casts and activations."""

from functools import partial
from math import inf, prod
from typing import Any

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape
from torch_bridge.conversion.lowering.registry import lowers

Number = Operand | float

_SAME_NAME = """
    relu hardsigmoid hardswish silu mish sigmoid tanh mul pow maximum minimum neg abs exp expm1 log
    log1p sqrt rsqrt reciprocal erf sin cos sign floor round.default detach eq ne lt le gt ge
    logical_not logical_and logical_or where.self where.ScalarSelf where.ScalarOther where.Scalar
"""
_RENAMED = {"max.other": "maximum", "min.other": "minimum", "true_divide": "div"}
# On booleans these are the logical operators. On whole numbers they are refused.
_BITWISE = {
    **dict.fromkeys(["__and__", "bitwise_and"], "logical_and"),
    **dict.fromkeys(["__or__", "bitwise_or"], "logical_or"),
    **dict.fromkeys(["__invert__", "bitwise_not"], "logical_not"),
}


def _elementwise(op: str, b: Builder, *operands: Number) -> Value:
    return b.elementwise(op, *operands)


for _name, _op in ({n: n.partition(".")[0] for n in _SAME_NAME.split()} | _RENAMED).items():
    lowers(_name)(partial(_elementwise, _op))


def _bitwise(op: str, b: Builder, *operands: Number) -> Value:
    if b.expected.dtype != torch.bool:
        raise NotLowerable("works on the bits of whole numbers")
    return b.elementwise(op, *operands)


for _name, _op in _BITWISE.items():
    lowers(_name)(partial(_bitwise, _op))


def multiply(b: Builder, x: Number, y: Number) -> Number:
    if isinstance(x, Value) or isinstance(y, Value):
        return x if isinstance(y, int | float) and y == 1 else b.elementwise("mul", x, y)
    return x * y


@lowers("add")
def _add(b: Builder, x: Number, y: Number, alpha: float = 1) -> Value:
    return b.elementwise("add", x, multiply(b, y, alpha))


@lowers("sub")
def _sub(b: Builder, x: Number, y: Number, alpha: float = 1) -> Value:
    return b.elementwise("sub", x, multiply(b, y, alpha))


@lowers("rsub")
def _rsub(b: Builder, x: Number, y: Number, alpha: float = 1) -> Value:
    return _sub(b, y, x, alpha)


@lowers("addcmul")
def _addcmul(b: Builder, x: Number, y: Number, z: Number, value: float = 1) -> Value:
    return _add(b, x, multiply(b, y, z), value)


@lowers("div")
def _div(b: Builder, x: Number, y: Number, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        raise NotLowerable("rounds toward zero")
    quotient = b.elementwise("div", x, y)
    return b.elementwise("floor", quotient) if rounding_mode else quotient


@lowers("square")
def _square(b: Builder, x: Value) -> Value:
    return b.elementwise("mul", x, x)


@lowers("hardtanh")
def _hardtanh(b: Builder, x: Value, low: float = -1, high: float = 1) -> Value:
    return b.elementwise("hardtanh", x, low=float(low), high=float(high))


@lowers("relu6")
def _relu6(b: Builder, x: Value) -> Value:
    return _hardtanh(b, x, 0, 6)


def _passes_gradient_on_bound(clamp: Any) -> bool:
    """PyTorch's versions differ here, so ask the one that runs the model."""
    with torch.inference_mode(False), torch.enable_grad():
        on_bound = torch.zeros((), requires_grad=True)
        return bool(torch.autograd.grad(clamp(on_bound, 0), on_bound)[0])


def _clamp_like(
    torch_clamp: Any, b: Builder, x: Value, low: Number | None, high: Number | None
) -> Value:
    if any(isinstance(bound, Value | torch.Tensor) for bound in (low, high)):
        x = x if low is None else b.elementwise("maximum", x, low)
        return x if high is None else b.elementwise("minimum", x, high)
    op = "clamp" if _passes_gradient_on_bound(torch_clamp) else "hardtanh"
    return b.elementwise(
        op, x, low=-inf if low is None else low, high=inf if high is None else high
    )


@lowers("clamp", "clip")
def _clamp(b: Builder, x: Value, low: Number | None = None, high: Number | None = None) -> Value:
    return _clamp_like(torch.clamp, b, x, low, high)


@lowers("clamp_min")
def _clamp_min(b: Builder, x: Value, low: Number) -> Value:
    return _clamp_like(torch.clamp_min, b, x, low, None)


@lowers("clamp_max")
def _clamp_max(b: Builder, x: Value, high: Number) -> Value:
    return _clamp_like(torch.clamp_max, b, x, None, high)


@lowers("leaky_relu")
def _leaky_relu(b: Builder, x: Value, slope: float = 0.01) -> Value:
    return b.elementwise("leaky_relu", x, slope)


@lowers("prelu")
def _prelu(b: Builder, x: Value, slopes: Operand) -> Value:
    shape = (-1, *[1] * (x.ndim - 2))
    slopes = reshape(b, slopes, shape) if isinstance(slopes, Value) else slopes.reshape(shape)
    return b.elementwise("leaky_relu", x, slopes)


@lowers("elu")
def _elu(b: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return b.elementwise("elu", x, alpha=alpha, scale=scale, input_scale=input_scale)


@lowers("gelu")
def _gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    return b.elementwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


@lowers("softplus")
def _softplus(b: Builder, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    linear = b.elementwise("gt", multiply(b, x, beta), threshold)
    return b.elementwise("where", linear, x, b.elementwise("softplus", x, beta=beta))


@lowers("masked_fill")
def _masked_fill(b: Builder, x: Operand, mask: Operand, value: Number) -> Value:
    return b.elementwise("where", mask, value, x)


@lowers("index_put")
def _put_where(
    b: Builder, x: Operand, indices: Any, value: Operand, accumulate: bool = False
) -> Value:
    """`x[mask] = number`, as straight-through estimators are often written."""
    is_mask = len(indices) == 1 and b.expected.shape == getattr(indices[0], "shape", None)
    if accumulate or not is_mask or prod(value.shape) != 1:
        raise NotLowerable("is not of the form x[mask] = number, with a mask of the shape of x")
    return _masked_fill(b, x, indices[0], value)


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(b: Builder, x: Operand, probability: float, train: bool) -> Operand:
    if train and probability > 0:
        raise NotLowerable("is random even in eval mode")
    return x


@lowers("to", "_to_copy", "type_as")
def _cast(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Value:
    """Every floating type becomes float32."""
    targets = [getattr(arg, "dtype", arg) for arg in (*args, *kwargs.values())]
    dtype = next((target for target in targets if isinstance(target, torch.dtype)), None)
    if dtype is None:
        return x
    name = "float32" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int32"
    return b.elementwise("cast", x, dtype=name)
