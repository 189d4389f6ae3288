"""`tb.GaborLayer`, the start of the filters, and the singular values of the first layers."""

import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close, channels_first

pytestmark = pytest.mark.float32


def _with_head(*layers, shape):
    body = nn.Sequential(*layers, nn.Flatten())
    features = body(channels_first(np.zeros((1, *shape), np.float32))).shape[1]
    return body.append(nn.Linear(features, 3))


def test_it_takes_the_authors_weights_and_gives_their_logits(shared, mnist):
    path = shared / "golden/gabor_lenet_mnist.pth.tar"
    source = tb.load_source(path)
    saved = torch.load(path)["state_dict"].items()
    prefix = "module.conv1."
    state = {key.removeprefix(prefix): value for key, value in saved if key.startswith(prefix)}
    source.module.conv1 = tb.GaborLayer(1, 6, 5, 1, 1, len(state["Lambdas"]))
    source.module.conv1.load_state_dict(state)
    model = tb.convert(source.module, (28, 28, 1), source.mean, source.std)
    assert [node.op for node in model.function.nodes].count("gabor") == 1
    assert_close(
        model(mnist.images[:100]), np.load(path.with_name("gabor_lenet_mnist.npz"))["logits"], 1e-4
    )


@pytest.mark.parametrize(
    "options",
    [{"extra_kernels": 2, "bias1": True, "bias2": True}, {"use_alphas": False}, {"relu": False}],
)
def test_every_option_converts_and_is_saved(options, tmp_path):
    torch.manual_seed(0)
    layer = tb.GaborLayer(2, 4, (3, 4), (2, 1), (1, 2), 2, start="published", **options)
    if layer.bias is not None:
        nn.init.normal_(layer.bias)
    assert ("alphas" in layer.state_dict()) == options.get("use_alphas", True)
    module = _with_head(layer, shape=(7, 9, 2))
    jp.save_model(tb.convert(module, (7, 9, 2)), tmp_path / "net.safetensors")
    images = np.random.default_rng(0).random((3, 7, 9, 2), np.float32)
    logits = jp.load_model(tmp_path / "net.safetensors")(images)
    assert_close(logits, module(channels_first(images)).detach(), 1e-4)


def test_all_three_forms_start_narrow():
    """One stride from the centre, the envelope is exp(−1.5²)."""
    network = jp.GaborNetwork("lenet", (28, 28, 1), 10, [2])
    banks = (
        network.filters(network.init(), "conv1").reshape(16, 5, 5),
        jp.GaborLayer(1, 6, 5, families=2, rngs=nnx.Rngs(0)).filters(),
        tb.GaborLayer(1, 6, 5, kernels=2).filters().detach().numpy(),
    )
    for bank in banks:
        beside_the_centre = bank[::8, 2, 3] / bank[::8, 2, 2]
        assert_close(beside_the_centre, np.exp(-2.25) * np.cos([0.25, 0.75]))
    published = jp.GaborNetwork("lenet", (28, 28, 1), 10, [200], start="published").init()
    assert np.std(published["conv1.sigmas"]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 5), "padding": (1, 2), "stride": (1, 2), "groups": 2},
        {"kernel_size": 3, "padding": 2, "dilation": 2},
        {"kernel_size": (1, 2), "stride": (1, 2)},
    ],
)
def test_singular_values_are_those_of_the_layers_matrix(options):
    conv, shape = nn.Conv2d(2, 4, bias=False, padding_mode="circular", **options), (5, 6, 2)
    matrix = conv(torch.eye(60).reshape(60, 2, 5, 6)).flatten(1).detach()
    zero_padded = nn.Conv2d(2, 4, bias=False, **options)
    zero_padded.load_state_dict(conv.state_dict())
    found = jp.singular_values(tb.convert(_with_head(zero_padded, shape=shape), shape))
    assert list(found) == ["0"]
    assert_close(found["0"], torch.linalg.svdvals(matrix), 1e-5)


def test_a_gabor_layers_singular_values_are_those_of_its_bank():
    layer, shape = tb.GaborLayer(2, 4, 3, orientations=3, start="published"), (5, 5, 2)
    basis = nn.functional.pad(torch.eye(50).reshape(50, 2, 5, 5), [1] * 4, "circular")
    matrix = layer.responses(basis).flatten(1).detach()
    (found,) = jp.singular_values(tb.convert(_with_head(layer, shape=shape), shape)).values()
    assert_close(found, torch.linalg.svdvals(matrix), 1e-5)
