"""Ways to compute one convolution on a CPU, and the choice among them by shape.

A kernel rearranges the (kh, kw, C / groups, K) weights and then runs in JAX. It does the
first once, in NumPy, if the weights are frozen, and otherwise in JAX on every step.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.conv import conv
from jaxperturb.ops.cpu import features, winograd
from jaxperturb.ops.windows import Pair, Window, gather_taps, total

# XLA's fast CPU convolution takes only layers with more output channels than this.
NARROW = 16


@dataclass(frozen=True)
class Kernel:
    """XLA's own convolution, and the base of the others."""

    window: Window
    groups: int = 1

    def prepare(self, weight: Any) -> Any:
        return weight

    def __call__(self, x: Array, weight: Array) -> Array:
        return conv(x, weight, window=self.window, groups=self.groups)


@dataclass(frozen=True)
class Widened(Kernel):
    """Computes several neighbouring pixels as one, so that a narrow layer counts as wide."""

    pixels: int = 2

    def prepare(self, weight: Any) -> Any:
        stride, last = self.window.stride[1], self.pixels - 1
        xp = weight.__array_namespace__()
        shifted = [
            xp.pad(weight, ((0, 0), (p * stride, (last - p) * stride), (0, 0), (0, 0)))
            for p in range(self.pixels)
        ]
        return xp.concatenate(shifted, axis=3)

    def __call__(self, x: Array, weight: Array) -> Array:
        rows, columns = self.window.output_size(x.shape[1:3])
        surplus = -columns % self.pixels
        (row_stride, stride), (row_padding, (left, right)) = self.window[1:3]
        wide = Window(
            (weight.shape[0], weight.shape[1]),
            (row_stride, stride * self.pixels),
            (row_padding, (left, right + surplus * stride)),
        )
        y = conv(x, weight, window=wide).reshape(x.shape[0], rows, columns + surplus, -1)
        return y[:, :, :columns]


@dataclass(frozen=True)
class Product(Kernel):
    """A matrix product for each group, over the window's taps laid side by side.

    XLA repacks the right operand of a product on every call. With few rows and many weights
    that costs more than the arithmetic, so `weights_first` puts the weights on the left.
    """

    weights_first: bool = False

    def prepare(self, weight: Any) -> Any:
        return self._matrices(weight.reshape(-1, weight.shape[3]))

    def __call__(self, x: Array, weight: Array) -> Array:
        taps, width = gather_taps(self._groups_as_images(x), self.window), self.window.size[1]
        # Row by row, since XLA copies each operand first if it joins more than eight at once.
        x = jnp.stack([jnp.stack(taps[i : i + width], 3) for i in range(0, len(taps), width)], 3)
        y = self._multiply(x.reshape(prod(x.shape[:3]), -1), weight)
        return self._groups_as_channels(y.reshape(*x.shape[:3], -1))

    def _groups_as_images(self, x: Array) -> Array:
        split = jnp.moveaxis(x.reshape(*x.shape[:3], self.groups, -1), 3, 0)
        return split.reshape(-1, *split.shape[2:]) if self.groups > 1 else x

    def _groups_as_channels(self, y: Array) -> Array:
        split = jnp.moveaxis(y.reshape(self.groups, -1, *y.shape[1:]), 0, 3)
        return split.reshape(*split.shape[:3], -1) if self.groups > 1 else y

    def _matrices(self, weight: Any) -> Any:
        """(..., inputs, K) to a matrix for each group, or to one matrix if there is only one."""
        if self.groups > 1:
            weight = weight.reshape(*weight.shape[:-1], self.groups, -1).swapaxes(-2, -3)
        return weight.swapaxes(-1, -2) if self.weights_first else weight

    def _multiply(self, rows: Array, matrices: Array) -> Array:
        rows = rows.reshape(*matrices.shape[:-2], -1, rows.shape[-1])
        if not self.weights_first:
            return rows @ matrices
        last, batch = (rows.ndim - 1,), tuple(range(rows.ndim - 2))
        product = lax.dot_general(matrices, rows, ((last, last), (batch, batch)))
        # The barrier stops XLA from swapping the operands back to save the transpose.
        return lax.optimization_barrier(product).swapaxes(-1, -2)


@dataclass(frozen=True)
class Winograd(Product):
    """A 3×3 or 5×5 convolution as 36 matrix products over transformed tiles."""

    def prepare(self, weight: Any) -> Any:
        return winograd.transform_weights(self._matrices(weight))

    def __call__(self, x: Array, weight: Array) -> Array:
        tiles = winograd.to_tiles(self._groups_as_images(x), self.window)
        products = lax.optimization_barrier(self._multiply(tiles, weight))
        size = self.window.output_size(x.shape[1:3])
        return self._groups_as_channels(winograd.from_tiles(products, self.window, size))


@dataclass(frozen=True)
class Depthwise(Kernel):
    """One filter for each channel, as shifted multiply-adds."""

    def prepare(self, weight: Any) -> Any:
        return weight.reshape(-1, 1, 1, 1, self.groups)

    def __call__(self, x: Array, weight: Array) -> Array:
        taps = gather_taps(x, self.window)
        return lax.optimization_barrier(total([tap * weight[i] for i, tap in enumerate(taps)]))


def choose_kernel(
    window: Window,
    groups: int,
    channels: Pair,
    input_size: Pair,
    *,
    long_job: bool,
    images: int = 4,
) -> Kernel:
    """The fastest kernel for (input, output) `channels`. Only a long job pays for Winograd.

    About this many `images` share one reading of the weights.
    """
    inputs, outputs = channels[0] // groups, channels[1] // groups
    output_size = window.output_size(input_size)
    pixels, heavy = output_size[0] * output_size[1], inputs * outputs >= 256**2
    # With AVX-512 a few rows fill too little of the registers, which costs more than repacking.
    has_avx512 = features.has_avx512()
    turns = heavy and not has_avx512
    if groups > 1 and inputs == outputs == 1:
        return Depthwise(window, groups)
    if window.size == (1, 1):
        return Product(window, groups, weights_first=turns and images * pixels <= 256)

    least_side = 4 if images >= 32 else 6
    dense = window.stride == window.dilation == (1, 1)
    if long_job and dense and window.size in ((3, 3), (5, 5)) and min(output_size) >= least_side:
        # The transforms cost by the channel, and the products that they save by the pair.
        wide = inputs * outputs >= (24 if images < 32 else 16) * (inputs + outputs)
        pays = wide or (groups > 1 and (pixels > 256 or min(inputs, outputs) >= 32))
        tiles = images * prod(winograd.tile_counts(window, output_size))
        # For a few tiles, reading four times the weights costs more than the products save.
        if pays and not (heavy and tiles <= 4):
            return Winograd(window, groups, weights_first=turns and tiles <= 36)
    # XLA's convolution is twenty times slower where the window is larger than the input.
    overhangs = window.size[0] > input_size[0] or window.size[1] > input_size[1]
    if groups > 1 or (overhangs and not heavy):
        return Product(window, groups)
    # With AVX-512, XLA's slow path catches up once there are many inputs to sum over.
    if outputs <= NARROW and window.dilation == (1, 1) and (inputs < 32 or not has_avx512):
        return Widened(window, pixels=NARROW // outputs + 1)
    if heavy and (overhangs or (pixels <= 256 and window.size == (3, 3))):
        return Product(window, weights_first=turns and images * pixels <= 1024)
    return Kernel(window)
