"""A convolution with fixed weights, whose input gradient is computed by a forward kernel too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import jax
import numpy as np
from jax import Array

from jaxperturb.ops.cpu.kernel_choice import (
    MANY_CHANNELS,
    SMALL_MAP_PIXELS,
    Workload,
    choose_kernel,
)
from jaxperturb.ops.cpu.kernels import NARROW, Direct, Kernel, Product
from jaxperturb.ops.windows import Pair, Window, merge_blocks, scatter_taps
from jaxperturb.types import AnyArray


@dataclass(frozen=True)
class _Transpose(ABC):
    """A way to compute a convolution's input gradient from its output gradient.

    Attributes:
        window: The convolution's window.
        input_size: The (rows, columns) of the convolution's input.
        kernel: The forward kernel that does the multiplications.
    """

    window: Window
    input_size: Pair
    kernel: Kernel

    @abstractmethod
    def prepare(self, weight: AnyArray) -> AnyArray:
        """Rearrange the convolution's (kh, kw, C / groups, K) weights for the backward pass."""

    @abstractmethod
    def __call__(self, gradient: Array, weight: Array) -> Array:
        """Return the input gradient, given the output gradient and the prepared weights."""


class _Flipped(_Transpose):
    """For stride 1: a convolution with flipped filters, whose inputs and outputs are swapped."""

    def prepare(self, weight: AnyArray) -> AnyArray:
        by_group = weight[::-1, ::-1].reshape(*weight.shape[:3], self.kernel.groups, -1)
        swapped = by_group.swapaxes(2, 4)
        return self.kernel.prepare(swapped.reshape(*swapped.shape[:3], -1))

    def __call__(self, gradient: Array, weight: Array) -> Array:
        return self.kernel(gradient, weight)


class _Blocks(_Transpose):
    """For few input channels: a convolution whose outputs are stride × stride blocks of pixels."""

    def prepare(self, weight: AnyArray) -> AnyArray:
        rows, columns = self._tap_indices(0), self._tap_indices(1)
        # The index −1 picks this extra row or column of zeros.
        padded = weight.__array_namespace__().pad(weight, ((0, 1), (0, 1), (0, 0), (0, 0)))
        # The axes are (kernel row, kernel column, row phase, column phase, C, K).
        by_phase = padded[rows[:, None, :, None], columns[None, :, None]]
        blocks = by_phase.transpose(0, 1, 5, 2, 3, 4)
        return self.kernel.prepare(blocks.reshape(*blocks.shape[:3], -1))

    def _tap_indices(self, axis: int) -> np.ndarray:
        """Return the convolution's tap for each (tap of `kernel`, phase), or −1 if it has none."""
        before, _ = self.kernel.window.padding[axis]
        indices = np.full((self.kernel.window.size[axis], self.window.stride[axis]), -1)
        for phase, taps in enumerate(self.window.phases(axis)):
            for tap, shift in taps:
                indices[before + shift, phase] = tap
        return indices

    def __call__(self, gradient: Array, weight: Array) -> Array:
        y = self.kernel(gradient, weight)
        blocks = y.reshape(*y.shape[:3], *self.window.stride, -1).swapaxes(2, 3)
        return merge_blocks(blocks, self.input_size)


