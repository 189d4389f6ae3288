"""The ways to compute one convolution on a CPU. `kernel_choice` says which is used when."""

from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.conv import conv
from jaxperturb.ops.cpu import winograd
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import Window, gather_taps, pad, total
from jaxperturb.types import AnyArray

# A layer is *narrow* if it has at most this many output channels. XLA's fast CPU convolution takes
# only wider ones.
NARROW = 16


@dataclass(frozen=True)
class Kernel:
    """XLA's own convolution, and the base class of the other kernels."""

    window: Window
    groups: int = 1

    def prepare(self, weight: AnyArray) -> AnyArray:
        """Rearrange (kh, kw, C / groups, K) weights into the form that this kernel takes.

        Frozen weights are prepared once, in NumPy. Trained ones are prepared in JAX at every step.
        """
        return weight

    def __call__(self, x: Array, weight: Array) -> Array:
        """Convolve (N, H, W, C) with prepared weights."""
        return conv(x, weight, window=self.window, groups=self.groups)


@dataclass(frozen=True)
class Widened(Kernel):
    """Treats neighbouring output `pixels` as more channels, so that a layer is no longer narrow."""

    pixels: int = 2

    def prepare(self, weight: AnyArray) -> AnyArray:
        numpy_or_jax = weight.__array_namespace__()
        stride = self.window.stride[1]
        shifted_filters = []
        for pixel in range(self.pixels):
            left = pixel * stride
            right = (self.pixels - 1 - pixel) * stride
            padding = ((0, 0), (left, right), (0, 0), (0, 0))
            shifted_filters.append(numpy_or_jax.pad(weight, padding))
        return numpy_or_jax.concatenate(shifted_filters, axis=3)

    def __call__(self, x: Array, weight: Array) -> Array:
        rows, columns = self.window.output_size(x.shape[1:3])
        extra_columns = -columns % self.pixels  # up to the next multiple of `pixels`
        row_stride, column_stride = self.window.stride
        row_padding, (left, right) = self.window.padding
        wide_window = Window(
            size=(weight.shape[0], weight.shape[1]),
            stride=(row_stride, column_stride * self.pixels),
            padding=(row_padding, (left, right + extra_columns * column_stride)),
        )
        y = conv(x, weight, window=wide_window)
        return y.reshape(x.shape[0], rows, columns + extra_columns, -1)[:, :, :columns]


@dataclass(frozen=True)
class Rows(Kernel):
    """Reads each row of pixels as one channel, so that a window's row is a single run of values.

    XLA is several times slower where a small window has only an image's three channels.
    """

    def prepare(self, weight: AnyArray) -> AnyArray:
        return weight.reshape(len(weight), -1, 1, weight.shape[3])

    def __call__(self, x: Array, weight: Array) -> Array:
        padded = materialize(pad(x, self.window.padding))
        row_stride, column_stride = self.window.stride
        window = Window(
            (weight.shape[0], weight.shape[1]), (row_stride, column_stride * x.shape[3])
        )
        return conv(padded.reshape(*padded.shape[:2], -1, 1), weight, window=window)


@dataclass(frozen=True)
class Product(Kernel):
    """Lays the window's taps side by side (im2col), and takes a matrix product for each group.

    XLA repacks the right operand of a matrix product on every call. With few rows and many weights
    that costs more than the arithmetic, so `weights_first` puts the weights on the left.
    """

    weights_first: bool = False

    def prepare(self, weight: AnyArray) -> AnyArray:
        return self._as_matrices(weight.reshape(-1, weight.shape[3]))

    def __call__(self, x: Array, weight: Array) -> Array:
        taps = gather_taps(self._groups_to_batch(x), self.window)
        # The taps are stacked row by row: given more than eight operands, XLA copies each first.
        width = self.window.size[1]
        window_rows = [jnp.stack(taps[i : i + width], 3) for i in range(0, len(taps), width)]
        unfolded = jnp.stack(window_rows, 3)
        positions = unfolded.shape[:3]
        y = self._multiply(unfolded.reshape(prod(positions), -1), weight)
        return self._groups_to_channels(y.reshape(*positions, -1))

    def _groups_to_batch(self, x: Array) -> Array:
        """Turn (N, H, W, C) into (groups·N, H, W, C / groups)."""
        if self.groups == 1:
            return x
        by_group = jnp.moveaxis(x.reshape(*x.shape[:3], self.groups, -1), 3, 0)
        return by_group.reshape(-1, *by_group.shape[2:])

    def _groups_to_channels(self, y: Array) -> Array:
        """Undo `_groups_to_batch`."""
        if self.groups == 1:
            return y
        by_group = jnp.moveaxis(y.reshape(self.groups, -1, *y.shape[1:]), 0, 3)
        return by_group.reshape(*by_group.shape[:3], -1)

    def _as_matrices(self, weight: AnyArray) -> AnyArray:
        """Split (..., inputs, K) into a matrix for each group. One group gets no extra axis."""
        if self.groups > 1:
            weight = weight.reshape(*weight.shape[:-1], self.groups, -1).swapaxes(-2, -3)
        return weight.swapaxes(-1, -2) if self.weights_first else weight

    def _multiply(self, rows: Array, matrices: Array) -> Array:
        """Split the rows evenly among the prepared matrices, and multiply each part by its own."""
        rows = rows.reshape(*matrices.shape[:-2], -1, rows.shape[-1])
        if not self.weights_first:
            return rows @ matrices
        summed_axes = (rows.ndim - 1,)
        batch_axes = tuple(range(rows.ndim - 2))
        dimensions = (summed_axes, summed_axes), (batch_axes, batch_axes)
        transposed = lax.dot_general(matrices, rows, dimensions)
        # Otherwise XLA swaps the operands back, to save the transpose.
        return materialize(transposed).swapaxes(-1, -2)


@dataclass(frozen=True)
class Winograd(Product):
    """Computes a 3×3 or 5×5 convolution as 36 matrix products over transformed tiles."""

    def prepare(self, weight: AnyArray) -> AnyArray:
        return winograd.transform_weights(self._as_matrices(weight))

    def __call__(self, x: Array, weight: Array) -> Array:
        tiles = winograd.to_tiles(self._groups_to_batch(x), self.window)
        products = materialize(self._multiply(tiles, weight))
        output_size = self.window.output_size(x.shape[1:3])
        return self._groups_to_channels(winograd.from_tiles(products, self.window, output_size))


@dataclass(frozen=True)
class Direct(Kernel):
    """Adds up every tap of every input, elementwise. It is for groups of very few channels."""

    def prepare(self, weight: AnyArray) -> AnyArray:
        """Return (taps, inputs of a group, 1, 1, 1, groups, outputs of a group)."""
        return weight.reshape(self.window.tap_count, weight.shape[2], 1, 1, 1, self.groups, -1)

    def __call__(self, x: Array, weight: Array) -> Array:
        taps = gather_taps(x, self.window)
        return materialize(total([self.mix(tap, weight[i]) for i, tap in enumerate(taps)]))

    def mix(self, x: Array, weight: Array) -> Array:
        """Multiply each group's channels by its own matrix, given one tap's prepared weights."""
        if len(weight) == weight.shape[-1] == 1:  # a depthwise layer needs no axis for its groups
            return x * weight[0, ..., 0]
        by_group = x.reshape(*x.shape[:3], self.groups, -1)
        terms = [by_group[..., i : i + 1] * row for i, row in enumerate(weight)]
        return total(terms).reshape(*x.shape[:3], -1)
