"""The plain convolution: cuDNN's on a GPU, and differentiable in every way."""

from jax import Array, lax

from jaxperturb.ops.windows import Window


def conv(x: Array, weight: Array, *, window: Window, groups: int = 1) -> Array:
    """Cross-correlate (N, H, W, C) with (kh, kw, C / groups, K)."""
    return lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
