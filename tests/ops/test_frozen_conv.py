from functools import partial

import jax
import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from jaxperturb.ops.cpu import features, planar
from jaxperturb.ops.cpu.frozen_conv import frozen_conv, plan_conv
from jaxperturb.ops.cpu.kernel_choice import Workload
from jaxperturb.ops.cpu.trained_conv import trained_conv
from jaxperturb.ops.windows import Window
from jaxperturb.runtime.compilation import compile_for
from tests.helpers import assert_close, assert_converts, channels_first, channels_last, random_array

pytestmark = pytest.mark.cpu


def torch_conv(x, weight, window, groups=1):
    """Return the output, a random output gradient, and the input and weight gradients for it."""
    source = channels_first(x).double().requires_grad_()
    padded = functional.pad(source, (*window.padding[1], *window.padding[0]))
    filters = torch.tensor(weight).double().requires_grad_()
    geometry = window.stride, 0, window.dilation, groups
    y = functional.conv2d(padded, filters.permute(3, 2, 0, 1), None, *geometry)
    direction = random_array(*channels_last(y).shape, seed=2)
    y.backward(channels_first(direction).double())
    return channels_last(y), direction, channels_last(source.grad), filters.grad


def check_passes(function, x, weights, expected):
    """Compare both passes of `function` with as many results of `torch_conv` as are given."""

    @jax.jit
    def both_passes(x, weights, direction):
        y, pull_back = jax.vjp(function, x, weights)
        return y, direction, *pull_back(direction)

    arguments = x, weights, expected[1]
    results = compile_for(both_passes, *arguments)(*arguments)
    for ours, theirs in zip(results, expected, strict=False):
        assert_close(ours, theirs)


def check_against_torch(window, channels, size, groups=1, batch=3):
    """Check a frozen convolution's output and input gradient, and return its plan."""
    x = random_array(batch, *size, channels[0])
    weight = random_array(*window.size, channels[0] // groups, channels[1], seed=1)
    plan, *weights = plan_conv(weight, window, groups, size, Workload(long_job=True))
    expected = torch_conv(x, weight, window, groups)[:3]  # frozen weights have no gradient
    check_passes(lambda x, weights: frozen_conv(plan, x, *weights), x, weights, expected)
    return plan


def square(size, stride=1, padding=0):
    return Window((size, size), (stride, stride), ((padding, padding),) * 2)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("window", "channels", "size", "groups", "kernels"),
    [
        (square(3, 1, 1), (64, 48), (13, 10), 1, "Winograd _Flipped"),
        (square(3, 1, 0), (256, 256), (9, 8), 1, "Winograd _Flipped"),
        (square(5, 1, 2), (48, 64), (9, 11), 1, "Winograd _Flipped"),
        (square(3, 1, 3), (48, 64), (5, 6), 1, "Winograd _Flipped"),
        (square(7, 2, 3), (3, 64), (31, 30), 1, "Kernel _Blocks"),
        (square(11, 4, 2), (3, 24), (35, 38), 1, "Rows _Blocks"),
        (square(3, 2, 1), (3, 16), (15, 18), 1, "Widened _Blocks"),
        (square(5, 1, 1), (1, 6), (28, 28), 1, "Widened _Flipped"),
        (square(3, 2, 1), (32, 48), (14, 15), 1, "Kernel _Scattered"),
        (square(3, 2, 1), (256, 256), (7, 8), 1, "Product _Scattered"),
        (square(5, 1, 2), (24, 32), (4, 4), 1, "Product _Flipped"),
        (square(1, 2), (32, 40), (7, 8), 1, "Product _Scattered"),
        (square(1), (256, 300), (3, 2), 1, "Product _Flipped"),
        (square(3, 1, 1), (12, 24), (17, 19), 3, "Winograd _Flipped"),
        (square(3, 1, 1), (512, 512), (7, 6), 2, "Winograd _Flipped"),
        (square(3, 2, 1), (12, 18), (7, 8), 3, "Product _Scattered"),
        (square(5, 1, 2), (24, 24), (7, 9), 24, "Direct _Flipped"),
        (square(3, 2, 1), (24, 24), (8, 9), 24, "Direct _ScatteredDirect"),
        (square(3, 1, 1), (24, 24), (7, 9), 3, "Direct _Flipped"),
        (square(3, 2, 1), (12, 12), (8, 9), 3, "Direct _ScatteredDirect"),
        (square(3, 2, 1), (3, 32), (15, 18), 1, "Rows _Blocks"),
    ],
)
def test_every_kernel_matches_torch(window, channels, size, groups, kernels):
    plan = check_against_torch(window, channels, size, groups)
    assert f"{type(plan.forward).__name__} {type(plan.backward).__name__}" == kernels


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("window", [square(1), square(3, 2, 1), square(3, 1, 0)])
def test_heavy_weights_go_first_only_without_avx512(window, avx512, monkeypatch):
    monkeypatch.setattr(features, "has_avx512", lambda: avx512)
    plan = check_against_torch(window, (256, 256), (8, 8))
    assert plan.forward.weights_first is not avx512


