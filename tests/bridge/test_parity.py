"""`compare` passes a true conversion, and finds and locates a fault that is put in."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.graph.operators import OPERATORS
from jaxperturb.ops.cpu import kernels
from tests.helpers import Probe, assert_close, assert_converts, random_array
from torch_bridge.conversion.lowering.registry import LOWERINGS
from torch_bridge.loading.random_weights import randomize

pytestmark = pytest.mark.float32

SHAPE = (12, 14, 3)


@pytest.fixture
def network():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Tanh(), nn.Conv2d(8, 4, 1)),
        nn.Sequential(nn.Flatten(), nn.Linear(320, 5)),
    )


@pytest.fixture
def restored_tables():
    """Let a test change the lowerings and operators, and restore them afterwards."""
    saved = dict(LOWERINGS), dict(OPERATORS)
    jax.clear_caches()
    yield
    for table, entries in zip((LOWERINGS, OPERATORS), saved, strict=True):
        table.clear()
        table.update(entries)
    jax.clear_caches()


def test_a_true_conversion_passes_and_the_module_is_untouched(network):
    before = copy.deepcopy(network.state_dict())
    parity = tb.compare(network, tb.convert(network, SHAPE, 0.5, 0.2))
    assert parity.ok
    assert parity.first_departure is None
    assert [check.name for check in parity.layers][:5] == ["0.0", "0.1", "0.2", "0", "1.0"]
    assert "frozen input gradient" in str(parity)
    assert re.fullmatch(
        r"Parity\(all 7 checks passed; errors: logits \S+, input gradient \S+\)", repr(parity)
    )
    assert network.training
    assert all(parameter.grad is None for parameter in network.parameters())
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.slow
def test_a_fault_in_a_lowerings_value_is_located(network, restored_tables):
    tb.register_lowering(torch.ops.aten.tanh)(lambda x: jnp.tanh(1.001 * x))
    parity = tb.compare(network, tb.convert(network, SHAPE))
    assert not parity
    assert parity.first_departure == "1.1"
    assert "MISMATCH" in str(parity)
    assert re.fullmatch(r"Parity\(\d of 7 checks failed: .+; first_departure='1.1'\)", repr(parity))


@pytest.mark.parametrize(
    ("op", "layer"), [("tanh", "1.1"), ("batch_norm", "0.1"), ("linear", "2.1")]
)
def test_a_fault_in_only_a_gradient_is_located(network, restored_tables, op, layer):
    right = OPERATORS[op]
    OPERATORS[op] = lambda x, *rest, **settings: right(
        x + 0.05 * (x - lax.stop_gradient(x)), *rest, **settings
    )
    parity = tb.compare(network, tb.convert(network, SHAPE))
    assert parity["logits"].ok
    assert not parity["input gradient"].ok
    assert parity.first_departure == layer


@pytest.mark.cpu
def test_a_fault_in_only_the_frozen_form_is_located(network, restored_tables, monkeypatch):
    monkeypatch.setattr(
        kernels.Direct, "prepare", lambda self, w: w[::-1].reshape(-1, 1, 1, 1, 1, 8, 1)
    )
    parity = tb.compare(network, tb.convert(network, SHAPE))
    assert parity["logits"].ok
    assert not parity["frozen logits"].ok
    assert parity.first_departure == "1.0"


def test_other_weights_and_mixing_across_the_batch_are_caught(network):
    model = tb.convert(network, SHAPE)
    network[1][2].bias.data += 0.01
    assert tb.compare(network, model).first_departure == "1.2"
    mixing = Probe(lambda x: x - 0.5 * x.mean(0, keepdim=True))
    assert not tb.compare(mixing, tb.convert(mixing, SHAPE))


@pytest.mark.parametrize(
    "ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())]
)
def test_endings_that_convert_drops_are_compared_as_logits(network, ending):
    network.append(ending)
    assert tb.compare(network, tb.convert(network, SHAPE))


def test_a_port_by_hand_can_be_compared():
    linear = nn.Linear(3, 4)
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    weight, bias = tb.to_jax(linear.weight), tb.to_jax(linear.bias)[None]
    assert tb.compare(
        module, jp.Classifier(lambda x: x.mean((1, 2)) @ weight.T + bias, input_shape=SHAPE)
    )
    assert not tb.compare(
        module, jp.Classifier(lambda x: x.mean((1, 2)) @ weight.T, input_shape=SHAPE)
    )


def test_users_can_register_lowerings(restored_tables, tmp_path):
    def function(x):
        values, _ = x.sort(-1, descending=True)
        return torch.cumsum(values, 1) + torch.atan2(x, torch.tensor([[[2.0]], [[3.0]], [[4.0]]]))

    with pytest.raises(tb.UnsupportedOperatorError, match="register_lowering"):
        tb.convert(Probe(function), SHAPE)
    tb.register_lowering(torch.ops.aten.cumsum)(lambda x, dim: jnp.cumsum(x, dim))
    tb.register_lowering("aten.atan2")(lambda x, y: jnp.arctan2(x, y[None]))

    @tb.register_lowering(torch.ops.aten.sort.default)
    def _(x, dim, descending):
        return jnp.sort(x, dim, descending=descending), jnp.argsort(x, dim, descending=descending)

    pixels = random_array(3, *SHAPE)
    model = assert_converts(Probe(function), pixels)
    jp.save_model(model, tmp_path / "m")
    assert_close(jp.load_model(tmp_path / "m").apply(pixels), np.asarray(model.apply(pixels)))

    tb.register_lowering(torch.ops.aten.cumsum)(lambda x, dim: x.sum(dim))
    with pytest.raises(tb.UnsupportedOperatorError, match=r"cumsum.*gives shape \(1, 12, 14\)"):
        tb.convert(Probe(function), SHAPE)


def test_a_users_own_torch_operator_can_be_lowered(restored_tables):
    @torch.library.custom_op("tests::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    tb.register_lowering(triple)(lambda x: 3 * x)
    pixels = random_array(2, 5, 1, 1)
    assert_close(tb.convert(Probe(triple), (5, 1, 1)).apply(pixels), 6 * pixels[..., 0, 0])


class Misreported(nn.Module):
    """Has the same logits as `module`, but a gradient that is `factor` times too large."""

    def __init__(self, module, factor):
        super().__init__()
        self.module, self.factor = module, factor

    def forward(self, x):
        return self.module(x.detach() + self.factor * (x - x.detach()))


@pytest.mark.parametrize("dataset", ["cifar", "photographs"])
@pytest.mark.slow
def test_a_gradient_that_is_5_percent_off_fails_on_real_images(shared, photographs, dataset):
    source = tb.load_source("torchvision:vgg11", pretrained=False, input_shape=(32, 32), classes=4)
    source.module.avgpool, source.module.classifier = nn.Identity(), nn.Linear(512, 4)
    randomize(source)
    model = source.classifier()
    cifar = np.load(shared / "data/cifar10_subset.npz")["x_test"][:6]
    images = cifar if dataset == "cifar" else jp.load_images(photographs[:6], model)
    assert tb.compare(source.module, model, images)
    for factor in (0.95, 1.05):
        parity = tb.compare(Misreported(source.module, factor), model, images)
        assert parity["logits"].ok and not parity["input gradient"].ok and not parity.is_undecided


def test_where_rounding_decides_the_gradient_there_is_no_verdict():
    def chaotic(x, sine):
        return (x + 1e-6 * sine(3e6 * x)).mean((1, 2, 3))[:, None]

    ours = jp.Classifier(lambda x: 2 * chaotic(x * 1.0000001, jnp.sin), input_shape=SHAPE)
    parity = tb.compare(Probe(lambda x: chaotic(x, torch.sin)), ours)
    assert not parity and parity.is_undecided
    assert "No verdict" in str(parity)
    assert "is_undecided=True" in repr(parity)


def test_a_wrong_gradient_is_found_where_two_layers_are_views_of_one_value():
    views = nn.Conv2d(3, 4, 1), nn.Flatten(2), nn.Unflatten(2, (2, 2, 4)), nn.Flatten()
    module = nn.Sequential(*views, nn.Linear(64, 3))
    assert not tb.compare(Misreported(module, 0.9), tb.convert(module, (4, 4, 3)))
