"""The operators that only the frozen form and training use. A saved model never has them.

Most are a plain operator's name with a prefix:

- "frozen_": a tuned CPU kernel, on weights that were rearranged in advance.
- "lean_": a CPU form with a custom VJP, which takes the same inputs as the plain operator.
- "unrolled_": a pool that is unrolled over the window's taps.
- "gpu_": an activation that joins the convolution before it.
- "blocked_": a GPU's convolution on blocks of pixels.
- "planar_": a CPU kernel on (C, H, W, N) arrays.
"""

from collections.abc import Callable
from functools import partial
from math import inf

import jax
from jax import Array

from jaxperturb.model.graph.plain_operators import (
    PLAIN,
    Operator,
    add_bias,
    run_gabor,
    scale_shift,
)
from jaxperturb.ops import training
from jaxperturb.ops.blocked_conv import blocked_conv
from jaxperturb.ops.cpu import activations, planar
from jaxperturb.ops.cpu.batch_norm import batch_norm as cpu_batch_norm
from jaxperturb.ops.cpu.frozen_conv import ConvPlan, frozen_conv
from jaxperturb.ops.cpu.gabor import grouped_layer, planar_layer
from jaxperturb.ops.cpu.trained_conv import trained_conv, trained_matmul
from jaxperturb.ops.gates import gate
from jaxperturb.ops.unrolled_pool import unrolled_max_pool, unrolled_sum_pool
from jaxperturb.ops.windows import Window
from jaxperturb.types import PyTree

# Activations whose slope is 0 or 1, and those that multiply by a symmetric step.
_GATES = ("relu", "hardtanh")
_SOFT_GATES = ("gelu", "gelu_tanh", "hardswish")


def _frozen_conv(
    x: Array, forward: Array, backward: Array, bias: Array | None = None, *, plan: ConvPlan
) -> Array:
    return add_bias(frozen_conv(plan, x, forward, backward), bias)


def _frozen_linear(x: Array, *weights: Array, plan: ConvPlan) -> Array:
    """Run a linear layer as a 1×1 convolution over one row of positions."""
    row = x.reshape(x.shape[0], 1, -1, x.shape[-1])
    return _frozen_conv(row, *weights, plan=plan).reshape(*x.shape[:-1], -1)


def _cpu_gate(op: str, x: Array, **settings: float) -> Array:
    return activations.gate(partial(PLAIN[op], **settings), x)


def _trained_linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = trained_matmul(x.reshape(-1, x.shape[-1]), weight)
    return add_bias(rows, bias).reshape(*x.shape[:-1], -1)


def _trained_conv(
    x: Array, weight: Array, bias: Array | None = None, *, window: Window, groups: int
) -> Array:
    return add_bias(trained_conv(window, groups, x, weight), bias)


# The operators that `freeze` puts into a graph.
FROZEN: dict[str, Operator] = {
    "scale_shift": scale_shift,
    **{f"lean_{op}": partial(_cpu_gate, op) for op in _GATES},
    **{f"lean_{op}": partial(activations.soft_gate, PLAIN[op]) for op in _SOFT_GATES},
    "lean_silu": partial(activations.soft_gate, activations.silu),
    "lean_mish": jax.checkpoint(PLAIN["mish"]),
    "lean_standardize": lambda x, *, axes, eps: activations.standardize(axes, eps, x),
    "lean_softmax": lambda x, *, axis: activations.softmax(axis, x),
    "lean_gabor": partial(run_gabor, grouped_layer),
    "gpu_relu": partial(gate, 0, inf),
    "gpu_hardtanh": lambda x, *, low, high: gate(low, high, x),
    "blocked_conv": lambda *arrays, window, groups: blocked_conv(*arrays, window=window),
    "swap": planar.swap,
    "planar_conv": planar.conv,
    "planar_gabor": partial(run_gabor, planar_layer),
    "planar_linear": planar.linear,
    "frozen_conv": _frozen_conv,
    "frozen_linear": _frozen_linear,
    "unrolled_max_pool": lambda x, *, window: unrolled_max_pool(window, x.shape[1:3], x),
    "unrolled_sum_pool": lambda x, *, window: unrolled_sum_pool(window, x.shape[1:3], x),
}

# The operators that only training uses. BatchNorm returns a pair, which "item" takes apart.
TRAINING: dict[str, Callable[..., PyTree]] = {
    "dropout": training.dropout,
    "train_batch_norm": training.batch_norm,
    "item": lambda values, *, index: values[index],
    "lean_train_batch_norm": cpu_batch_norm,
    "lean_linear": _trained_linear,
    "lean_conv": _trained_conv,
}
