"""Which kernel is the fastest for a convolution of a given shape. The thresholds are empirical."""

from math import prod
from typing import NamedTuple

from jaxperturb.ops.cpu import features, winograd
from jaxperturb.ops.cpu.kernels import NARROW, Direct, Kernel, Product, Rows, Widened, Winograd
from jaxperturb.ops.windows import Pair, Window

# A feature map is *small* if it has at most this many pixels.
SMALL_MAP_PIXELS = 256
# A layer is *heavy* from this many weights for each tap and group. Reading them is then costly.
_HEAVY_WEIGHTS = 256**2
# A heavy layer's weights go on the left of a matrix product that has at most this many rows.
_FEW_ROWS_1X1 = 256
_FEW_ROWS_UNFOLDED = 1024
_FEW_ROWS_WINOGRAD = 36
# From this many images, Winograd is faster on smaller maps and with fewer channels too.
_LARGE_BATCH = 32
# Winograd's weights are four times as large. For a heavy layer, reading them costs more than the
# matrix products save, unless there are more tiles than this.
_TOO_FEW_TILES = 4
# XLA's loops over channels are efficient from this many.
MANY_CHANNELS = 32
# An image has at most this many.
_IMAGE_CHANNELS = 4
# Groups of these widths fill a vector register or half of it. Wider ones make XLA's loop very slow.
_TINY_GROUPS = (4, 8)


class Workload(NamedTuple):
    """How a convolution will be used.

    Attributes:
        long_job: Whether it runs often enough to make up for Winograd's slow compilation.
        images: About how many images it gets in one call, which reads the weights once.
    """

    long_job: bool
    images: int = 4


def choose_kernel(
    window: Window, groups: int, channels: Pair, input_size: Pair, workload: Workload
) -> Kernel:
    """Return the fastest kernel for a convolution with these (input, output) `channels`."""
    inputs, outputs = channels[0] // groups, channels[1] // groups
    is_depthwise = inputs == outputs == 1
    has_tiny_groups = inputs == outputs and inputs in _TINY_GROUPS and window.size == (3, 3)
    if groups > 1 and (is_depthwise or (has_tiny_groups and workload.long_job)):
        return Direct(window, groups)

    output_size = window.output_size(input_size)
    rows = workload.images * prod(output_size)
    is_heavy = inputs * outputs >= _HEAVY_WEIGHTS
    has_avx512 = features.has_avx512()

    def weights_first(rows: int, few_rows: int) -> bool:
        # With AVX-512, a few rows fill too little of a register, which costs more than repacking.
        return is_heavy and rows <= few_rows and not has_avx512

    if window.size == (1, 1):
        return Product(window, groups, weights_first(rows, _FEW_ROWS_1X1))

    if _suits_winograd(window, groups, (inputs, outputs), output_size, workload):
        tiles = workload.images * prod(winograd.tile_counts(window, output_size))
        if not is_heavy or tiles > _TOO_FEW_TILES:
            return Winograd(window, groups, weights_first(tiles, _FEW_ROWS_WINOGRAD))

    # XLA's convolution is twenty times slower where the window is larger than the input.
    window_exceeds_input = window.size[0] > input_size[0] or window.size[1] > input_size[1]
    if groups > 1 or (window_exceeds_input and not is_heavy):
        return Product(window, groups)

    # With AVX-512, XLA's slow path for narrow layers catches up if there are many inputs to sum.
    slow_path_catches_up = has_avx512 and inputs >= MANY_CHANNELS
    if outputs <= NARROW and window.dilation == (1, 1) and not slow_path_catches_up:
        return Widened(window, pixels=NARROW // outputs + 1)

    is_slim_stem = 1 < inputs <= _IMAGE_CHANNELS and outputs <= MANY_CHANNELS
    if is_slim_stem and window.dilation == (1, 1):
        return Rows(window)

    is_3x3_on_small_map = window.size == (3, 3) and prod(output_size) <= SMALL_MAP_PIXELS
    if is_heavy and (window_exceeds_input or is_3x3_on_small_map):
        return Product(window, groups, weights_first(rows, _FEW_ROWS_UNFOLDED))
    return Kernel(window)


def _suits_winograd(
    window: Window, groups: int, group_channels: Pair, output_size: Pair, workload: Workload
) -> bool:
    """Return whether Winograd applies, and saves more arithmetic than its transforms cost."""
    if not (workload.long_job and window.is_dense and window.size in ((3, 3), (5, 5))):
        return False
    is_large_batch = workload.images >= _LARGE_BATCH
    min_side = 4 if is_large_batch else 6
    if min(output_size) < min_side:
        return False

    # The transforms cost time for each channel, and the savings come for each pair of channels.
    inputs, outputs = group_channels
    min_pairs_per_channel = 16 if is_large_batch else 24
    if inputs * outputs >= min_pairs_per_channel * (inputs + outputs):
        return True
    # For a grouped layer the alternative is to unfold every tap, so Winograd wins sooner.
    is_large_map = prod(output_size) > SMALL_MAP_PIXELS
    return groups > 1 and (is_large_map or min(inputs, outputs) >= MANY_CHANNELS)