@pytest.mark.parametrize(("avx512", "kernel"), [(False, "Widened"), (True, "Kernel")])
def test_a_wide_stem_gradient_is_widened_only_without_avx512(avx512, kernel, monkeypatch):
    monkeypatch.setattr(features, "has_avx512", lambda: avx512)
    plan = check_against_torch(square(7, 2, 3), (3, 64), (31, 30))
    assert type(plan.backward.kernel).__name__ == kernel


@pytest.mark.parametrize(
    ("window", "channels", "groups", "joined"),
    [
        (square(3, 1, 1), (64, 32), 16, 2),
        (square(3, 2, 1), (48, 96), 6, 1),
        (square(1), (96, 60), 12, 3),
        (square(3, 1, 1), (208, 208), 13, 13),
        (square(3, 1, 1), (32, 64), 32, 32),
    ],
)
def test_narrow_groups_are_joined_on_large_maps(window, channels, groups, joined):
    assert check_against_torch(window, channels, (33, 35), groups).forward.groups == joined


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
    plan, *_ = plan_conv(weight, square(3, 1, 1), 1, (56, 56), Workload(long_job=False))
    assert type(plan.forward).__name__ == type(plan.backward.kernel).__name__ == "Kernel"


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("window", "channels", "shape"),
    [
        (square(3, 1, 1), (48, 64), (64, 17, 18)),  # Winograd, in two micro-batches
        (square(5, 1, 2), (48, 64), (2, 7, 6)),
        (square(3, 1, 1), (256, 256), (3, 2, 2)),
        (square(3, 2, 1), (32, 48), (3, 7, 8)),
        (square(11, 4, 5), (3, 24), (2, 15, 18)),
        (square(3, 1, 1), (3, 16), (2, 6, 5)),
    ],
)
def test_a_trained_convolution_has_both_of_torchs_gradients(window, channels, shape):
    x, weight = random_array(*shape, channels[0]), random_array(*window.size, *channels, seed=1)
    check_passes(partial(trained_conv, window, 1), x, weight, torch_conv(x, weight, window))


@pytest.mark.optimised
@settings(max_examples=settings().max_examples // 2)
@given(
    size=pairs(1, 5),
    stride=pairs(1, 2),
    padding=st.tuples(pairs(0, 3), pairs(0, 3)),
    plane=pairs(5, 9),
)
@example(size=(3, 2), stride=(1, 1), padding=((1, 0), (2, 1)), plane=(6, 7))
def test_a_planar_convolution_has_both_of_torchs_gradients(size, stride, padding, plane):
    window = Window(size, stride, padding)
    x, weight = random_array(9, *plane, 2), random_array(*size, 2, 3, seed=1)

    def conv(x, weight):
        return planar.swap(planar.conv(planar.swap(x), weight, window=window))

    check_passes(conv, x, weight, torch_conv(x, weight, window))


@pytest.mark.parametrize("size", [(21, 24), (22, 27)])
def test_a_planar_network_with_unread_edges(size):
    module = nn.Sequential(
        nn.Conv2d(2, 5, 4, padding=1),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(5, 3, (3, 2), padding=(1, 0)),
        nn.ReLU(),
        nn.MaxPool2d(3, padding=1),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.LazyLinear(4),
    )
    model = assert_converts(module, random_array(3, *size, 2))
    assert {"planar_conv", "planar_linear"} <= {node.op for node in model.frozen().function.nodes}
