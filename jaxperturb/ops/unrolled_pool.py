"""Pooling that is unrolled over the taps, because XLA's gradient of a pool is a slow scatter."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import Pair, Window, gather_taps, pad, scatter_taps, total

# For a window with more taps than this, unrolling is no faster than XLA's own pooling.
MAX_UNROLLED_TAPS = 49


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unrolled_max_pool(window: Window, input_size: Pair, x: Array) -> Array:
    """Compute `max_pool`. The backward pass needs only one byte for each output."""
    maximum, _ = _max_pool_forward(window, input_size, x)
    return maximum


def _max_pool_forward(window: Window, input_size: Pair, x: Array) -> tuple[Array, Array]:
    """Return each window's maximum, and the index of the first tap that has it."""
    taps = gather_taps(x, window, -np.inf)
    maximum = materialize(reduce(lax.max, taps))
    argmax = jnp.full(maximum.shape, len(taps) - 1, jnp.int8)
    for index in reversed(range(len(taps) - 1)):
        argmax = jnp.where(taps[index] == maximum, np.int8(index), argmax)
    return maximum, argmax


def _max_pool_backward(
    window: Window, input_size: Pair, argmax: Array, gradient: Array
) -> tuple[Array]:
    windows_tile_the_input = window.size == window.stride and window.dilation == (1, 1)
    if windows_tile_the_input:
        return (_spread_over_tiles(window, input_size, argmax, gradient),)

    def contribution(tap: int, gradient: Array, argmax: Array) -> Array:
        return jnp.where(argmax == tap, gradient, 0)

    return (scatter_taps(contribution, [gradient, argmax], window, input_size),)


def _spread_over_tiles(window: Window, input_size: Pair, argmax: Array, gradient: Array) -> Array:
    """Return the input gradient for windows that do not overlap, which takes only one `where`."""
    height, width = window.size
    batch, rows, columns, channels = gradient.shape
    gradient, argmax = materialize((gradient, argmax))
    gradient = gradient[:, :, None, :, None]
    argmax = argmax[:, :, None, :, None]

    shape = (batch, rows, height, columns, width, channels)
    index_along = partial(lax.broadcasted_iota, jnp.int8, shape)
    tap = width * index_along(2) + index_along(4)
    tiles = materialize(jnp.where(argmax == tap, gradient, 0))
    merged = tiles.reshape(batch, rows * height, columns * width, channels)

    # Crop the padding, and add zeros for any last rows and columns that no window reached.
    (top, _), (left, _) = window.padding
    bottom = top + input_size[0] - rows * height
    right = left + input_size[1] - columns * width
    return pad(merged, [(-top, bottom), (-left, right)])


unrolled_max_pool.defvjp(_max_pool_forward, _max_pool_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unrolled_sum_pool(window: Window, input_size: Pair, x: Array) -> Array:
    """Compute `sum_pool`."""
    return total(gather_taps(x, window))


def _sum_pool_forward(window: Window, input_size: Pair, x: Array) -> tuple[Array, None]:
    return unrolled_sum_pool(window, input_size, x), None


def _sum_pool_backward(window: Window, input_size: Pair, _: None, gradient: Array) -> tuple[Array]:
    return (scatter_taps(lambda tap, view: view, [gradient], window, input_size),)


unrolled_sum_pool.defvjp(_sum_pool_forward, _sum_pool_backward)