class _Scattered(_Transpose):
    """One matrix product gives the gradients of all taps, which are then shifted and added up."""

    def prepare(self, weight: AnyArray) -> AnyArray:
        groups = self.kernel.groups
        by_output = weight.reshape(-1, groups, weight.shape[3] // groups).transpose(2, 1, 0)
        return self.kernel.prepare(by_output.reshape(1, 1, len(by_output), -1))

    def __call__(self, gradient: Array, weight: Array) -> Array:
        def contribution(tap: int, view: Array) -> Array:
            by_tap = view.reshape(*view.shape[:3], self.kernel.groups, self.window.tap_count, -1)
            return by_tap[:, :, :, :, tap].reshape(*view.shape[:3], -1)

        tap_gradients = self.kernel(gradient, weight)
        return scatter_taps(contribution, [tap_gradients], self.window, self.input_size)


@dataclass(frozen=True)
class _ScatteredDirect(_Transpose):
    """For very narrow groups: each tap's gradient is the output's, times that tap's weights."""

    kernel: Direct

    def prepare(self, weight: AnyArray) -> AnyArray:
        return self.kernel.prepare(weight).swapaxes(1, -1)

    def __call__(self, gradient: Array, weight: Array) -> Array:
        def contribution(tap: int, view: Array) -> Array:
            return self.kernel.mix(view, weight[tap])

        return scatter_taps(contribution, [gradient], self.window, self.input_size)


def _choose_transpose(
    forward: Kernel, channels: Pair, input_size: Pair, workload: Workload
) -> _Transpose:
    """Return the fastest way to the input gradient of the convolution that `forward` computes."""
    window, groups = forward.window, forward.groups
    inputs, outputs = channels
    output_size = window.output_size(input_size)
    transposed = window.transposed(input_size)
    if window.stride == (1, 1):
        flipped = window._replace(padding=transposed.padding)
        kernel = choose_kernel(flipped, groups, (outputs, inputs), output_size, workload)
        return _Flipped(window, input_size, kernel)
    if isinstance(forward, Direct):
        return _ScatteredDirect(window, input_size, forward)
    if groups > 1 or inputs >= NARROW:
        return _Scattered(window, input_size, Product(Window((1, 1)), groups))
    block_channels = inputs * prod(window.stride)
    kernel = choose_kernel(transposed, groups, (outputs, block_channels), output_size, workload)
    return _Blocks(window, input_size, kernel)


@dataclass(frozen=True)
class ConvPlan:
    """The kernels that run one convolution forward and backward."""

    forward: Kernel | _Transpose
    backward: Kernel | _Transpose

    def transposed(self) -> "ConvPlan":
        """Return the plan of the transposed convolution, whose two passes are swapped."""
        return ConvPlan(self.backward, self.forward)


def choose_plan(
    weight_shape: Sequence[int], window: Window, groups: int, input_size: Pair, workload: Workload
) -> ConvPlan:
    """Choose the kernels for a convolution with (kh, kw, C / groups, K) weights."""
    channels = weight_shape[2] * groups, weight_shape[3]
    forward = choose_kernel(window, groups, channels, input_size, workload)
    return ConvPlan(forward, _choose_transpose(forward, channels, input_size, workload))


def _join_narrow_groups(weight: AnyArray, groups: int) -> tuple[AnyArray, int]:
    """Join groups until each has 32 to 64 inputs, if that is possible. The layer stays the same.

    XLA's loops over fewer channels are so slow that it is cheaper to multiply by the zeros of a
    block-diagonal matrix. Returns the new weights and the new number of groups.
    """
    inputs, outputs = weight.shape[2:]
    is_depthwise = inputs == 1
    if is_depthwise or inputs >= MANY_CHANNELS:
        return weight, groups
    divisors = [count for count in range(2, groups + 1) if groups % count == 0]
    counts = [count for count in divisors if MANY_CHANNELS <= count * inputs <= 2 * MANY_CHANNELS]
    if not counts:
        return weight, groups

    count = counts[0]  # how many old groups make a new one
    old_group_of_output = np.arange(outputs) // (outputs // groups)
    on_diagonal = np.arange(count)[:, None, None] == old_group_of_output % count
    joined = weight[:, :, None] * on_diagonal
    return joined.reshape(*weight.shape[:2], count * inputs, outputs), groups // count


def plan_conv(
    weight: AnyArray, window: Window, groups: int, input_size: Pair, workload: Workload
) -> tuple[ConvPlan, AnyArray, AnyArray]:
    """Return a plan for `frozen_conv`, and the weights of its forward and its backward pass."""
    plan = choose_plan(weight.shape, window, groups, input_size, workload)
    is_large_map = prod(window.output_size(input_size)) > SMALL_MAP_PIXELS
    if workload.long_job and is_large_map and not isinstance(plan.forward, Direct):
        weight, groups = _join_narrow_groups(weight, groups)
        plan = choose_plan(weight.shape, window, groups, input_size, workload)
    return plan, plan.forward.prepare(weight), plan.backward.prepare(weight)


@partial(jax.jit, static_argnums=0)
def _run(kernel: Kernel | _Transpose, x: Array, weight: Array) -> Array:
    """Call the kernel under `jit`, so that layers of equal shape are traced only once."""
    return kernel(x, weight)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def frozen_conv(plan: ConvPlan, x: Array, forward_weight: Array, backward_weight: Array) -> Array:
    """Convolve `x` with the plan and weights from `plan_conv`. Only `x` has a gradient."""
    return _run(plan.forward, x, forward_weight)


def _forward(
    plan: ConvPlan, x: Array, forward_weight: Array, backward_weight: Array
) -> tuple[Array, Array]:
    return frozen_conv(plan, x, forward_weight, backward_weight), backward_weight


def _backward(plan: ConvPlan, backward_weight: Array, gradient: Array) -> tuple[Array, None, None]:
    return _run(plan.backward, gradient, backward_weight), None, None


frozen_conv.defvjp(_forward, _backward)
