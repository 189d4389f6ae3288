"""A GPU's convolution for a network's first layer, whose three channels are too few for cuDNN.

Tensor cores need the channels in multiples of 8. So each block of neighbouring pixels becomes one
position with many channels, and the kernel gives the outputs of a whole block at once.
"""

import jax.numpy as jnp
from jax import Array

from jaxperturb.ops.conv import conv
from jaxperturb.ops.windows import Window, ceil_div, pad

# The most input channels for which blocks are used.
MAX_CHANNELS = 4
# A block is made wide enough to hold this many values. On an H200, 24 and 96 are slower.
_LEAST_BLOCK_VALUES = 48


def _outputs_per_block(window: Window, channels: int) -> int:
    values = window.stride[0] * window.stride[1] * channels
    return 1 << (ceil_div(_LEAST_BLOCK_VALUES, values) - 1).bit_length()


def _into_blocks(x: Array, height: int, width: int) -> Array:
    """Turn (N, H, W, C) into (N, H / height, W / width, height·width·C)."""
    count, rows, columns, channels = x.shape
    blocks = x.reshape(count, rows // height, height, columns // width, width * channels)
    return blocks.swapaxes(2, 3).reshape(count, rows // height, columns // width, -1)


def blocked_conv(x: Array, weight: Array, bias: Array | None = None, *, window: Window) -> Array:
    """Compute `conv` for one group and no dilation, and add the `bias` if there is one."""
    rows, columns = window.output_size(x.shape[1:3])
    height, stride = window.stride
    outputs = _outputs_per_block(window, x.shape[3])
    width = outputs * stride
    taps = ceil_div(window.size[0], height), ceil_div(window.size[1] + width - stride, width)

    # The filters have a copy for each output of a block, each one stride further to the right.
    filters = weight.transpose(3, 0, 1, 2)
    below, beside = taps[0] * height - window.size[0], taps[1] * width - window.size[1]
    shifts = range(0, width, stride)
    copies = jnp.concatenate([pad(filters, [(0, below), (left, beside - left)]) for left in shifts])
    kernel = _into_blocks(copies, height, width).transpose(1, 2, 3, 0)

    (top, _), (left, _) = window.padding
    bottom = (rows + taps[0] - 1) * height - x.shape[1] - top
    right = (ceil_div(columns, outputs) + taps[1] - 1) * width - x.shape[2] - left
    blocks = _into_blocks(pad(x, [(top, bottom), (left, right)]), height, width)
    y = conv(blocks, kernel, window=Window(taps))
    if bias is not None:  # before the reshape, so that cuDNN adds it
        y += jnp.tile(bias, outputs)[None, None, None]
    return y.reshape(len(x), rows, -1, weight.shape[3])[:, :, :columns]
