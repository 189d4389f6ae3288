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
from jaxperturb.ops.cpu.kernels import Kernel, Product, Winograd
from jaxperturb.ops.windows import Window, gather_taps
from jaxperturb.types import AnyArray

# A batch goes through a layer in micro-batches of about this many values, which fit the caches.
_MICRO_BATCH_VALUES = 2**17


def _plan(window: Window, groups: int, x: Array, weight: Array) -> ConvPlan:
    workload = Workload(long_job=True, images=len(x))
    return choose_plan(weight.shape, window, groups, (x.shape[1], x.shape[2]), workload)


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


def _weight_gradient(kernel: Kernel, x: Array, gradient: Array, micro_batches: int) -> Array:
    """Return the (kh, kw, C / groups, K) gradient of the weights, given that of the output."""
    window, groups = kernel.window, kernel.groups

    def from_tiles(x: Array, gradient: Array) -> Array:
        tiles = materialize(winograd.to_tiles(x, window).swapaxes(1, 2))
        return tiles @ winograd.gradient_tiles(gradient, window)

    def from_taps(x: Array, gradient: Array) -> Array:
        # In the planar layout, the taps are the left operand as they are, with no transpose.
        taps = planar.unfold_in_two_steps(window, planar.swap(x))
        rows = materialize(gradient.transpose(1, 2, 0, 3))
        return taps.reshape(len(taps), -1) @ rows.reshape(-1, rows.shape[3])

    def by_channel(x: Array, gradient: Array) -> Array:
        # XLA does not vectorise a product that is fused into a sum, so the products are stored.
        products = (materialize(tap * gradient) for tap in gather_taps(x, window))
        return jnp.stack([product.reshape(-1, groups).sum(0) for product in products])

    def by_group(x: Array, gradient: Array) -> Array:
        taps = jnp.stack(gather_taps(x, window)).reshape(window.tap_count, -1, groups, inputs)
        rows = gradient.reshape(taps.shape[1], groups, -1)
        return jnp.einsum("tngc,ngk->tcgk", taps, rows)

    inputs = x.shape[3] // groups
    if groups > 1 and groups == x.shape[3] == gradient.shape[3]:
        flat = _sum_over_micro_batches(by_channel, x, gradient, micro_batches)
    elif groups > 1 or window.dilation != (1, 1):
        flat = _sum_over_micro_batches(by_group, x, gradient, micro_batches)
    elif isinstance(kernel, Winograd):
        transformed = _sum_over_micro_batches(from_tiles, x, gradient, micro_batches)
        flat = winograd.weight_gradient(materialize(transformed), window.size[0])
    else:
        flat = _sum_over_micro_batches(from_taps, x, gradient, micro_batches)
    return flat.reshape(*window.size, inputs, -1)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def trained_conv(window: Window, groups: int, x: Array, weight: Array) -> Array:
    """Compute `conv`. Both `x` and `weight` have gradients."""
    kernel = _plan(window, groups, x, weight).forward
    # XLA's own convolution has no large intermediate arrays that would have to fit the caches.
    micro_batches = _count_micro_batches(window, x, weight) if isinstance(kernel, Product) else 1
    return _run_in_micro_batches(kernel, x, kernel.prepare(weight), micro_batches)


def _conv_forward(
    window: Window, groups: int, x: Array, weight: Array
) -> tuple[Array, tuple[Array, Array]]:
    return trained_conv(window, groups, x, weight), (x, weight)


def _conv_backward(
    window: Window, groups: int, saved: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    x, weight = saved
    plan = _plan(window, groups, x, weight)
    micro_batches = _count_micro_batches(window, x, weight)
    backward_weight = plan.backward.prepare(weight)
    input_gradient = _run_in_micro_batches(plan.backward, gradient, backward_weight, micro_batches)
    assert isinstance(plan.forward, Kernel)
    return input_gradient, _weight_gradient(plan.forward, x, gradient, micro_batches)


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
