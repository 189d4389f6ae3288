"""Convolutions, pools and resizing, all channels-last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from jaxperturb.ops.windows import Pair, Window
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape, take, transpose
from torch_bridge.conversion.lowering.patches import fold, unfold
from torch_bridge.conversion.lowering.products import matmul
from torch_bridge.conversion.lowering.reductions import max_along, reduce_over
from torch_bridge.conversion.lowering.registry import lowers

Sizes = Sequence[int]


def _pair(sizes: Sizes) -> Pair:
    return sizes[0], sizes[-1]


def _slide(
    b: Builder, op: str, x: Value, channels: int, window: Window, *weights: str, **settings: Any
) -> Value:
    """Apply a window operator to (B, C, H, W), where B counts parts of one image, or (C, H, W)."""
    leading, x = x.shape[:-3], x.with_rank(4)
    source = b.arrange(x, (2, 3, 1) if x.shape[0] == 1 else (0, 2, 3, 1))
    size = (window.input_size if op == "conv_transpose" else window.output_size)(x.shape[2:])
    inputs = [b.reshaped(source, x.sizes((2, 3, 1))), *weights]
    node = b.emit(op, inputs, (*size, channels), window=window, **settings)
    if x.shape[0] != 1:
        node = b.reshaped(node, (x.shape[0], *size, channels))
    y = Value.of(node, (x.shape[0], channels, *size), (0, 2, 3, 1))
    return reshape(b, y, (*leading, channels, *size))


def _conv_weights(b: Builder, weight: Operand, bias: Operand | None) -> list[str]:
    return [b.weight(weight, (2, 3, 1, 0)), *([] if bias is None else [b.weight(bias)])]


@lowers("conv2d")
def _conv2d(
    b: Builder,
    x: Value,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Value:
    window = Window(_pair(weight.shape[2:]), _pair(stride), dilation=_pair(dilation))
    if isinstance(padding, str):
        rows, columns = (window.reach(axis) * (padding == "same") for axis in (0, 1))
    else:
        rows, columns = 2 * padding[0], 2 * padding[-1]
    sides = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
    window = window._replace(padding=sides)
    if isinstance(weight, Value) and groups == 1 and bias is None:
        y = matmul(b, reshape(b, weight, (weight.shape[0], -1)), unfold(b, x, window))
        return reshape(b, y, (*y.shape[:-1], *window.output_size(x.shape[-2:])))
    weights = _conv_weights(b, weight, bias)
    return _slide(b, "conv", x, weight.shape[0], window, *weights, groups=groups)


@lowers("conv_transpose2d")
def _conv_transpose2d(
    b: Builder,
    x: Value,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Value:
    """The window is that of the convolution whose transpose this is."""
    rows, columns = ((p, p - q) for p, q in zip(_pair(padding), _pair(output_padding), strict=True))
    window = Window(_pair(weight.shape[2:]), _pair(stride), (rows, columns), _pair(dilation))
    if isinstance(weight, Value) and groups == 1 and bias is None:
        by_tap = transpose(b, reshape(b, weight, (weight.shape[0], -1)))
        taps = matmul(b, by_tap, reshape(b, x, (*x.shape[:-2], -1)))
        return fold(b, taps, window, window.input_size(x.shape[-2:]))
    weights = _conv_weights(b, weight, bias)
    return _slide(b, "conv_transpose", x, weight.shape[1] * groups, window, *weights, groups=groups)


@lowers("conv1d")
def _conv1d(
    b: Builder,
    x: Value,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Value:
    row = reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
    weight = b.view(weight, (*weight.shape[:2], 1, -1))
    padding = padding if isinstance(padding, str) else (0, *padding)
    y = _conv2d(b, row, weight, bias, (1, *stride), padding, (1, *dilation), groups)
    return reshape(b, y, (*y.shape[:-2], -1))


def _pool_window(
    x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Window:
    window = Window(_pair(size), _pair(stride or size), dilation=_pair(dilation))
    sides = []
    for axis, (length, pad) in enumerate(zip(x.shape[-2:], _pair(padding), strict=True)):
        step, room = window.stride[axis], length + 2 * pad - window.reach(axis) - 1
        last_start = -(-room // step) * step
        # With `ceil_mode` a last, partial window counts if it starts inside the image.
        extra = last_start - room if ceil_mode and last_start < length + pad else 0
        sides.append((pad, pad + extra))
    return window._replace(padding=(sides[0], sides[1]))


@lowers("max_pool2d")
def _max_pool(
    b: Builder,
    x: Value,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Value:
    window = _pool_window(x, size, stride, padding, dilation, ceil_mode)
    return _slide(b, "max_pool", x, x.shape[-3], window)


@lowers("avg_pool2d")
def _avg_pool(
    b: Builder,
    x: Value,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    window = _pool_window(x, size, stride, padding, (1,), ceil_mode)
    # The divisor varies along the border. Pooling ones shows what it is.
    ones = torch.ones(1, *x.shape[-2:], dtype=torch.float64)
    pool = partial(
        functional.avg_pool2d, ones, window.size, window.stride, _pair(padding), ceil_mode
    )
    scale = pool(count_include_pad, divisor) / pool(count_include_pad, 1)
    sums = _slide(b, "sum_pool", x, x.shape[-3], window)
    return b.elementwise("mul", sums, scale.max().item() if scale.unique().numel() == 1 else scale)


def resample(b: Builder, x: Value, dim: int, matrix: torch.Tensor) -> Value:
    if torch.equal(matrix, torch.eye(len(matrix))):
        return x
    if matrix.count_nonzero() == matrix.shape[1] and (matrix.amax(0) == 1).all():
        return take(b, x, dim, matrix.argmax(0))
    return b.along("resample", x, dim, matrix.shape[1], b.weight(matrix))


def _separable(b: Builder, x: Value, along: Callable[[int, torch.Tensor], torch.Tensor]) -> Value:
    """A linear map of rows and then columns. Its matrices are PyTorch's own images of a basis."""
    for axis in (0, 1):
        length = x.shape[axis - 2]
        basis = torch.eye(length)[None, :, :, None].expand(-1, -1, -1, 2)
        x = resample(b, x, axis - 2, along(axis, basis)[0, :, :, 0])
    return x


