"""Cutting a map into overlapping patches, and adding patches up into a map."""

from collections.abc import Sequence

import torch

from jaxperturb.ops.windows import Window
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Value
from torch_bridge.conversion.lowering.layout import permute, reshape, take
from torch_bridge.conversion.lowering.registry import lowers

Sizes = Sequence[int]


def _window(size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Window:
    sides = (padding[0], padding[0]), (padding[-1], padding[-1])
    return Window((size[0], size[-1]), (stride[0], stride[-1]), sides, (dilation[0], dilation[-1]))


def _one_map(x: Value, ndim: int) -> Value:
    if (x := x.with_rank(ndim)).shape[0] != 1:
        raise NotLowerable("takes several maps for each image")
    return x


def unfold(b: Builder, x: Value, window: Window) -> Value:
    """(1, C, H, W) to (1, C·taps, positions)."""
    leading, x = x.shape[:-3], _one_map(x, 4)
    shape = (x.shape[1], window.size[0] * window.size[1], *window.output_size(x.shape[2:]))
    taps = b.apply("unfold", [b.arrange(x, (2, 3, 1))], shape, (2, 3, 1, 0), window=window)
    return reshape(b, taps, (*leading, shape[0] * shape[1], -1))


def fold(b: Builder, x: Value, window: Window, size: Sizes) -> Value:
    """The transpose of `unfold`, to (1, C, *size)."""
    count = window.size[0] * window.size[1]
    taps = reshape(b, _one_map(x, 3), (-1, count, *window.output_size(size)))
    shape, inputs = (taps.shape[0], *size), [b.arrange(taps, (2, 3, 1, 0))]
    y = b.apply("fold", inputs, shape, (1, 2, 0), window=window, size=tuple(size))
    return y.with_rank(x.ndim + 1)


@lowers("im2col")
def _im2col(b: Builder, x: Value, *geometry: Sizes) -> Value:
    return unfold(b, x, _window(*geometry))


@lowers("col2im")
def _col2im(b: Builder, x: Value, size: Sizes, *geometry: Sizes) -> Value:
    return fold(b, x, _window(*geometry), size)


@lowers("unfold")
def _unfold_axis(b: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    dim %= x.ndim
    windows = torch.arange(x.shape[dim]).unfold(0, size, step)
    y = reshape(b, take(b, x, dim, windows), (*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :]))
    return permute(b, y, [*(axis for axis in range(y.ndim) if axis != dim + 1), dim + 1])
