"""A convolution with fixed weights for the CPU, whose input gradient is a forward kernel too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.ops.cpu.kernels import NARROW, Depthwise, Kernel, Product, choose_kernel
from jaxperturb.ops.windows import Pair, Window, merge_blocks, scatter_taps


@dataclass(frozen=True)
class _Transpose:
    """The map from a convolution's output gradient to its input gradient, run by `kernel`."""

    window: Window
    input_size: Pair
    kernel: Kernel

    def prepare(self, weight: Any) -> Any:
        raise NotImplementedError

    def __call__(self, gradient: Array, weight: Array) -> Array:
        raise NotImplementedError


class _Flipped(_Transpose):
    """At stride 1: the same convolution with its weights turned round."""

    def prepare(self, weight: Any) -> Any:
        by_group = weight[::-1, ::-1].reshape(*weight.shape[:3], self.kernel.groups, -1)
        swapped = by_group.swapaxes(2, 4)
        return self.kernel.prepare(swapped.reshape(*swapped.shape[:3], -1))

    def __call__(self, gradient: Array, weight: Array) -> Array:
        return self.kernel(gradient, weight)


class _Blocks(_Transpose):
    """One convolution that yields a stride × stride block of input pixels at each position."""

    def prepare(self, weight: Any) -> Any:
        size, _, ((top, _), (left, _)), _ = self.kernel.window
        # Where no tap belongs, the index points to a row or column of zeros past the end.
        rows, columns = (np.full((size[axis], self.window.stride[axis]), -1) for axis in (0, 1))
        for axis, (indices, origin) in enumerate([(rows, top), (columns, left)]):
            for phase, taps in enumerate(self.window.phases(axis)):
                for tap, shift in taps:
                    indices[origin + shift, phase] = tap
        padded = weight.__array_namespace__().pad(weight, ((0, 1), (0, 1), (0, 0), (0, 0)))
        blocks = padded[rows[:, None, :, None], columns[None, :, None]].transpose(0, 1, 5, 2, 3, 4)
        return self.kernel.prepare(blocks.reshape(*blocks.shape[:3], -1))

    def __call__(self, gradient: Array, weight: Array) -> Array:
        y = self.kernel(gradient, weight)
        blocks = y.reshape(*y.shape[:3], *self.window.stride, -1).swapaxes(2, 3)
        return merge_blocks(blocks, self.input_size)


class _Scattered(_Transpose):
    """One matrix product for all taps, each of which is then added at its own place."""

    def prepare(self, weight: Any) -> Any:
        groups = self.kernel.groups
        by_tap = weight.reshape(-1, groups, weight.shape[3] // groups).transpose(2, 1, 0)
        return self.kernel.prepare(by_tap.reshape(1, 1, len(by_tap), -1))

    def __call__(self, gradient: Array, weight: Array) -> Array:
        count = self.window.size[0] * self.window.size[1]

        def contribution(tap: int, view: Array) -> Array:
            by_tap = view.reshape(*view.shape[:3], self.kernel.groups, count, -1)
            return by_tap[:, :, :, :, tap].reshape(*view.shape[:3], -1)

        taps = self.kernel(gradient, weight)
        return scatter_taps(contribution, [taps], self.window, self.input_size)


class _ScatteredDepthwise(_Transpose):
    def prepare(self, weight: Any) -> Any:
        return self.kernel.prepare(weight)

    def __call__(self, gradient: Array, weight: Array) -> Array:
        return scatter_taps(
            lambda tap, view: view * weight[tap], [gradient], self.window, self.input_size
        )


def _choose_transpose(forward: Kernel, channels: Pair, input_size: Pair, **job: Any) -> _Transpose:
    window, groups, (inputs, outputs) = forward.window, forward.groups, channels

    def choose(over: Window, groups: int, channels: Pair) -> Kernel:
        return choose_kernel(over, groups, channels, window.output_size(input_size), **job)

    transposed = window.transposed(input_size)
    if window.stride == (1, 1):
        flipped = window._replace(padding=transposed.padding)
        return _Flipped(window, input_size, choose(flipped, groups, (outputs, inputs)))
    if isinstance(forward, Depthwise):
        return _ScatteredDepthwise(window, input_size, forward)
    if groups > 1 or inputs >= NARROW:
        return _Scattered(window, input_size, Product(Window((1, 1)), groups))
    block = inputs * window.stride[0] * window.stride[1]
    return _Blocks(window, input_size, choose(transposed, groups, (outputs, block)))


@dataclass(frozen=True)
class ConvPlan:
    """The kernels that run one convolution forward and backward."""

    forward: Kernel | _Transpose
    backward: Kernel | _Transpose

    def transposed(self) -> "ConvPlan":
        return ConvPlan(self.backward, self.forward)


def choose_plan(
    shape: Sequence[int], window: Window, groups: int, input_size: Pair, **job: Any
) -> ConvPlan:
    """The kernels for weights of this shape. `job` holds the keywords of `choose_kernel`."""
    channels = shape[2] * groups, shape[3]
    forward = choose_kernel(window, groups, channels, input_size, **job)
    return ConvPlan(forward, _choose_transpose(forward, channels, input_size, **job))


def _join_narrow_groups(weight: np.ndarray, groups: int) -> tuple[np.ndarray, int]:
    """The same convolution with block-diagonal groups of 32 to 64 inputs, if there are such.

    XLA's loops over fewer channels are so slow that the products with zeros cost less.
    """
    inputs, outputs = weight.shape[2:]
    counts = [n for n in range(1, 33) if groups % n == 0 and 32 <= n * inputs <= 64]
    if inputs == 1 or not counts or (count := counts[0]) == 1:
        return weight, groups
    is_own = np.arange(count)[:, None, None] == np.arange(outputs) // (outputs // groups) % count
    joined = weight[:, :, None] * is_own
    return joined.reshape(*weight.shape[:2], count * inputs, outputs), groups // count


def plan_conv(
    weight: np.ndarray, window: Window, groups: int, input_size: Pair, **job: Any
) -> tuple[ConvPlan, np.ndarray, np.ndarray]:
    """Choose the kernels, and return them with the weights that each one takes."""
    if job["long_job"] and prod(window.output_size(input_size)) > 256:
        weight, groups = _join_narrow_groups(weight, groups)
    plan = choose_plan(weight.shape, window, groups, input_size, **job)
    return plan, plan.forward.prepare(weight), plan.backward.prepare(weight)


@partial(jax.jit, static_argnums=0)
def _run(kernel: Kernel | _Transpose, x: Array, weight: Array) -> Array:
    """Jitted so that layers of equal shape are traced once."""
    return kernel(x, weight)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def frozen_conv(plan: ConvPlan, x: Array, forward_weight: Array, backward_weight: Array) -> Array:
    """Run a plan of `plan_conv`. Only `x` has a gradient."""
    return _run(plan.forward, x, forward_weight)


frozen_conv.defvjp(
    lambda plan, x, forward, backward: (frozen_conv(plan, x, forward, backward), backward),
    lambda plan, backward, gradient: (_run(plan.backward, gradient, backward), None, None),
)
