"""Sliding windows over (N, H, W, C) arrays, as convolutions and pools use them.

A *tap* is one position within the window, so a 3×3 window has nine. The word also stands for the
values that this position reads as the window slides, which form an array of the output's size.

At stride s, the input rows (or columns) r, r + s, r + 2s, ... form *phase* r. The same taps read
all pixels of a phase, so within a phase the backward pass is a sum of shifted arrays.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

Pair = tuple[int, int]


def ceil_div(a: int, b: int) -> int:
    """Divide whole numbers, rounding up."""
    return -(-a // b)


class Window(NamedTuple):
    """The geometry of a convolution or a pool.

    Every field is (rows, columns). The padding of each axis is (before, after), and a negative
    amount crops. In the methods, `axis` is 0 for rows and 1 for columns.
    """

    size: Pair
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)

    @property
    def tap_count(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_dense(self) -> bool:
        """Whether the window has neither a stride nor a dilation."""
        return self.stride == (1, 1) and self.dilation == (1, 1)

    def reach(self, axis: int) -> int:
        """Return the distance in pixels from the first tap to the last."""
        return self.dilation[axis] * (self.size[axis] - 1)

    def output_size(self, input_size: Sequence[int]) -> Pair:
        """Return the (rows, columns) of the output for an input of this size."""

        def length(axis: int) -> int:
            padded_length = input_size[axis] + sum(self.padding[axis])
            return (padded_length - self.reach(axis) - 1) // self.stride[axis] + 1

        return length(0), length(1)

    def input_size(self, output_size: Sequence[int]) -> Pair:
        """Return the (rows, columns) of the smallest input that gives an output of this size."""

        def length(axis: int) -> int:
            padded_length = (output_size[axis] - 1) * self.stride[axis] + self.reach(axis) + 1
            return padded_length - sum(self.padding[axis])

        return length(0), length(1)

    def phases(self, axis: int) -> list[list[Pair]]:
        """List, for each phase r, the taps that read it, as (tap, shift).

        Through that tap, output q + shift reads input q·stride + r.
        """
        before, _ = self.padding[axis]
        phases: list[list[Pair]] = [[] for _ in range(self.stride[axis])]
        for tap in range(self.size[axis]):
            read_by_first_output = tap * self.dilation[axis] - before
            q, r = divmod(read_by_first_output, self.stride[axis])
            phases[r].append((tap, -q))
        return phases

    def phase_size(self, input_size: Sequence[int]) -> Pair:
        """Return the (rows, columns) of the input's largest phase."""
        return ceil_div(input_size[0], self.stride[0]), ceil_div(input_size[1], self.stride[1])

    def transposed(self, input_size: Sequence[int]) -> "Window":
        """Return the dense window that the backward pass slides over the output.

        Each of its positions covers all outputs that read one stride × stride block of the input.
        """
        sizes, paddings = [], []
        for axis in (0, 1):
            shifts = [shift for phase in self.phases(axis) for _, shift in phase]
            surplus = self.phase_size(input_size)[axis] - self.output_size(input_size)[axis]
            sizes.append(max(shifts) - min(shifts) + 1)
            paddings.append((-min(shifts), surplus + max(shifts)))
        return Window((sizes[0], sizes[1]), padding=(paddings[0], paddings[1]))


def pad(x: Array, padding: Sequence[Pair], value: float = 0) -> Array:
    """Pad the rows and the columns, each by (before, after). A negative amount crops."""
    if all(before == after == 0 for before, after in padding):
        return x
    config = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(value, x.dtype), config)


def total(terms: Sequence[Array]) -> Array:
    """Add up arrays of one shape, from first to last. Unlike `sum`, it does not start from a 0."""
    return reduce(lax.add, terms)


def _view(x: Array, start: Pair, size: Pair, stride: Pair = (1, 1)) -> Array:
    """Slice out `size` rows and columns, which begin at `start` and lie `stride` apart."""
    stop = [start[axis] + (size[axis] - 1) * stride[axis] + 1 for axis in (0, 1)]
    return lax.slice(x, (0, *start, 0), (x.shape[0], *stop, x.shape[3]), (1, *stride, 1))


def gather_taps(x: Array, window: Window, fill: float = 0) -> list[Array]:
    """Return an output-sized view of `x` for each tap, in row-major order. `fill` pads `x`."""
    size = window.output_size(x.shape[1:3])
    padded = pad(x, window.padding, fill)
    if window.size != (1, 1):
        # Otherwise XLA repeats the padding, and everything that computed `x`, for every tap.
        padded = materialize(padded)
    return [
        _view(padded, (i * window.dilation[0], j * window.dilation[1]), size, window.stride)
        for i, j in product(range(window.size[0]), range(window.size[1]))
    ]


def scatter_taps(
    contribution: Callable[..., Array], operands: Sequence[Array], window: Window, input_size: Pair
) -> Array:
    """Add up what each tap sends back to the input. This is the transpose of `gather_taps`.

    XLA's scatters are slow on a CPU, so each phase of the input gathers its terms instead.

    Args:
        contribution: `contribution(tap, *views)` returns what the outputs send back through the
            tap with that row-major index. It gets a shifted view of each operand.
        operands: Arrays of the output's size, such as its gradient. They are padded with zeros.
        window: The window of the forward pass.
        input_size: The (rows, columns) of the result.
    """
    phase_size = window.phase_size(input_size)
    padding = window.transposed(input_size).padding
    (top, _), (left, _) = padding
    padded = materialize([pad(operand, padding) for operand in operands])

    def sum_for_phase(row_taps: list[Pair], column_taps: list[Pair]) -> Array | None:
        """Return None if no tap reads this phase."""
        terms = []
        for (i, down), (j, right) in product(row_taps, column_taps):
            views = [_view(operand, (top + down, left + right), phase_size) for operand in padded]
            terms.append(contribution(i * window.size[1] + j, *views))
        return total(terms) if terms else None

    sums = [
        [sum_for_phase(row_taps, column_taps) for column_taps in window.phases(1)]
        for row_taps in window.phases(0)
    ]
    zeros = jnp.zeros_like(next(phase for row in sums for phase in row if phase is not None))
    rows = [jnp.stack([zeros if phase is None else phase for phase in row], 3) for row in sums]
    return merge_blocks(jnp.stack(rows, 2), input_size)


def merge_blocks(blocks: Array, size: Pair) -> Array:
    """Join a grid of blocks into images, and crop them to (N, *size, C).

    `blocks` is (N, rows of blocks, block height, columns of blocks, block width, C).
    """
    batch, rows, block_height, columns, block_width, channels = blocks.shape
    merged = blocks.reshape(batch, rows * block_height, columns * block_width, channels)
    return _view(merged, (0, 0), size)
