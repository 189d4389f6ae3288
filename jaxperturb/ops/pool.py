"""Pooling over (N, H, W, C) arrays."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.windows import Window, gather_taps


def _reduce_window(
    x: Array, identity: float, combine: Callable[[Array, Array], Array], window: Window
) -> Array:
    return lax.reduce_window(
        x,
        identity,
        combine,
        window_dimensions=(1, *window.size, 1),
        window_strides=(1, *window.stride, 1),
        padding=((0, 0), *window.padding, (0, 0)),
        window_dilation=(1, *window.dilation, 1),
    )


def max_pool(x: Array, *, window: Window) -> Array:
    """Return each window's maximum. Of equal maxima the first gets the gradient, as in PyTorch."""
    if window.dilation == (1, 1):
        return _reduce_window(x, -np.inf, lax.max, window)
    # JAX cannot differentiate a dilated `reduce_window`.
    maximum, *other_taps = gather_taps(x, window, -np.inf)
    for tap in other_taps:
        maximum = jnp.where((tap > maximum) | jnp.isnan(tap), tap, maximum)
    return maximum


def sum_pool(x: Array, *, window: Window) -> Array:
    """Return each window's sum. Average pooling is this, followed by a division."""
    return _reduce_window(x, 0.0, lax.add, window)
