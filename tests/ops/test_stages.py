"""A frozen form that takes its early layers image by image, and its soft gates."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.graph import stages
from jaxperturb.model.graph.fast_operators import FROZEN
from jaxperturb.model.prediction import without_gradients
from tests.helpers import assert_close, channels_first, jax_pass, torch_pass

pytestmark = pytest.mark.cpu
SHAPE = 40, 36, 3
PIXELS = np.random.default_rng(0).random((3, *SHAPE), np.float32)


class Net(nn.Module):
    """Its shortcut spans the first small map, so the early stage cannot end there."""

    def __init__(self, activation):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 40, 3, 2, 1), activation())
        self.body = nn.Sequential(nn.Conv2d(40, 40, 3, 2, 1), activation())
        self.shortcut = nn.Conv2d(40, 40, 1, 2)
        self.last = nn.Sequential(nn.Conv2d(40, 8, 3), activation())

    def forward(self, x):
        x = self.stem(x)
        return self.last(self.body(x) + self.shortcut(x)).mean((2, 3))


@pytest.fixture(params=[nn.ReLU, nn.SiLU])
def pair(request, monkeypatch):
    monkeypatch.setattr(stages, "_MIN_EARLY_VALUES", 1)
    monkeypatch.setattr(stages, "_MIN_EARLY_PIXELS", 1)
    module = Net(request.param).eval()
    return module, tb.convert(module, SHAPE)


def test_logits_and_gradients_are_pytorchs(pair):
    module, model = pair
    form = model.frozen()
    assert form.function.nodes[form.function.stages.early - 1].shape in ((20, 18, 40), (10, 9, 40))
    assert "scan" in str(jax.make_jaxpr(form.apply)(PIXELS))
    logits, direction, gradient = torch_pass(module, PIXELS)
    assert_close(jax.jit(jp.Classifier.apply)(form, PIXELS), logits)
    assert_close(jax_pass(form, PIXELS, direction)[1], gradient, 1e-4)
    # Here the gradient is taken of a program that has been traced already.
    staged = jax.jit(lambda form, x: (form.apply(x) * direction).sum())
    assert_close(jax.grad(staged, 1)(form, PIXELS), gradient, 1e-4)


def test_an_early_layer_can_still_be_read(pair):
    module, model = pair
    found = model.frozen(layers=["stem.0"]).activations(PIXELS, "stem.0")
    assert_close(found, module.stem[0](channels_first(PIXELS)).detach().movedim(1, 3))


def test_forward_passes_take_larger_chunks_only_if_they_fit(pair):
    _, model = pair
    capacity = model.capacity(SHAPE)._replace(batch=2)
    assert without_gradients(capacity, model.frozen()).batch == 16
    assert without_gradients(capacity._replace(most=5), model.frozen()).batch == 4


@pytest.mark.parametrize("name", ["silu", "gelu", "hardswish"])
def test_a_soft_gate_has_pytorchs_values_and_slopes_in_its_tails_and_at_its_corners(name):
    points = np.float32([-1e4, -90, -20, -8, -3, -1.25, -1e-3, 0, 0.5, 3, 8, 20, 90, 1e4])
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    expected = getattr(nn.functional, name)(x)
    expected.sum().backward()
    values, slopes = jax.vmap(jax.value_and_grad(FROZEN[f"lean_{name}"]))(points)
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(slopes, x.grad, atol=3e-6)
