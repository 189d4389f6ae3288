"""Fourier transforms, as matrix products with real matrices.

At the size of a feature map that is faster than XLA's FFT, and no complex type enters the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from torch_bridge.conversion.lowering.builder import Builder, Complex, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.indexing import select, stack
from torch_bridge.conversion.lowering.layout import permute, reshape
from torch_bridge.conversion.lowering.registry import lowers
from torch_bridge.conversion.lowering.spatial import resample

MAX_LENGTH = 4096
Signal = Value | Complex


def _apply_linear_map(
    b: Builder, x: Signal, dim: int, transform: Callable[[torch.Tensor], torch.Tensor]
) -> Signal:
    """Apply PyTorch's linear `transform` along one axis of `x`, as a matrix product."""
    # The last axis of `parts` holds the real and the imaginary part, or only the real one.
    parts = x.parts if isinstance(x, Complex) else reshape(b, x, (*x.shape, 1))
    part_axis = parts.ndim - 1
    dim %= part_axis
    length = parts.shape[dim]
    if length > MAX_LENGTH:
        raise NotLowerable(f"transforms {length} values, and the limit is {MAX_LENGTH}")

    # Each row of the matrix is the transform of one unit vector.
    basis = torch.eye(length * parts.shape[part_axis], dtype=torch.float64)
    if isinstance(x, Complex):
        basis = torch.view_as_complex(basis.view(-1, length, 2))
    rows = transform(basis)
    matrix = torch.view_as_real(rows.resolve_conj()) if rows.is_complex() else rows[..., None]

    other_axes = [axis for axis in range(part_axis) if axis != dim]
    other_sizes = parts.sizes(other_axes)
    axes = [*other_axes, dim, part_axis]
    vectors = reshape(b, permute(b, parts, axes), (*other_sizes, -1))
    y = resample(b, vectors, -1, matrix.flatten(1).float())
    y = reshape(b, y, (*other_sizes, *matrix.shape[1:]))
    y = permute(b, y, [axes.index(axis) for axis in range(parts.ndim)])
    return Complex(y) if rows.is_complex() else reshape(b, y, y.shape[:-1])


def _transform(
    name: str,
    b: Builder,
    x: Signal,
    sizes: Sequence[int | None] | None = None,
    dims: Sequence[int] | None = None,
    norm: str | None = None,
) -> Signal:
    """Apply the transform `name`, such as "rfft", over several axes, one axis at a time."""
    if not dims:
        rank = x.parts.ndim - 1 if isinstance(x, Complex) else x.ndim
        axis_count = len(sizes) if sizes else rank
        dims = range(-axis_count, 0)
    # A real transform is real only along its last axis, which "rfft" takes first and "irfft" last.
    complex_name = name.replace("rfft", "fft")
    names = [complex_name] * (len(dims) - 1) + [name]
    steps = list(zip(names, dims, sizes or [None] * len(dims), strict=True))
    if name == "rfft":
        steps.reverse()
    for step_name, dim, size in steps:
        n = None if size == -1 else size
        x = _apply_linear_map(b, x, dim, partial(getattr(torch.fft, step_name), n=n, norm=norm))
    return x


def _register_transform(name: str) -> None:
    """Register a transform's forms for one, two and any number of axes."""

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
    _register_transform(_name)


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
