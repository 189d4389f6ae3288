"""Modules that draw noise become stochastic Classifiers."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import Probe, assert_close

pytestmark = pytest.mark.float32

SHAPE = (3, 4, 2)
IMAGES = np.random.default_rng(0).random((3, *SHAPE), np.float32)
NOISES = {
    "randn_like": lambda x: x + 0.3 * torch.randn_like(x),
    "two draws": lambda x: x + torch.randn(x.shape) - torch.randn(x.shape),
    "one for each channel": lambda x: (x * torch.rand(len(x), 2, 1, 1)).sum(3),
    "normal": lambda x: x + torch.normal(0.5 * x, 0.2) + torch.normal(1, 2, x.shape),
    "filled in place": lambda x: x + torch.empty_like(x).normal_(1, 2) * x.clone().uniform_(2, 3),
    "bernoulli": lambda x: x + torch.bernoulli(x) + torch.empty_like(x).bernoulli_(0.2),
    "dropout": lambda x: functional.dropout(x, 0.3),
    "dropout of channels": lambda x: functional.dropout2d(x, 0.3).sum((2, 3)),
}


@pytest.mark.parametrize("name", NOISES)
def test_the_logits_have_the_modules_distribution(name):
    module = Probe(NOISES[name])
    model = tb.convert(module, SHAPE)
    assert model.stochastic and tb.compare(module, model, IMAGES)


def test_compare_notices_noise_of_another_strength():
    model = tb.convert(Probe(NOISES["randn_like"]), SHAPE)
    assert not tb.compare(Probe(lambda x: x + 0.6 * torch.randn_like(x)), model, IMAGES)


@pytest.mark.slow
def test_noise_belongs_to_the_image_and_survives_saving_and_every_kind_of_method(tmp_path):
    layers = nn.Conv2d(2, 4, 1), nn.ReLU(), Probe(functional.dropout), nn.Linear(48, 3)
    state = torch.get_rng_state()
    model = tb.convert(nn.Sequential(*layers), SHAPE)
    assert torch.equal(torch.get_rng_state(), state)
    jp.save_model(model, tmp_path / "noisy.safetensors")
    loaded = jp.load_model(tmp_path / "noisy.safetensors")
    assert_close(loaded(IMAGES[2:], ids=[2]), model(IMAGES)[2:])
    assert not np.allclose(model(IMAGES, key=1), model(IMAGES))
    assert model.apply(IMAGES, jax.random.key(0)).shape == (3, 3)
    assert jp.grad_cam(loaded, IMAGES, layer="1").saliency.any()
    found = jp.robustness(loaded, IMAGES, 0, eps=1, attack="autoattack", steps=3)
    assert found.flipped.all()
