"""Every lowering against PyTorch, forward and backward, in the plain and the frozen form."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import torch_bridge as tb
from tests.bridge.cases import CASES
from tests.helpers import Probe, assert_converts, random_array

pytestmark = pytest.mark.float32


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def with_ties(*shape):
    """Multiples of a half: many equal values, and many at an activation's non-smooth point."""
    return np.round(2 * random_array(*shape)) / 2


def check_where_torch_runs(module, pixels):
    """Check the conversion, but skip random settings that PyTorch itself cannot run."""
    try:
        finite = module.eval()(torch.tensor(pixels).movedim(-1, 1)).isfinite().all()
    except RuntimeError:
        finite = False
    assume(finite)
    assert_converts(module, pixels)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=max(1, settings().max_examples // 6))
@given(size=pairs(5, 9))
def test_operators(name, size):
    assert_converts(Probe(CASES[name]), random_array(3, size[0], size[1] + 2, 4), 5e-5)


@pytest.mark.parametrize(
    "name", ["activations", "extremes", "sums", "indexed extremes", "adaptive pools", "unary"]
)
def test_ties_and_non_smooth_points(name):
    assert_converts(Probe(CASES[name]), with_ties(2, 5, 6, 4))


def test_whole_tensor_extremes():
    assert_converts(Probe(lambda x: x / x.max() + x.min()), with_ties(1, 5, 6, 4))


@given(
    size=pairs(5, 13),
    kernel=pairs(1, 5),
    stride=pairs(1, 3),
    padding=pairs(0, 3),
    dilation=pairs(1, 2),
    channels=st.sampled_from([(1, 5, 1), (6, 6, 6), (6, 12, 6), (6, 9, 3), (18, 20, 1)]),
    bias=st.booleans(),
    mode=st.sampled_from(["zeros", "reflect"]),
)
def test_convolutions(size, kernel, stride, padding, dilation, channels, bias, mode):
    inputs, outputs, groups = channels
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias, mode)
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.running_mean)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    check_where_torch_runs(Probe(nn.Sequential(conv, norm)), random_array(2, *size, inputs))


@given(
    size=pairs(5, 8),
    kernel=pairs(1, 4),
    stride=pairs(1, 3),
    padding=pairs(0, 2),
    extra=pairs(0, 1),
    dilation=pairs(1, 2),
    channels=st.sampled_from([(5, 1, 1), (6, 6, 6), (9, 6, 3), (18, 20, 1)]),
)
def test_transposed_convolutions(size, kernel, stride, padding, extra, dilation, channels):
    inputs, outputs, groups = channels
    extra = [min(e, max(s, d) - 1) for e, s, d in zip(extra, stride, dilation, strict=True)]
    conv = nn.ConvTranspose2d(
        inputs, outputs, kernel, stride, padding, extra, groups, True, dilation
    )
    check_where_torch_runs(Probe(conv), random_array(2, *size, inputs))


def test_other_operators_refuse_complex_numbers():
    with pytest.raises(tb.UnsupportedOperatorError, match="complex numbers"):
        tb.convert(Probe(lambda x: torch.fft.fft2(x).abs()), (4, 4, 1))


POOLS = {"size": pairs(5, 12), "kernel": pairs(1, 4), "stride": pairs(1, 3), "padding": pairs(0, 1)}


@given(**POOLS, dilation=pairs(1, 2), ceil_mode=st.booleans(), relu=st.booleans())
def test_max_pools_with_ties(size, kernel, stride, padding, dilation, ceil_mode, relu):
    pool = nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode)
    module = nn.Sequential(nn.ReLU() if relu else nn.Identity(), pool)
    check_where_torch_runs(Probe(module), with_ties(2, *size, 3))


@given(**POOLS, ceil_mode=st.booleans(), padded=st.booleans(), divisor=st.sampled_from([None, 3]))
def test_average_pools(size, kernel, stride, padding, ceil_mode, padded, divisor):
    pool = nn.AvgPool2d(kernel, stride, padding, ceil_mode, padded, divisor)
    check_where_torch_runs(Probe(pool), random_array(2, *size, 3))


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize("arguments", [(3, 2, 1), (2, 2, 1), (8, 3, 0)])
def test_ceil_mode_and_large_windows(pool, arguments):
    assert_converts(Probe(lambda x: pool(x, *arguments, ceil_mode=True)), with_ties(2, 9, 12, 3))


@given(data=st.data())
def test_any_chain_of_permutes_and_reshapes(data):
    """The layout is tracked lazily, so chains are where it could go wrong."""
    shapes = [(4, 6, 6), (2, 2, 36), (24, 6), (1, 12, 3, 4), (144,), (2, 3, 2, 1, 12), (9, 16)]
    moves = [
        (shape, data.draw(st.permutations(range(1, len(shape) + 1))))
        for shape in data.draw(st.lists(st.sampled_from(shapes), min_size=2, max_size=5))
    ]

    def shuffle(x):
        for shape, axes in moves:
            x = x.reshape(len(x), *shape).permute(0, *axes)
            x = x + x.mean(-1, keepdim=True)
        return x

    assert_converts(Probe(shuffle), random_array(2, 6, 6, 4))
