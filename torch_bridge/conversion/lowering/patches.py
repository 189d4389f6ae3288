"""`unfold`, which cuts a map into overlapping patches, and `fold`, which adds them up again.

A *tap* is one position within the window, so a 3×3 window has nine.
"""

from collections.abc import Sequence

import torch

from jaxperturb.ops.windows import Pair, Window
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Value
from torch_bridge.conversion.lowering.indexing import take
from torch_bridge.conversion.lowering.layout import permute, reshape
from torch_bridge.conversion.lowering.registry import lowers

# A number for the height and one for the width, or a single number for both.
Sizes = Sequence[int]


def as_pair(sizes: Sizes) -> Pair:
    return sizes[0], sizes[-1]


def _window(size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Window:
    """The window that `im2col` and `col2im` describe, with their order of arguments."""
    rows, columns = as_pair(padding)
    sides = (rows, rows), (columns, columns)
    return Window(as_pair(size), as_pair(stride), sides, as_pair(dilation))


def _as_batch_of_one(x: Value, ndim: int) -> Value:
    x = x.with_rank(ndim)
    if x.shape[0] != 1:
        raise NotLowerable("takes several maps for each image")
    return x


def unfold(b: Builder, x: Value, window: Window) -> Value:
    """Turn (1, C, H, W) into (1, C·taps, positions), as `torch.nn.functional.unfold` does."""
    leading = x.shape[:-3]
    x = _as_batch_of_one(x, 4)
    channels = x.shape[1]
    tap_count = window.size[0] * window.size[1]
    shape = (channels, tap_count, *window.output_size(x.shape[2:]))
    taps = b.apply("unfold", [b.arrange(x, (2, 3, 1))], shape, (2, 3, 1, 0), window=window)
    return reshape(b, taps, (*leading, channels * tap_count, -1))


def fold(b: Builder, x: Value, window: Window, size: Sizes) -> Value:
    """Turn (1, C·taps, positions) into (1, C, *size). This is the transpose of `unfold`."""
    tap_count = window.size[0] * window.size[1]
    taps = reshape(b, _as_batch_of_one(x, 3), (-1, tap_count, *window.output_size(size)))
    inputs = [b.arrange(taps, (2, 3, 1, 0))]
    y = b.apply("fold", inputs, (taps.shape[0], *size), (1, 2, 0), window=window, size=tuple(size))
    return y.with_rank(x.ndim + 1)


@lowers("im2col")
def _im2col(b: Builder, x: Value, *geometry: Sizes) -> Value:
    return unfold(b, x, _window(*geometry))


@lowers("col2im")
def _col2im(b: Builder, x: Value, size: Sizes, *geometry: Sizes) -> Value:
    return fold(b, x, _window(*geometry), size)


@lowers("unfold")
def _unfold_axis(b: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    """Lower `Tensor.unfold`, which slides along one axis and puts each window in a last axis."""
    dim %= x.ndim
    windows = torch.arange(x.shape[dim]).unfold(0, size, step)
    y = reshape(b, take(b, x, dim, windows), (*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :]))
    return permute(b, y, [*(axis for axis in range(y.ndim) if axis != dim + 1), dim + 1])
