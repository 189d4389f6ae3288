"""CPU convolutions and products whose weights change, and so have weight gradients."""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu import planar, winograd
from jaxperturb.ops.cpu.frozen_conv import ConvPlan, choose_plan
from jaxperturb.ops.cpu.kernels import Product, Winograd
from jaxperturb.ops.windows import Window

# A batch goes through a layer in groups of about this many values, which stay in the caches.
_GROUP_VALUES = 2**17


def _groups(x: Array, y_shape: tuple[int, ...], weight: Array) -> int:
    """Into how many equal groups to cut the batch. Each group reads all the weights again."""
    values = max(x.size, prod(y_shape))
    wanted = values // max(_GROUP_VALUES, weight.size)
    return max(n for n in range(1, max(1, min(wanted, len(x))) + 1) if len(x) % n == 0)


def _cut(x: Array, groups: int) -> Array:
    return x.reshape(groups, -1, *x.shape[1:])


def _in_groups(kernel: Callable, x: Array, weight: Array, groups: int) -> Array:
    weight = lax.optimization_barrier(weight)
    if groups == 1:
        return kernel(x, weight)
    y = lax.map(lambda part: kernel(part, weight), _cut(x, groups))
    return y.reshape(-1, *y.shape[2:])


def _weight_gradient(plan: ConvPlan, x: Array, gradient: Array, groups: int) -> Array:
    window, by_tiles = plan.forward.window, isinstance(plan.forward, Winograd)

    def part(x: Array, gradient: Array) -> Array:
        if by_tiles:
            tiles = lax.optimization_barrier(winograd.to_tiles(x, window).swapaxes(1, 2))
            return tiles @ winograd.gradient_tiles(gradient, window)
        # Taps of the planar input are already the product's left operand, with no transpose.
        taps = planar.unfold_in_two(window, planar.swap(x))
        rows = lax.optimization_barrier(gradient.transpose(1, 2, 0, 3))
        return taps.reshape(len(taps), -1) @ rows.reshape(-1, rows.shape[3])

    parts = _cut(x, groups), _cut(gradient, groups)
    if groups == 1:
        total = part(x, gradient)
    else:
        zeros = jnp.zeros_like(jax.eval_shape(part, parts[0][0], parts[1][0]))
        total, _ = lax.scan(lambda total, pair: (total + part(*pair), None), zeros, parts)
    if by_tiles:
        total = winograd.weight_gradient(lax.optimization_barrier(total), window.size[0])
    return total.reshape(*window.size, x.shape[3], -1)


def _plan(window: Window, x: Array, weight: Array) -> tuple[ConvPlan, int]:
    size = x.shape[1], x.shape[2]
    plan = choose_plan(weight.shape, window, 1, size, long_job=True, images=len(x))
    return plan, _groups(x, (len(x), *window.output_size(size), weight.shape[3]), weight)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def trained_conv(window: Window, x: Array, weight: Array) -> Array:
    plan, groups = _plan(window, x, weight)
    # XLA's own convolution has no large values in between to keep in the caches.
    groups = groups if isinstance(plan.forward, Product) else 1
    return _in_groups(plan.forward, x, plan.forward.prepare(weight), groups)


def _backward(window: Window, kept: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (x, weight), (plan, groups) = kept, _plan(window, *kept)
    by_input = _in_groups(plan.backward, gradient, plan.backward.prepare(weight), groups)
    return by_input, _weight_gradient(plan, x, gradient, groups)


trained_conv.defvjp(lambda window, x, w: (trained_conv(window, x, w), (x, w)), _backward)


@jax.custom_vjp
def trained_product(x: Array, weight: Array) -> Array:
    """x @ weight, whose backward pass transposes the batch and never the weights."""
    return x @ weight


def _product_backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = kept
    return planar.mix(weight, planar.swap(gradient)).T, planar.swap(x) @ gradient


trained_product.defvjp(lambda x, weight: (x @ weight, (x, weight)), _product_backward)
