"""CPU kernels for narrow layers, on (C, H, W, N) arrays.

A few channels fill no vector register, so the images take their place as the innermost axis.
Pools and activations need no form of their own: to them the channels are the batch. Everything
here has weight gradients too.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as barrier

from jaxperturb.ops.windows import Pair, Window, gather_taps, pad, scatter_taps

Kernel = Callable[..., Array]


def swap(x: Array) -> Array:
    """Between batch-first and planar."""
    return barrier(x.swapaxes(0, -1))


def _unfold(window: Window, size: Pair, x: Array) -> Array:
    """(C, *size, N) to (taps·C, h, w, N)."""
    return barrier(jnp.concatenate(gather_taps(x, window)))


def _fold(window: Window, size: Pair, taps: Array) -> Array:
    """The transpose of `_unfold`."""
    count = len(taps) // (window.size[0] * window.size[1])
    return barrier(
        scatter_taps(lambda tap, view: view[tap * count : (tap + 1) * count], [taps], window, size)
    )


def _linear_pair(function: Kernel, transpose: Kernel) -> Kernel:
    result = jax.custom_vjp(function, nondiff_argnums=(0, 1))
    result.defvjp(
        lambda window, size, x: (function(window, size, x), None),
        lambda window, size, _, gradient: (transpose(window, size, gradient),),
    )
    return result


unfold, fold = _linear_pair(_unfold, _fold), _linear_pair(_fold, _unfold)


def unfold_in_two(window: Window, x: Array) -> Array:
    """`unfold`, along columns and then along rows. XLA fuses only a few slices into one copy."""
    x = pad(x, window.padding)
    (height, width), (down, across) = window.size, window.stride
    for part in Window((1, width), (1, across)), Window((height, 1), (down, 1)):
        x = unfold(part, x.shape[1:3], x)
    return x


@jax.custom_vjp
def mix(matrix: Array, x: Array) -> Array:
    """(K, C) times (C, ...)."""
    # Without the barrier XLA folds a transpose into the product, which then takes a slow path.
    return barrier(barrier(matrix) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def _mix_backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (matrix, x), gradient = kept, barrier(gradient)
    rows, columns = gradient.reshape(len(gradient), -1), x.reshape(len(x), -1)
    # A product is fastest where its right operand fills whole registers.
    by_weight = barrier(rows @ columns.T) if len(rows) % 8 else barrier(columns @ rows.T).T
    return by_weight, mix(matrix.T, gradient)


mix.defvjp(lambda matrix, x: (mix(matrix, x), (matrix, x)), _mix_backward)


def add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 1))


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return add_bias(mix(weight.T, x), bias)


def conv(x: Array, weight: Array, bias: Array | None = None, *, window: Window) -> Array:
    """At stride 1: rows of taps go into one product, whose columns of taps are then added up.

    That copies each value kh + kw times, where laying out all taps would copy it kh·kw times.
    """
    height, width, inputs, outputs = weight.shape
    size = window.output_size(x.shape[1:3])
    x = pad(x, window.padding)
    rows = unfold(Window((height, 1)), x.shape[1:3], x)
    matrix = weight[:, ::-1].transpose(1, 3, 0, 2).reshape(width * outputs, height * inputs)
    columns = Window((1, width), padding=((0, 0), (width - 1, width - 1)))
    return add_bias(fold(columns, size, mix(matrix, rows)), bias)
