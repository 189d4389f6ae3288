"""Sliding windows over (N, H, W, C) arrays: their geometry, their taps, and the transpose."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Pair = tuple[int, int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Window(NamedTuple):
    """The geometry of a convolution or a pool, as (rows, columns)."""

    size: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)

    def reach(self, axis: int) -> int:
        """The distance from the first tap to the last."""
        return self.dilation[axis] * (self.size[axis] - 1)

    def output_size(self, input_size: Sequence[int]) -> Pair:
        rows, columns = (
            (input_size[axis] + sum(self.padding[axis]) - self.reach(axis) - 1) // self.stride[axis]
            + 1
            for axis in (0, 1)
        )
        return rows, columns

    def input_size(self, output_size: Sequence[int]) -> Pair:
        """The smallest input that gives this output."""
        rows, columns = (
            (output_size[axis] - 1) * self.stride[axis]
            + self.reach(axis)
            + 1
            - sum(self.padding[axis])
            for axis in (0, 1)
        )
        return rows, columns

    def phases(self, axis: int) -> list[list[Pair]]:
        """For each phase r, the (tap, shift) by which output q + shift reads input q·stride + r."""
        stride, before = self.stride[axis], self.padding[axis][0]
        offsets = [before - tap * self.dilation[axis] for tap in range(self.size[axis])]
        return [
            [(tap, (r + o) // stride) for tap, o in enumerate(offsets) if (r + o) % stride == 0]
            for r in range(stride)
        ]

    def phase_size(self, input_size: Sequence[int]) -> Pair:
        """The size of the largest phase of the input."""
        return ceil_div(input_size[0], self.stride[0]), ceil_div(input_size[1], self.stride[1])

    def transposed(self, input_size: Sequence[int]) -> "Window":
        """The dense window over the output that covers every reader of one input block."""
        sizes, paddings = [], []
        for axis in (0, 1):
            shifts = [shift for phase in self.phases(axis) for _, shift in phase]
            surplus = self.phase_size(input_size)[axis] - self.output_size(input_size)[axis]
            sizes.append(max(shifts) - min(shifts) + 1)
            paddings.append((-min(shifts), surplus + max(shifts)))
        return Window((sizes[0], sizes[1]), padding=(paddings[0], paddings[1]))


def pad(x: Array, padding: Sequence[Pair], value: float = 0) -> Array:
    """Pad rows and columns; a negative amount crops."""
    if not any(map(any, padding)):
        return x
    config = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(value, x.dtype), config)


def total(terms: Sequence[Array]) -> Array:
    return reduce(lax.add, terms)


def _view(x: Array, start: Pair, size: Pair, stride: Pair = (1, 1)) -> Array:
    stop = [start[axis] + (size[axis] - 1) * stride[axis] + 1 for axis in (0, 1)]
    return lax.slice(x, (0, *start, 0), (x.shape[0], *stop, x.shape[3]), (1, *stride, 1))


def gather_taps(x: Array, window: Window, fill: float = 0) -> list[Array]:
    """One output-sized view of `x` for each tap of the window, in row-major order."""
    size = window.output_size(x.shape[1:3])
    padded = pad(x, window.padding, fill)
    if window.size != (1, 1):
        # Without the barrier XLA repeats the padding test, and all that made `x`, in every tap.
        padded = lax.optimization_barrier(padded)
    return [
        _view(padded, (i * window.dilation[0], j * window.dilation[1]), size, window.stride)
        for i, j in product(range(window.size[0]), range(window.size[1]))
    ]


def scatter_taps(
    contribution: Callable[..., Array], operands: Sequence[Array], window: Window, input_size: Pair
) -> Array:
    """The transpose of `gather_taps`, written as gathers since XLA's CPU scatters are slow.

    `contribution(tap, *views)` gives what the outputs in `views` send back through one tap.
    The views come from `operands`, which are output-sized and are padded with zeros.
    """
    size, transposed = window.phase_size(input_size), window.transposed(input_size)
    (top, _), (left, _) = transposed.padding
    padded = lax.optimization_barrier([pad(operand, transposed.padding) for operand in operands])

    def phase(row_taps: list[Pair], column_taps: list[Pair]) -> Array | None:
        terms = [
            contribution(
                i * window.size[1] + j,
                *(_view(p, (top + down, left + right), size) for p in padded),
            )
            for (i, down), (j, right) in product(row_taps, column_taps)
        ]
        return total(terms) if terms else None

    grid = [[phase(rows, columns) for columns in window.phases(1)] for rows in window.phases(0)]
    unread = jnp.zeros_like(next(cell for row in grid for cell in row if cell is not None))
    rows = [jnp.stack([unread if cell is None else cell for cell in row], 3) for row in grid]
    return merge_blocks(jnp.stack(rows, 2), input_size)


def merge_blocks(blocks: Array, size: Pair) -> Array:
    """(N, block rows, rows in a block, block columns, columns in a block, C) to (N, *size, C)."""
    batch, rows, block_height, columns, block_width, channels = blocks.shape
    merged = blocks.reshape(batch, rows * block_height, columns * block_width, channels)
    return _view(merged, (0, 0), size)