@lowers("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_avg_pool(b: Builder, x: Value, size: Sizes) -> Value:
    if _pair(size) == (1, 1):
        return reduce_over("mean", b, x, (-2, -1), keepdim=True)
    return _separable(
        b, x, lambda axis, basis: functional.adaptive_avg_pool2d(basis, (size[axis], 2))
    )


@lowers("adaptive_max_pool2d")
def _adaptive_max_pool(b: Builder, x: Value, size: Sizes) -> tuple[Value, None]:
    (height, width), (rows, columns) = x.shape[-2:], size
    if (rows, columns) == (1, 1):
        best, _ = max_along(b, reshape(b, x, (*x.shape[:-2], 1, -1)), -1, keepdim=True)
        return best, None
    if height % rows or width % columns:
        raise NotLowerable("has windows of unequal size")
    return _max_pool(b, x, (height // rows, width // columns)), None


def _upsample(name: str, b: Builder, x: Value, size: Sizes | None, *arguments: Any) -> Value:
    *align_corners, scales = arguments

    def along(axis: int, basis: torch.Tensor) -> torch.Tensor:
        target = size and [size[axis], 2]
        return getattr(torch.ops.aten, name).vec(
            basis, target, *align_corners, scales and [scales[axis], 1.0]
        )

    return _separable(b, x, along)


for _name in (
    "upsample_nearest2d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "_upsample_nearest_exact2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
):
    lowers(f"{_name}.vec")(partial(_upsample, _name))
