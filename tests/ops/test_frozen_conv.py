import jax
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from jaxperturb.batching import compile_for
from jaxperturb.ops.frozen_conv import frozen_conv, plan_conv
from jaxperturb.ops.windows import Window
from tests.helpers import assert_close, channels_first, channels_last, random_array


def check_against_torch(window, channels, size, groups=1, batch=3):
    x = random_array(batch, *size, channels[0])
    weight = random_array(*window.size, channels[0] // groups, channels[1], seed=1)
    plan, *weights = plan_conv(weight, window, groups, size, long_job=True)

    source = channels_first(x).double().requires_grad_()
    padded = functional.pad(source, (*window.padding[1], *window.padding[0]))
    filters = torch.tensor(weight).permute(3, 2, 0, 1).double()
    expected = functional.conv2d(padded, filters, None, window.stride, 0, window.dilation, groups)
    direction = random_array(*channels_last(expected).shape, seed=2)
    expected.backward(channels_first(direction).double())

    @jax.jit
    def both_passes(x, weights, direction):
        y, pull_back = jax.vjp(lambda x: frozen_conv(plan, x, *weights), x)
        return y, pull_back(direction)[0]

    y, gradient = compile_for(both_passes, x, weights, direction)(x, weights, direction)
    assert_close(y, channels_last(expected))
    assert_close(gradient, channels_last(source.grad))
    return plan


def square(size, stride=1, padding=0):
    return Window((size, size), (stride, stride), ((padding, padding),) * 2)


@pytest.mark.parametrize(
    ("window", "channels", "size", "groups", "kernels"),
    [
        (square(3, 1, 1), (64, 48), (13, 10), 1, "Winograd _Flipped"),
        (square(3, 1, 0), (256, 256), (9, 8), 1, "Winograd _Flipped"),
        (square(5, 1, 2), (48, 64), (9, 11), 1, "Winograd _Flipped"),
        (square(3, 1, 3), (48, 64), (5, 6), 1, "Winograd _Flipped"),
        (square(7, 2, 3), (3, 64), (31, 30), 1, "Kernel _Blocks"),
        (square(11, 4, 2), (3, 24), (35, 38), 1, "Kernel _Blocks"),
        (square(3, 2, 1), (3, 16), (15, 18), 1, "Widened _Blocks"),
        (square(5, 1, 1), (1, 6), (28, 28), 1, "Widened _Flipped"),
        (square(3, 2, 1), (32, 48), (14, 15), 1, "Kernel _Scattered"),
        (square(3, 2, 1), (256, 256), (7, 8), 1, "Product _Scattered"),
        (square(1, 2), (32, 40), (7, 8), 1, "Product _Scattered"),
        (square(1), (256, 300), (3, 2), 1, "Product _Flipped"),
        (square(3, 1, 1), (12, 24), (17, 19), 3, "Winograd _Flipped"),
        (square(3, 1, 1), (512, 512), (7, 6), 2, "Winograd _Flipped"),
        (square(3, 2, 1), (12, 18), (7, 8), 3, "Product _Scattered"),
        (square(5, 1, 2), (24, 24), (7, 9), 24, "Depthwise _Flipped"),
        (square(3, 2, 1), (24, 24), (8, 9), 24, "Depthwise _ScatteredDepthwise"),
    ],
)
def test_every_kernel_matches_torch(window, channels, size, groups, kernels):
    plan = check_against_torch(window, channels, size, groups)
    assert f"{type(plan.forward).__name__} {type(plan.backward).__name__}" == kernels


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


windows = st.builds(
    Window, pairs(1, 5), pairs(1, 3), st.tuples(pairs(0, 3), pairs(0, 3)), pairs(1, 2)
)


@pytest.mark.parametrize(
    ("channels", "groups"),
    [((3, 5), 1), ((2, 20), 1), ((17, 19), 1), ((6, 6), 6), ((4, 8), 4), ((24, 48), 3)],
)
@given(window=windows, size=pairs(1, 14))
def test_any_geometry_matches_torch(channels, groups, window, size):
    assume(min(window.output_size(size)) > 0)
    check_against_torch(window, channels, size, groups, batch=2)


def test_short_jobs_do_not_pay_for_winograd():
    weight = np.zeros((3, 3, 64, 64), np.float32)
    plan, *_ = plan_conv(weight, square(3, 1, 1), 1, (56, 56), long_job=False)
    assert type(plan.forward).__name__ == type(plan.backward.kernel).__name__ == "Kernel"
