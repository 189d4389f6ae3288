"""Convolutions, pools and resizing, all channels-last."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from jaxperturb.ops.windows import Window, ceil_div
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.indexing import take
from torch_bridge.conversion.lowering.layout import reshape, reshape_operand, transpose
from torch_bridge.conversion.lowering.matmul import matmul
from torch_bridge.conversion.lowering.patches import Sizes, as_pair, fold, unfold
from torch_bridge.conversion.lowering.reductions import max_along, reduce_over
from torch_bridge.conversion.lowering.registry import lowers


def apply_window(
    b: Builder, op: str, x: Value, channels: int, window: Window, *weights: str, **settings: object
) -> Value:
    """Add a convolution or a pool whose result has `channels` channels.

    `x` is (C, H, W) or (B, C, H, W). B is above 1 where a model treats parts of one image as a
    batch. Those parts then join the graph's batch axis for this one node.
    """
    leading = x.shape[:-3]
    x = x.with_rank(4)
    part_count = x.shape[0]
    if op == "conv_transpose":
        size = window.input_size(x.shape[2:])
    else:
        size = window.output_size(x.shape[2:])
    source = b.arrange(x, (2, 3, 1) if part_count == 1 else (0, 2, 3, 1))
    inputs = [b.reshape_node(source, x.sizes((2, 3, 1))), *weights]
    node = b.emit(op, inputs, (*size, channels), window=window, **settings)
    if part_count != 1:
        node = b.reshape_node(node, (part_count, *size, channels))
    y = Value.of(node, (part_count, channels, *size), (0, 2, 3, 1))
    return reshape(b, y, (*leading, channels, *size))


def _conv_weights(b: Builder, weight: Operand, bias: Operand | None) -> list[str]:
    """Store a kernel, from PyTorch's (O, I, H, W) to (H, W, I, O), and a bias if there is one."""
    kernel = b.weight(weight, (2, 3, 1, 0))
    return [kernel] if bias is None else [kernel, b.weight(bias)]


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
    window = Window(as_pair(weight.shape[2:]), as_pair(stride), dilation=as_pair(dilation))
    # `rows` and `columns` count the padding of both sides together.
    if isinstance(padding, str):
        rows, columns = (window.reach(0), window.reach(1)) if padding == "same" else (0, 0)
    else:
        rows, columns = 2 * padding[0], 2 * padding[-1]
    sides = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
    window = window._replace(padding=sides)
    if isinstance(weight, Value) and not b.is_fixed(weight) and groups == 1 and bias is None:
        # Filters that depend on the image differ within a batch, which a convolution cannot do.
        y = matmul(b, reshape(b, weight, (weight.shape[0], -1)), unfold(b, x, window))
        return reshape(b, y, (*y.shape[:-1], *window.output_size(x.shape[-2:])))
    weights = _conv_weights(b, weight, bias)
    return apply_window(b, "conv", x, weight.shape[0], window, *weights, groups=groups)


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
    # The window is that of the convolution whose transpose this is.
    top, left = as_pair(padding)
    extra_rows, extra_columns = as_pair(output_padding)
    sides = (top, top - extra_rows), (left, left - extra_columns)
    window = Window(as_pair(weight.shape[2:]), as_pair(stride), sides, as_pair(dilation))
    if isinstance(weight, Value) and not b.is_fixed(weight) and groups == 1 and bias is None:
        filters = transpose(b, reshape(b, weight, (weight.shape[0], -1)))
        taps = matmul(b, filters, reshape(b, x, (*x.shape[:-2], -1)))
        return fold(b, taps, window, window.input_size(x.shape[-2:]))
    weights = _conv_weights(b, weight, bias)
    channels = weight.shape[1] * groups
    return apply_window(b, "conv_transpose", x, channels, window, *weights, groups=groups)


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
    """Lower this as a 2D convolution of a map with one row."""
    row = reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
    weight = reshape_operand(b, weight, (*weight.shape[:2], 1, -1))
    padding = padding if isinstance(padding, str) else (0, *padding)
    y = _conv2d(b, row, weight, bias, (1, *stride), padding, (1, *dilation), groups)
    return reshape(b, y, (*y.shape[:-2], -1))


