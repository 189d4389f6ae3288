"""Kernels for layers with few channels, on arrays in the *planar* layout (C, H, W, N).

A few channels do not fill a vector register, so the images take their place as the innermost axis.
Pools and activations need no planar form: they treat the channels as the batch, and the images as
channels. Every kernel here has weight gradients too.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import Pair, Window, gather_taps, pad, scatter_taps

# A linear function of an array, given a window and the (rows, columns) that it slides over.
_WindowedMap = Callable[[Window, Pair, Array], Array]
# The float32 values in one AVX2 register.
_REGISTER_WIDTH = 8


def swap(x: Array) -> Array:
    """Swap the first and the last axis, which converts to the planar layout and back."""
    return materialize(x.swapaxes(0, -1))


def _unfold(window: Window, size: Pair, x: Array) -> Array:
    """Concatenate the window's taps as channels (im2col): (C, *size, N) to (taps·C, h, w, N)."""
    return materialize(jnp.concatenate(gather_taps(x, window)))


def _fold(window: Window, size: Pair, taps: Array) -> Array:
    """Apply the transpose of `_unfold`: (taps·C, h, w, N) to (C, *size, N)."""
    channels = len(taps) // window.tap_count

    def contribution(tap: int, view: Array) -> Array:
        return view[tap * channels : (tap + 1) * channels]

    return materialize(scatter_taps(contribution, [taps], window, size))


def _with_transpose(function: _WindowedMap, transpose: _WindowedMap) -> _WindowedMap:
    """Return the linear `function` with a custom VJP that calls `transpose`."""
    differentiable = jax.custom_vjp(function, nondiff_argnums=(0, 1))
    differentiable.defvjp(
        lambda window, size, x: (function(window, size, x), None),
        lambda window, size, _, gradient: (transpose(window, size, gradient),),
    )
    return differentiable


unfold = _with_transpose(_unfold, _fold)
fold = _with_transpose(_fold, _unfold)


def unfold_in_two_steps(window: Window, x: Array) -> Array:
    """Compute `unfold` for an undilated window, first horizontally and then vertically.

    That is faster than one step, since XLA fuses only a few slices into one copy.
    """
    x = pad(x, window.padding)
    horizontal = Window((1, window.size[1]), (1, window.stride[1]))
    vertical = Window((window.size[0], 1), (window.stride[0], 1))
    for step in (horizontal, vertical):
        x = unfold(step, (x.shape[1], x.shape[2]), x)
    return x


@jax.custom_vjp
def matmul(matrix: Array, x: Array) -> Array:
    """Multiply a (K, C) matrix with (C, ...), which gives (K, ...)."""
    # Otherwise XLA folds a transpose into the matrix product, which then takes a slow path.
    y = materialize(materialize(matrix) @ x.reshape(len(x), -1))
    return y.reshape(-1, *x.shape[1:])


def _matmul_forward(matrix: Array, x: Array) -> tuple[Array, tuple[Array, Array]]:
    return matmul(matrix, x), (matrix, x)


def _matmul_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    matrix, x = saved
    gradient = materialize(gradient)
    flat_gradient = gradient.reshape(len(gradient), -1)
    flat_x = x.reshape(len(x), -1)
    # A matrix product is fastest where the rows of its right operand fill whole registers.
    if len(gradient) % _REGISTER_WIDTH == 0:
        matrix_gradient = materialize(flat_x @ flat_gradient.T).T
    else:
        matrix_gradient = materialize(flat_gradient @ flat_x.T)
    return matrix_gradient, matmul(matrix.T, gradient)


matmul.defvjp(_matmul_forward, _matmul_backward)


def add_bias(y: Array, bias: Array | None) -> Array:
    """Add a (K,) bias, if there is one, to (K, ...)."""
    if bias is None:
        return y
    return y + bias.reshape((-1,) + (1,) * (y.ndim - 1))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Apply a linear layer with (C, K) weights: (C, N) to (K, N)."""
    return add_bias(matmul(weight.T, x), bias)


def conv(x: Array, weight: Array, bias: Array | None = None, *, window: Window) -> Array:
    """Convolve with (kh, kw, C, K) weights, without dilation.

    Without a stride, only the window's rows are unfolded. One matrix product then gives a partial
    result for each of the window's columns, and these are shifted and added up. That copies each
    value kh + kw times, where unfolding all taps would copy it kh·kw times.
    """
    height, width, in_channels, out_channels = weight.shape
    if not window.is_dense:
        taps = unfold_in_two_steps(window, x)
        return add_bias(matmul(weight.reshape(-1, out_channels).T, taps), bias)
    output_size = window.output_size(x.shape[1:3])
    x = pad(x, window.padding)
    rows = unfold(Window((height, 1)), (x.shape[1], x.shape[2]), x)
    # `fold` shifts in the opposite direction to a convolution, so the columns are reversed.
    by_column = weight[:, ::-1].transpose(1, 3, 0, 2)
    matrix = by_column.reshape(width * out_channels, height * in_channels)
    column_window = Window((1, width), padding=((0, 0), (width - 1, width - 1)))
    return add_bias(fold(column_window, output_size, matmul(matrix, rows)), bias)
