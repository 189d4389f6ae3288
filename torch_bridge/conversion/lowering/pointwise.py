"""Elementwise operators: arithmetic, logic, casts and activations."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape
from torch_bridge.conversion.lowering.registry import lowers

# A tensor of either kind, or a plain number.
Argument = Operand | float

# These have the same name in the graph, apart from an overload after the dot.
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


def _elementwise(op: str, b: Builder, *operands: Argument) -> Value:
    return b.elementwise(op, *operands)


for _name in _SAME_NAME.split():
    lowers(_name)(partial(_elementwise, _name.partition(".")[0]))
for _name, _op in _RENAMED.items():
    lowers(_name)(partial(_elementwise, _op))


def _bitwise(op: str, b: Builder, *operands: Argument) -> Value:
    if b.traced_result.dtype != torch.bool:
        raise NotLowerable("works on the bits of whole numbers")
    return b.elementwise(op, *operands)


for _name, _op in _BITWISE.items():
    lowers(_name)(partial(_bitwise, _op))


def multiply(b: Builder, x: Argument, y: Argument) -> Argument:
    """Compute `x * y`, with no node if both are constants or `y` is the number 1."""
    if isinstance(x, Value) or isinstance(y, Value):
        is_one = isinstance(y, int | float) and y == 1
        return x if is_one else b.elementwise("mul", x, y)
    return x * y


@lowers("add")
def _add(b: Builder, x: Argument, y: Argument, alpha: float = 1) -> Value:
    return b.elementwise("add", x, multiply(b, y, alpha))


@lowers("sub")
def _sub(b: Builder, x: Argument, y: Argument, alpha: float = 1) -> Value:
    return b.elementwise("sub", x, multiply(b, y, alpha))


@lowers("rsub")
def _rsub(b: Builder, x: Argument, y: Argument, alpha: float = 1) -> Value:
    return _sub(b, y, x, alpha)


@lowers("addcmul")
def _addcmul(b: Builder, x: Argument, y: Argument, z: Argument, value: float = 1) -> Value:
    return _add(b, x, multiply(b, y, z), value)


@lowers("div")
def _div(b: Builder, x: Argument, y: Argument, rounding_mode: str | None = None) -> Value:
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


def _passes_gradient_on_bound(torch_clamp: Callable[..., torch.Tensor]) -> bool:
    """Whether a value exactly on a bound gets a gradient. It depends on PyTorch's version."""
    with torch.inference_mode(False), torch.enable_grad():
        on_bound = torch.zeros((), requires_grad=True)
        (gradient,) = torch.autograd.grad(torch_clamp(on_bound, 0), on_bound)
        return bool(gradient)


def _clamp_like(
    torch_clamp: Callable[..., torch.Tensor],
    b: Builder,
    x: Value,
    low: Argument | None,
    high: Argument | None,
) -> Value:
    """Clamp `x`, with the same gradient on the bounds as the function `torch_clamp`."""
    if any(isinstance(bound, Value | torch.Tensor) for bound in (low, high)):
        if low is not None:
            x = b.elementwise("maximum", x, low)
        if high is not None:
            x = b.elementwise("minimum", x, high)
        return x
    # The graph's "clamp" passes a gradient on its bounds, and its "hardtanh" does not.
    op = "clamp" if _passes_gradient_on_bound(torch_clamp) else "hardtanh"
    low = -inf if low is None else low
    high = inf if high is None else high
    return b.elementwise(op, x, low=low, high=high)


@lowers("clamp", "clip")
def _clamp(
    b: Builder, x: Value, low: Argument | None = None, high: Argument | None = None
) -> Value:
    return _clamp_like(torch.clamp, b, x, low, high)


@lowers("clamp_min")
def _clamp_min(b: Builder, x: Value, low: Argument) -> Value:
    return _clamp_like(torch.clamp_min, b, x, low, None)


@lowers("clamp_max")
def _clamp_max(b: Builder, x: Value, high: Argument) -> Value:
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
    is_linear = b.elementwise("gt", multiply(b, x, beta), threshold)
    return b.elementwise("where", is_linear, x, b.elementwise("softplus", x, beta=beta))


@lowers("masked_fill")
def _masked_fill(b: Builder, x: Operand, mask: Operand, value: Argument) -> Value:
    return b.elementwise("where", mask, value, x)


@lowers("index_put")
def _index_put(
    b: Builder, x: Operand, indices: Sequence[Operand], value: Operand, accumulate: bool = False
) -> Value:
    """Lower only `x[mask] = number`, as straight-through estimators are often written."""
    is_mask = len(indices) == 1 and b.traced_result.shape == getattr(indices[0], "shape", None)
    if accumulate or not is_mask or prod(value.shape) != 1:
        raise NotLowerable("is not of the form x[mask] = number, with a mask of the shape of x")
    return _masked_fill(b, x, indices[0], value)


@lowers("alpha_dropout", "feature_alpha_dropout")
def _dropout(b: Builder, x: Operand, probability: float, train: bool) -> Operand:
    if train and probability > 0:
        raise NotLowerable("is random, in a way that has no lowering")
    return x


@lowers("to", "_to_copy", "type_as")
def _cast(b: Builder, x: Value, *args: object, **kwargs: object) -> Value:
    """Every floating type becomes float32, and every integer type int32. Devices are ignored."""
    # The new type is an argument itself, or that of a tensor among the arguments.
    candidates = [getattr(arg, "dtype", arg) for arg in (*args, *kwargs.values())]
    dtype = next((c for c in candidates if isinstance(c, torch.dtype)), None)
    if dtype is None:
        return x
    if dtype.is_floating_point:
        return b.elementwise("cast", x, dtype="float32")
    return b.elementwise("cast", x, dtype="bool" if dtype == torch.bool else "int32")
