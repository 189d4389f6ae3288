"""Pooling: XLA's own, and CPU forms whose gradients avoid its slow window scatters."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.windows import Pair, Window, gather_taps, pad, scatter_taps, total

# The CPU forms unroll the window, which stops paying beyond this many taps.
MAX_UNROLLED_TAPS = 49


def _geometry(window: Window) -> dict:
    return {
        "window_dimensions": (1, *window.size, 1),
        "window_strides": (1, *window.stride, 1),
        "padding": ((0, 0), *window.padding, (0, 0)),
        "window_dilation": (1, *window.dilation, 1),
    }


def max_pool(x: Array, *, window: Window) -> Array:
    """Of equal maxima the first takes the gradient, as in PyTorch."""
    if window.dilation == (1, 1):
        return lax.reduce_window(x, -np.inf, lax.max, **_geometry(window))
    # JAX cannot differentiate a dilated `reduce_window`.
    taps = gather_taps(x, window, -np.inf)
    return reduce(lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps)


def sum_pool(x: Array, *, window: Window) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, **_geometry(window))


def _max_pool_forward(window: Window, input_size: Pair, x: Array) -> tuple[Array, Array]:
    taps = gather_taps(x, window, -np.inf)
    best = lax.optimization_barrier(reduce(lax.max, taps))
    winner = jnp.full(best.shape, len(taps) - 1, jnp.int8)
    for index in reversed(range(len(taps) - 1)):
        winner = jnp.where(taps[index] == best, np.int8(index), winner)
    return best, winner


def _spread_over_tiles(window: Window, input_size: Pair, winner: Array, gradient: Array) -> Array:
    """Where windows do not overlap, the gradient is one select."""
    (height, width), (batch, rows, columns, channels) = window.size, gradient.shape
    gradient, winner = (
        a[:, :, None, :, None] for a in lax.optimization_barrier((gradient, winner))
    )
    index = partial(lax.broadcasted_iota, jnp.int8, (batch, rows, height, columns, width, channels))
    tiles = lax.optimization_barrier(jnp.where(winner == width * index(2) + index(4), gradient, 0))
    tiles = tiles.reshape(batch, rows * height, columns * width, channels)
    sides = zip(window.padding, input_size, tiles.shape[1:3], strict=True)
    return pad(tiles, [(-before, side + before - have) for (before, _), side, have in sides])


def _max_pool_backward(
    window: Window, input_size: Pair, winner: Array, gradient: Array
) -> tuple[Array]:
    if window.size == window.stride and window.dilation == (1, 1):
        return (_spread_over_tiles(window, input_size, winner, gradient),)

    def contribution(tap: int, gradient: Array, winner: Array) -> Array:
        return jnp.where(winner == tap, gradient, 0)

    return (scatter_taps(contribution, [gradient, winner], window, input_size),)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unrolled_max_pool(window: Window, input_size: Pair, x: Array) -> Array:
    """`max_pool`, keeping one byte for each output for the backward pass."""
    return _max_pool_forward(window, input_size, x)[0]


unrolled_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unrolled_sum_pool(window: Window, input_size: Pair, x: Array) -> Array:
    return total(gather_taps(x, window))


unrolled_sum_pool.defvjp(
    lambda window, size, x: (unrolled_sum_pool(window, size, x), None),
    lambda window, size, _, gradient: (scatter_taps(lambda _, g: g, [gradient], window, size),),
)
