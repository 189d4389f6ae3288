"""Convolutions and matrix products whose weights are being trained, and so have gradients."""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu import planar, winograd
from jaxperturb.ops.cpu.frozen_conv import ConvPlan, choose_plan
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.cpu.kernel_choice import Workload
from jaxperturb.ops.cpu.kernels import Product, Winograd
from jaxperturb.ops.windows import Window
from jaxperturb.types import AnyArray

# A batch goes through a layer in micro-batches of about this many values, which fit the caches.
_MICRO_BATCH_VALUES = 2**17


def _plan(window: Window, x: Array, weight: Array) -> ConvPlan:
    workload = Workload(long_job=True, images=len(x))
    return choose_plan(weight.shape, window, 1, (x.shape[1], x.shape[2]), workload)


def _count_micro_batches(window: Window, x: Array, weight: Array) -> int:
    """Return into how many equal micro-batches to split the batch."""
    batch = len(x)
    output_values = batch * prod(window.output_size(x.shape[1:3])) * weight.shape[3]
    # Each micro-batch reads all the weights again, so it should not be smaller than they are.
    ideal_count = max(x.size, output_values) // max(_MICRO_BATCH_VALUES, weight.size)
    divisors = [count for count in range(1, min(ideal_count, batch) + 1) if batch % count == 0]
    return max(divisors, default=1)


def _split(x: Array, micro_batches: int) -> Array:
    return x.reshape(micro_batches, -1, *x.shape[1:])


def _run_in_micro_batches(
    kernel: Callable[[Array, Array], Array], x: Array, weight: AnyArray, micro_batches: int
) -> Array:
    stored_weight = materialize(jnp.asarray(weight))
    if micro_batches == 1:
        return kernel(x, stored_weight)
    y = lax.map(lambda images: kernel(images, stored_weight), _split(x, micro_batches))
    return y.reshape(-1, *y.shape[2:])


def _sum_over_micro_batches(
    term: Callable[[Array, Array], Array], x: Array, gradient: Array, micro_batches: int
) -> Array:
    """Add up `term(x, gradient)` over the micro-batches."""
    if micro_batches == 1:
        return term(x, gradient)
    inputs, gradients = _split(x, micro_batches), _split(gradient, micro_batches)
    zeros = jnp.zeros_like(jax.eval_shape(term, inputs[0], gradients[0]))
    total, _ = lax.scan(lambda total, pair: (total + term(*pair), None), zeros, (inputs, gradients))
    return total


def _weight_gradient(plan: ConvPlan, x: Array, gradient: Array, micro_batches: int) -> Array:
    """Return the (kh, kw, C, K) gradient of the weights, given that of the output."""
    window = plan.forward.window

    def from_tiles(x: Array, gradient: Array) -> Array:
        tiles = materialize(winograd.to_tiles(x, window).swapaxes(1, 2))
        return tiles @ winograd.gradient_tiles(gradient, window)

    def from_taps(x: Array, gradient: Array) -> Array:
        # In the planar layout, the taps are the left operand as they are, with no transpose.
        taps = planar.unfold_in_two_steps(window, planar.swap(x))
        rows = materialize(gradient.transpose(1, 2, 0, 3))
        return taps.reshape(len(taps), -1) @ rows.reshape(-1, rows.shape[3])

    if isinstance(plan.forward, Winograd):
        transformed = _sum_over_micro_batches(from_tiles, x, gradient, micro_batches)
        flat = winograd.weight_gradient(materialize(transformed), window.size[0])
    else:
        flat = _sum_over_micro_batches(from_taps, x, gradient, micro_batches)
    return flat.reshape(*window.size, x.shape[3], -1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def trained_conv(window: Window, x: Array, weight: Array) -> Array:
    """Compute `conv` for one group and no dilation. Both `x` and `weight` have gradients."""
    kernel = _plan(window, x, weight).forward
    # XLA's own convolution has no large intermediate arrays that would have to fit the caches.
    micro_batches = _count_micro_batches(window, x, weight) if isinstance(kernel, Product) else 1
    return _run_in_micro_batches(kernel, x, kernel.prepare(weight), micro_batches)


def _conv_forward(window: Window, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return trained_conv(window, x, weight), (x, weight)


def _conv_backward(
    window: Window, saved: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    x, weight = saved
    plan = _plan(window, x, weight)
    micro_batches = _count_micro_batches(window, x, weight)
    backward_weight = plan.backward.prepare(weight)
    input_gradient = _run_in_micro_batches(plan.backward, gradient, backward_weight, micro_batches)
    return input_gradient, _weight_gradient(plan, x, gradient, micro_batches)


trained_conv.defvjp(_conv_forward, _conv_backward)


@jax.custom_vjp
def trained_matmul(x: Array, weight: Array) -> Array:
    """Compute `x @ weight`, with a backward pass that transposes the batch and not the weights."""
    return x @ weight


def _matmul_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ weight, (x, weight)


def _matmul_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    input_gradient = planar.matmul(weight, planar.swap(gradient)).T
    return input_gradient, planar.swap(x) @ gradient


trained_matmul.defvjp(_matmul_forward, _matmul_backward)