def _pool_window(
    x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Window:
    """A pool's window, with `ceil_mode` turned into more padding at the bottom and the right."""
    window = Window(as_pair(size), as_pair(stride or size), dilation=as_pair(dilation))
    sides = []
    for axis, (length, pad) in enumerate(zip(x.shape[-2:], as_pair(padding), strict=True)):
        step = window.stride[axis]
        last_full_start = length + 2 * pad - window.reach(axis) - 1
        last_start = ceil_div(last_full_start, step) * step
        # With `ceil_mode` a last, partial window counts if it starts inside the image.
        has_partial_window = ceil_mode and last_start < length + pad
        extra = last_start - last_full_start if has_partial_window else 0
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
    return apply_window(b, "max_pool", x, x.shape[-3], window)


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
    # The divisor varies along the border. PyTorch's averages of ones, over its sums, show how.
    ones = torch.ones(1, *x.shape[-2:], dtype=torch.float64)
    pool = partial(
        functional.avg_pool2d, ones, window.size, window.stride, as_pair(padding), ceil_mode
    )
    scale = pool(count_include_pad, divisor) / pool(count_include_pad, 1)
    sums = apply_window(b, "sum_pool", x, x.shape[-3], window)
    is_uniform = scale.unique().numel() == 1
    return b.elementwise("mul", sums, scale.max().item() if is_uniform else scale)


def resample(b: Builder, x: Value, dim: int, matrix: torch.Tensor) -> Value:
    """Multiply the axis `dim` of `x` by a constant (old length, new length) matrix."""
    if torch.equal(matrix, torch.eye(len(matrix))):
        return x
    only_copies = matrix.count_nonzero() == matrix.shape[1] and (matrix.amax(0) == 1).all()
    if only_copies:
        return take(b, x, dim, matrix.argmax(0))
    return b.along("resample", x, dim, matrix.shape[1], b.weight(matrix))


def _resize(
    b: Builder, x: Value, resize_height: Callable[[int, torch.Tensor], torch.Tensor]
) -> Value:
    """Resize the height and then the width of `x`, each by a matrix that PyTorch supplies.

    `resize_height(axis, basis)` gets maps of width 2, one for each unit vector. It resizes their
    height in the way that `axis` of `x` is to be resized: 0 for the height, and 1 for the width.
    """
    for axis, dim in enumerate((-2, -1)):
        basis = torch.eye(x.shape[dim])[None, :, :, None].expand(-1, -1, -1, 2)
        x = resample(b, x, dim, resize_height(axis, basis)[0, :, :, 0])
    return x


@lowers("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_avg_pool(b: Builder, x: Value, size: Sizes) -> Value:
    if as_pair(size) == (1, 1):
        return reduce_over("mean", b, x, (-2, -1), keepdim=True)
    return _resize(b, x, lambda axis, basis: functional.adaptive_avg_pool2d(basis, (size[axis], 2)))


@lowers("adaptive_max_pool2d")
def _adaptive_max_pool(b: Builder, x: Value, size: Sizes) -> tuple[Value, None]:
    """The second result, the indices, is not computed."""
    height, width = x.shape[-2:]
    rows, columns = size
    if (rows, columns) == (1, 1):
        maxima, _ = max_along(b, reshape(b, x, (*x.shape[:-2], 1, -1)), -1, keepdim=True)
        return maxima, None
    if height % rows or width % columns:
        raise NotLowerable("has windows of unequal size")
    return _max_pool(b, x, (height // rows, width // columns)), None


def _upsample(
    name: str, b: Builder, x: Value, size: Sizes | None, *arguments: bool | list[float] | None
) -> Value:
    """`arguments` are `align_corners`, which the nearest modes lack, and the scale factors."""
    *align_corners, scales = arguments

    def resize_height(axis: int, basis: torch.Tensor) -> torch.Tensor:
        basis_size = [size[axis], 2] if size else None
        basis_scales = [scales[axis], 1.0] if isinstance(scales, Sequence) else None
        return getattr(torch.ops.aten, name).vec(basis, basis_size, *align_corners, basis_scales)

    return _resize(b, x, resize_height)


for _name in (
    "upsample_nearest2d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "_upsample_nearest_exact2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
):
    lowers(f"{_name}.vec")(partial(_upsample, _name))
