"""The operators that a converted model is made of.

Each gives the values that PyTorch does, and its derivatives at non-smooth points. An operator takes
a node's inputs as positional arguments, and the node's settings as keywords.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops import gabor, noise, pool
from jaxperturb.ops.conv import conv, conv_transpose
from jaxperturb.ops.nonsmooth import absolute, clamp
from jaxperturb.ops.windows import Pair, Window, gather_taps, scatter_taps

Operator = Callable[..., Array]


def add_bias(y: Array, bias: Array | None) -> Array:
    """Add a (K,) bias, if there is one, to (..., K)."""
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def _conv(
    x: Array, weight: Array, bias: Array | None = None, *, window: Window, groups: int = 1
) -> Array:
    return add_bias(conv(x, weight, window=window, groups=groups), bias)


def _conv_transpose(
    x: Array, weight: Array, bias: Array | None = None, *, window: Window, groups: int = 1
) -> Array:
    return add_bias(conv_transpose(x, weight, window=window, groups=groups), bias)


def _unfold(x: Array, *, window: Window) -> Array:
    """Extract each window's values: (N, H, W, C) to (N, h, w, taps, C)."""
    return jnp.stack(gather_taps(x, window), 3)


def _fold(taps: Array, *, window: Window, size: Pair) -> Array:
    """Apply the transpose of `_unfold`: (N, h, w, taps, C) to (N, *size, C)."""
    by_tap = jnp.unstack(taps, axis=3)
    return scatter_taps(lambda tap, *views: views[tap], by_tap, window, size)


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return add_bias(jnp.tensordot(x, weight, 1), bias)


def run_gabor(
    layer: Operator, x: Array, mixing: Array, *parameters: Array, window: Window, **bank_shape: int
) -> Array:
    """Run this form of the Gabor `layer`. `parameters` are λ, ψ, σ, γ, α and perhaps a bias."""
    bank = gabor.gabor_filters(*parameters[:5], size=window.size, **bank_shape)
    return layer(x, bank, mixing, parameters[5] if parameters[5:] else None, window)


def scale_shift(x: Array, scale: Array, shift: Array) -> Array:
    """Return x·scale + shift, with one scale and one shift for each channel."""
    return add_bias(x * lax.broadcast_to_rank(scale, x.ndim), shift)


def _batch_norm(
    x: Array, mean: Array, variance: Array, gain: Array, offset: Array, *, eps: float
) -> Array:
    """Apply BatchNorm in eval mode."""
    mean, variance = lax.stop_gradient((mean, variance))
    centred = add_bias(x, -mean)
    return scale_shift(centred, gain * lax.rsqrt(variance + eps), offset)


def _standardize(x: Array, *, axes: tuple[int, ...], eps: float) -> Array:
    """Return (x − mean) / √(variance + eps) over `axes`, as in LayerNorm and GroupNorm."""
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _hardtanh(x: Array, *, low: float, high: float) -> Array:
    """Clip to [low, high]. Unlike `clamp`, this has derivative 0 on the bounds."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x, low=-3, high=3) * (1 / 6) + 0.5


def _elu(x: Array, *, alpha: float, scale: float, input_scale: float) -> Array:
    # The inner `where` keeps the exponential from overflowing, which would make the gradient NaN.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _mask_scores(scores: Array, mask: Array) -> Array:
    """Apply an attention mask. A boolean one marks the scores to keep, and any other is added."""
    if mask.dtype == bool:
        return jnp.where(mask, scores, -np.inf)
    return scores + mask


def _norm(x: Array, *, axes: tuple[int, ...]) -> Array:
    """Return the L2 norm over `axes`, with gradient 0 where it is 0."""
    squares = jnp.square(x).sum(axes)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _first_max(x: Array, *, axis: int) -> Array:
    """Return the maximum along an axis. Of equal maxima only the first gets the gradient."""
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)


def _concatenate(*parts: Array, axis: int) -> Array:
    """Concatenate. A constant, such as a class token, has a batch axis of 1 and is repeated."""
    batch = np.broadcast_shapes(*(part.shape[:1] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(part, batch + part.shape[1:]) for part in parts], axis)


def _pad(x: Array, *, padding: Sequence[Pair], value: float) -> Array:
    """Pad every axis by (before, after). A negative amount crops."""
    return lax.pad(x, jnp.asarray(value, x.dtype), [(*amounts, 0) for amounts in padding])


def _resample(x: Array, matrix: Array, *, axis: int) -> Array:
    """Resize one axis with an (old length, new length) matrix of interpolation weights."""
    # A GPU would otherwise round the interpolation weights to TF32.
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0), precision="highest"), -1, axis)


def _noise(keys: Array, *, distribution: str, to: tuple[int, ...], number: int) -> Array:
    """Draw "normal" or "uniform" noise for each image. `number` tells a graph's draws apart."""
    draw = {"normal": noise.normal, "uniform": noise.uniform}[distribution]
    return jax.vmap(lambda key: draw(jax.random.fold_in(key, number), to))(keys)


PLAIN: dict[str, Operator] = {
    # Layers
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "unfold": _unfold,
    "fold": _fold,
    "linear": _linear,
    "gabor": partial(run_gabor, gabor.plain_layer),
    "einsum": lambda *operands, equation: jnp.einsum(equation, *operands),
    "batch_norm": _batch_norm,
    "standardize": _standardize,
    "max_pool": pool.max_pool,
    "sum_pool": pool.sum_pool,
    "resample": _resample,
    "noise": _noise,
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
    "mask_scores": _mask_scores,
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
    "unbatch": lambda x: x[0],
    "transpose": lambda x, *, axes: x.transpose(axes),
    "broadcast": lambda x, *, to: jnp.broadcast_to(x, (x.shape[0], *to)),
    "slice": lambda x, *, axis, start, stop, step: lax.slice_in_dim(x, start, stop, step, axis),
    "take": lambda x, indices, *, axis: jnp.take(x, indices, axis, mode="clip"),
    "concatenate": _concatenate,
    "pad": _pad,
}
