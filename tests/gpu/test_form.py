"""The frozen form that a card gets."""

import re
from functools import partial

import jax
import numpy as np
import pytest
import torchvision
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.graph.operators import OPERATORS
from jaxperturb.ops.windows import Window
from jaxperturb.training.epochs import Epochs
from jaxperturb.training.step import take_step
from tests.helpers import assert_converts, jax_pass, random_array, relative_error

pytestmark = pytest.mark.gpu

# Multiples of a quarter, so that windows tie and activations lie exactly on their bounds.
PIXELS = np.random.default_rng(0).integers(0, 5, (3, 11, 12, 3)).astype(np.float32) / 4


@pytest.fixture(scope="module")
def resnet():
    return tb.convert(torchvision.models.resnet18(num_classes=5), (32, 32, 3))


@pytest.mark.float32
@pytest.mark.parametrize(
    "layers",
    [
        (nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        (nn.Hardtanh(0.25, 0.75), nn.MaxPool2d(2)),
        (nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU6()),
        (nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.MaxPool2d(2, 1, dilation=2), nn.AvgPool2d(2)),
    ],
)
def test_it_has_pytorchs_logits_and_gradient(layers):
    model = assert_converts(nn.Sequential(*layers, nn.Flatten()), PIXELS)
    assert "unrolled_max_pool" in {node.op for node in model.frozen().function.nodes}


def test_a_mask_step_has_plain_convolutions_no_scatter_and_a_barrier_only_at_each_relu(
    resnet, lowered
):
    jp.pixel_mask(resnet, np.zeros((1, 32, 32, 3), np.float32), steps=8, jitter=0)
    text = lowered["advance"]
    assert text.count("stablehlo.convolution") == 2 * 20
    assert text.count("optimization_barrier") == 17
    assert "select_and_scatter" not in text


def test_bfloat16_stays_bfloat16_between_the_layers_and_the_logits_are_float32(resnet):
    form, x = resnet.frozen(bfloat16=True), random_array(2, 32, 32, 3)
    logits, residuals = jax.eval_shape(lambda x: jax.vjp(form.apply, x), x)
    maps = [leaf for leaf in jax.tree.leaves(residuals) if leaf.ndim == 4 and len(leaf) == 2]
    assert logits.dtype == np.float32 and len(maps) > 10
    assert {str(leaf.dtype) for leaf in maps} == {"bfloat16", "int8"}


def test_a_transformer_in_bfloat16_is_near_float32():
    sizes = {"num_layers": 2, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 32, "num_classes": 5}
    module = torchvision.models.VisionTransformer(16, 4, **sizes)
    nn.init.normal_(module.heads.head.weight)
    model, x = tb.convert(module, (16, 16, 3)), random_array(2, 16, 16, 3)
    passes = [
        jax_pass(model.frozen(bfloat16=half), x, random_array(2, 5)) for half in (True, False)
    ]
    assert all(1e-3 < relative_error(*pair) < 0.05 for pair in zip(*passes, strict=True))


def test_adversarial_training_has_plain_convolutions():
    network = jp.GaborNetwork("wide-resnet", (8, 8, 3), 3, (2,), depth=10, widening=1)
    batch = np.zeros((2, 8, 8, 3), np.uint8), np.zeros(2, np.int32)
    start, recipe = jp.Training.start(network), jp.Recipe(augment="crop-flip", adversarial=True)
    step = Epochs(start, jp.Dataset(*batch), recipe).step_settings(0)
    traced = jax.jit(take_step).trace(step, start.state, *batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    # Nine convolutions, each forward and for both gradients, and in the attack as well. Only the
    # attack needs the gradient of the pixels.
    assert len(re.findall("stablehlo.convolution", text)) == 9 * 3 - 1 + 9 * 2
    assert "callback" not in text


@pytest.mark.float32
@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (3, Window((7, 7), (2, 2), ((3, 3), (3, 3)))),
        (1, Window((3, 3), (2, 2), ((0, 1), (0, 1)))),
        (3, Window((4, 4), (4, 4))),
        (4, Window((2, 5), (3, 1), ((1, 0), (2, 4)))),
    ],
)
def test_a_first_layer_on_blocks_is_the_convolution(channels, window):
    x, weight = random_array(2, 13, 18, channels), random_array(*window.size, channels, 5)
    gradient = random_array(2, *window.output_size((13, 18)), 5)

    def passes(op):
        function = partial(OPERATORS[op], window=window, groups=1)
        y, pull_back = jax.vjp(lambda x: function(x, weight, random_array(5)), x)
        return y, *pull_back(gradient)

    for ours, expected in zip(passes("blocked_conv"), passes("conv"), strict=True):
        assert relative_error(ours, expected) < 1e-5
