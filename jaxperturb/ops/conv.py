"""XLA's own convolution. It is cuDNN's on a GPU, and has forward and reverse derivatives."""

from functools import partial

import jax
from jax import Array, lax

from jaxperturb.ops.windows import Window


def conv(x: Array, weight: Array, *, window: Window, groups: int = 1) -> Array:
    """Cross-correlate (N, H, W, C) with (kh, kw, C / groups, K) weights, as `conv2d` does."""
    return lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def conv_transpose(y: Array, weight: Array, *, window: Window, groups: int = 1) -> Array:
    """Apply the transpose of `conv` with the same arguments: (N, h, w, K) to (N, H, W, C)."""
    input_shape = (len(y), *window.input_size(y.shape[1:3]), weight.shape[2] * groups)
    forward = partial(conv, weight=weight, window=window, groups=groups)
    (x,) = jax.linear_transpose(forward, jax.ShapeDtypeStruct(input_shape, y.dtype))(y)
    return x
