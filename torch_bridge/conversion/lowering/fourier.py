"""Fourier transforms, as products with real matrices.

At the size of a feature map that is faster than XLA's FFT, and no complex type enters the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from torch_bridge.conversion.lowering.builder import Builder, Complex, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import permute, reshape, select, stack
from torch_bridge.conversion.lowering.registry import lowers
from torch_bridge.conversion.lowering.spatial import resample

MAX_LENGTH = 4096
Signal = Value | Complex


def _along(b: Builder, x: Signal, dim: int, transform: Callable) -> Signal:
    """A linear map of one axis. Its matrix is PyTorch's own image of a basis."""
    parts = x.parts if isinstance(x, Complex) else reshape(b, x, (*x.shape, 1))
    last = parts.ndim - 1
    length, width = parts.shape[dim % last], parts.shape[last]
    if length > MAX_LENGTH:
        raise NotLowerable(f"transforms {length} values, and the limit is {MAX_LENGTH}")
    basis = torch.eye(length * width, dtype=torch.float64)
    images = transform(torch.view_as_complex(basis.view(-1, length, 2)) if width == 2 else basis)
    matrix = torch.view_as_real(images.resolve_conj()) if images.is_complex() else images[..., None]

    axes = [*(axis for axis in range(last) if axis != dim % last), dim % last, last]
    others = parts.sizes(axes[:-2])
    rows = reshape(b, permute(b, parts, axes), (*others, -1))
    y = reshape(b, resample(b, rows, -1, matrix.flatten(1).float()), (*others, *matrix.shape[1:]))
    y = permute(b, y, [axes.index(axis) for axis in range(last + 1)])
    return Complex(y) if images.is_complex() else reshape(b, y, y.shape[:-1])


def _transform(
    name: str,
    b: Builder,
    x: Signal,
    sizes: Sequence[int | None] | None = None,
    dims: Sequence[int] | None = None,
    norm: str | None = None,
) -> Signal:
    """Only the last axis of a real transform is real: first on the way in, last on the way out."""
    rank = x.parts.ndim - 1 if isinstance(x, Complex) else x.ndim
    dims = dims or range(-len(sizes or range(rank)), 0)
    names = [name.replace("r", "")] * (len(dims) - 1) + [name]
    steps = list(zip(names, dims, sizes or [None] * len(dims), strict=True))
    for step, dim, size in reversed(steps) if name == "rfft" else steps:
        n = None if size == -1 else size
        x = _along(b, x, dim, partial(getattr(torch.fft, step), n=n, norm=norm))
    return x


def _register(name: str) -> None:
    @lowers(f"fft_{name}", complex_numbers=True)
    def one_axis(
        b: Builder, x: Signal, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Signal:
        return _transform(name, b, x, [n], [dim], norm)

    @lowers(f"fft_{name}2", complex_numbers=True)
    def two_axes(
        b: Builder,
        x: Signal,
        sizes: Sequence[int] | None = None,
        dims: Sequence[int] = (-2, -1),
        norm: str | None = None,
    ) -> Signal:
        return _transform(name, b, x, sizes, dims, norm)

    lowers(f"fft_{name}n", complex_numbers=True)(partial(_transform, name))


for _name in ("fft", "ifft", "rfft", "irfft"):
    _register(_name)


@lowers("view_as_real", complex_numbers=True)
def _view_as_real(b: Builder, x: Complex) -> Value:
    return x.parts


@lowers("view_as_complex", complex_numbers=True)
def _view_as_complex(b: Builder, x: Value) -> Complex:
    return Complex(x)


@lowers("real", complex_numbers=True)
def _real(b: Builder, x: Signal) -> Value:
    return select(b, x.parts, -1, 0) if isinstance(x, Complex) else x


@lowers("imag", complex_numbers=True)
def _imaginary(b: Builder, x: Complex) -> Value:
    return select(b, x.parts, -1, 1)


@lowers("complex", complex_numbers=True)
def _complex(b: Builder, real: Operand, imaginary: Operand) -> Complex:
    if tuple(real.shape) != tuple(imaginary.shape):
        raise NotLowerable("has parts of different shapes")
    return Complex(stack(b, [real, imaginary], -1))
