"""The operators that a graph may call. Values and derivatives at kinks are PyTorch's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops import gabor, pool, training
from jaxperturb.ops.conv import conv, conv_transpose
from jaxperturb.ops.cpu import activations as lean
from jaxperturb.ops.cpu import planar
from jaxperturb.ops.cpu.frozen_conv import ConvPlan, frozen_conv
from jaxperturb.ops.cpu.trained_conv import trained_conv, trained_product
from jaxperturb.ops.nonsmooth import absolute, clamp
from jaxperturb.ops.windows import Pair, Window, gather_taps, scatter_taps

Operator = Callable[..., Array]


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def _conv(
    op: Operator, x: Array, weight: Array, bias: Array | None = None, **geometry: Any
) -> Array:
    return _add_bias(op(x, weight, **geometry), bias)


def _fold(taps: Array, *, window: Window, size: Pair) -> Array:
    by_tap = jnp.unstack(taps, axis=3)
    return scatter_taps(lambda tap, *views: views[tap], by_tap, window, size)


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return _add_bias(jnp.tensordot(x, weight, 1), bias)


def _frozen_conv(
    x: Array, forward: Array, backward: Array, bias: Array | None = None, *, plan: ConvPlan
) -> Array:
    return _add_bias(frozen_conv(plan, x, forward, backward), bias)


def _frozen_linear(x: Array, *weights: Array, plan: ConvPlan) -> Array:
    rows = x.reshape(x.shape[0], 1, -1, x.shape[-1])
    return _frozen_conv(rows, *weights, plan=plan).reshape(*x.shape[:-1], -1)


def _gabor(
    layer: Operator, x: Array, mixing: Array, *families: Array, window: Window, orientations: int
) -> Array:
    bank = gabor.gabor_filters(*families, size=window.size, orientations=orientations)
    return layer(x, bank, mixing, None, window)


def _scale_shift(x: Array, scale: Array, shift: Array) -> Array:
    return _add_bias(x * lax.broadcast_to_rank(scale, x.ndim), shift)


def _batch_norm(
    x: Array, mean: Array, variance: Array, scale: Array, shift: Array, *, eps: float
) -> Array:
    mean, variance = lax.stop_gradient((mean, variance))
    return _scale_shift(_add_bias(x, -mean), scale * lax.rsqrt(variance + eps), shift)


def _standardize(x: Array, *, axes: tuple[int, ...], eps: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _hardtanh(x: Array, *, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x, low=-3, high=3) * (1 / 6) + 0.5


def _elu(x: Array, *, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _norm(x: Array, *, axes: tuple[int, ...]) -> Array:
    squares = jnp.square(x).sum(axes)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _first_max(x: Array, *, axis: int) -> Array:
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)


def _concatenate(*parts: Array, axis: int) -> Array:
    batch = reduce(np.broadcast_shapes, (part.shape[:1] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(p, batch + p.shape[1:]) for p in parts], axis)


def _einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation, *operands)


def _pad(x: Array, *, padding: Sequence[tuple[int, int]], value: float) -> Array:
    return lax.pad(x, jnp.asarray(value, x.dtype), [(*amounts, 0) for amounts in padding])


def _resample(x: Array, matrix: Array, *, axis: int) -> Array:
    # Interpolation weights must not be rounded to TF32.
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0), precision="highest"), -1, axis)


def run_nodes(nodes: Iterable[Any], values: dict[str, Array], nudges: Mapping[str, Any]) -> None:
    """Add each node's result to `values`, with its entry in `nudges` added to it."""
    for node in nodes:
        inputs = [values[i] if isinstance(i, str) else i for i in node.inputs]
        value = find_operator(node.op)(*inputs, **dict(node.settings))
        nudge = nudges.get(node.name)
        values[node.name] = value if nudge is None else value + nudge.reshape(value.shape)


def _custom_backward(
    y: Array, x: Array, *saved: Array, nodes: tuple, reads: tuple[str, ...], result: str
) -> Array:
    """`y`, whose gradient also reaches `x` through a model's own backward pass.

    That pass is `nodes`. They know the gradient of `y` and the `saved` values by the names in
    `reads`, and leave the gradient of `x` under the name `result`.
    """
    shape, dtype = x.shape, x.dtype

    def backward(saved: tuple[Array, ...], gradient: Array) -> tuple:
        values = dict(zip(reads, (gradient, *saved), strict=True))
        run_nodes(nodes, values, {})
        return gradient, jnp.broadcast_to(values[result], shape).astype(dtype), None

    attached = jax.custom_vjp(lambda y, x, saved: y)
    attached.defvjp(lambda y, x, saved: (y, saved), backward)
    return attached(y, x, saved)


PLAIN: dict[str, Operator] = {
    "conv": partial(_conv, conv),
    "conv_transpose": partial(_conv, conv_transpose),
    "unfold": lambda x, *, window: jnp.stack(gather_taps(x, window), 3),
    "fold": _fold,
    "linear": _linear,
    "gabor": partial(_gabor, gabor.plain_layer),
    "einsum": _einsum,
    "batch_norm": _batch_norm,
    "standardize": _standardize,
    "max_pool": pool.max_pool,
    "sum_pool": pool.sum_pool,
    "resample": _resample,
    # Activations
    "relu": jax.nn.relu,
    "hardtanh": _hardtanh,
    "clamp": clamp,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, x * slope),
    "elu": _elu,
    "gelu": lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": lambda x, *, beta: jax.nn.softplus(x * beta) / beta,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    # Arithmetic
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "pow": jnp.power,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "neg": jnp.negative,
    "abs": absolute,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "reciprocal": jnp.reciprocal,
    "erf": lax.erf,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "sign": jnp.sign,
    "floor": jnp.floor,
    "round": jnp.round,
    "detach": lax.stop_gradient,
    "custom_backward": _custom_backward,
    # Logic
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "logical_not": jnp.logical_not,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "where": jnp.where,
    "mask_scores": lambda x, m: jnp.where(m, x, -np.inf) if m.dtype == bool else x + m,
    "cast": lambda x, *, dtype: x.astype(dtype),
    # Reductions
    "sum": lambda x, *, axes: x.sum(axes),
    "mean": lambda x, *, axes: x.mean(axes),
    "amax": lambda x, *, axes: x.max(axes),
    "amin": lambda x, *, axes: x.min(axes),
    "norm": _norm,
    "first_max": _first_max,
    "argmax": lambda x, *, axis: x.argmax(axis, keepdims=True),
    # Layout
    "reshape": lambda x, *, to: x.reshape(-1, *to),
    "transpose": lambda x, *, axes: x.transpose(axes),
    "broadcast": lambda x, *, to: jnp.broadcast_to(x, (x.shape[0], *to)),
    "slice": lambda x, *, axis, start, stop, step: lax.slice_in_dim(x, start, stop, step, axis),
    "take": lambda x, indices, *, axis: jnp.take(x, indices, axis, mode="clip"),
    "concatenate": _concatenate,
    "pad": _pad,
}

PRODUCTS = ("conv", "conv_transpose", "linear", "einsum")
_GATES = ("relu", "hardtanh")
_SMOOTH = ("gelu", "gelu_tanh", "silu", "mish", "hardswish")


def _lean_activation(op: str, is_gate: bool, x: Array, **settings: float) -> Array:
    return lean.activation(partial(PLAIN[op], **settings), is_gate, x)


def _in_bfloat16(op: str, *inputs: Array, **settings: Any) -> Array:
    """XLA fuses the casts into their neighbours. Sums, norms and residuals stay in float32."""
    return PLAIN[op](*(x.astype(jnp.bfloat16) for x in inputs), **settings).astype(jnp.float32)


# Only the frozen form uses these. They are never saved.
FROZEN: dict[str, Operator] = {
    "scale_shift": _scale_shift,
    **{f"bfloat16_{op}": partial(_in_bfloat16, op) for op in PRODUCTS},
    **{f"lean_{op}": partial(_lean_activation, op, True) for op in _GATES},
    **{f"lean_{op}": partial(_lean_activation, op, False) for op in _SMOOTH},
    "lean_standardize": lambda x, *, axes, eps: lean.standardize(axes, eps, x),
    "lean_softmax": lambda x, *, axis: lean.softmax(axis, x),
    "lean_gabor": partial(_gabor, gabor.grouped_layer),
    "swap": planar.swap,
    "planar_conv": planar.conv,
    "planar_gabor": partial(_gabor, gabor.planar_layer),
    "planar_linear": planar.linear,
    "frozen_conv": _frozen_conv,
    "frozen_linear": _frozen_linear,
    "unrolled_max_pool": lambda x, *, window: pool.unrolled_max_pool(window, x.shape[1:3], x),
    "unrolled_sum_pool": lambda x, *, window: pool.unrolled_sum_pool(window, x.shape[1:3], x),
}

# Only training uses these. A "lean_" form stands in for its operator on a CPU.
TRAINING: dict[str, Callable[..., Any]] = {
    "dropout": training.dropout,
    "train_batch_norm": training.batch_norm,
    "item": lambda values, *, index: values[index],
    "lean_train_batch_norm": partial(training.batch_norm, lean=True),
    "lean_linear": lambda x, w, b=None: _add_bias(trained_product(x, w), b),
    "lean_conv": lambda x, w, b=None, *, window, groups: _add_bias(trained_conv(window, x, w), b),
}

OPERATORS = PLAIN | FROZEN | TRAINING


def find_operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise ValueError(
            f"The model uses the operator {name!r}, which this process does not know. It was saved "
            "by a newer jaxperturb, or with a lowering that must be registered first."
        )
    return OPERATORS[name]
