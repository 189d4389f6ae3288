"""A search may round to TF32. Nothing that is reported does."""

import json
import re

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close, channels_first, relative_error

pytestmark = pytest.mark.gpu

SEARCHES = {"work", "advance"}
CALLS = {
    "pixel_mask": lambda model, images: jp.pixel_mask(model, images, steps=1),
    "meaningful": lambda model, images: jp.meaningful_perturbation(model, images, steps=1),
    "extremal": lambda model, images: jp.extremal_perturbation(model, images, steps=1),
    "grad_cam": lambda model, images: jp.grad_cam(model, images),
    "scores": lambda model, images: jp.score_maps(model, images, images[..., 0], steps=1),
    "apgd": lambda model, images: jp.apgd(model, images, steps=1),
    "patch": lambda model, images: jp.train_patch(model, images, 1, size=4, steps=1),
    "remove_patch": lambda model, images: jp.remove_patch(model, images),
}


def precisions_of_convolutions(text):
    return set(re.findall(r"stablehlo\.convolution.*?precision (\w+)>", text))


@pytest.mark.parametrize("name", CALLS)
def test_only_a_search_rounds_and_no_program_calls_the_host(name, model, images, lowered):
    CALLS[name](model, images[:1])
    precisions = {program: precisions_of_convolutions(text) for program, text in lowered.items()}
    assert any(precisions.values())
    for program, found in precisions.items():
        assert found == {"HIGH"} if program in SEARCHES else found <= {"HIGHEST"}, program
        assert "callback" not in lowered[program] and "outfeed" not in lowered[program]


def test_the_searchs_precision_is_a_setting(model, module, images, lowered):
    assert model.search_precision == "tf32"
    with jax.default_matmul_precision("highest"):
        assert model.search_precision == "float32"
        assert model.with_precision("tf32").search_precision == "tf32"
    jp.pgd(model.with_precision("float32"), images, steps=1)
    assert precisions_of_convolutions(lowered["work"]) == {"HIGHEST"}


def test_a_run_records_it(model, images, tmp_path):
    np.savez(tmp_path / "data.npz", x=images[:1], y=[0])
    jp.run_files(jp.grad_cam, model, tmp_path / "data.npz", tmp_path / "run")
    settings = json.loads((tmp_path / "run/settings.json").read_text())
    assert settings["device"]["search_precision"] == "tf32"
    with pytest.raises(ValueError, match="precision"):
        other = model.with_precision("float32")
        jp.run_files(jp.grad_cam, other, tmp_path / "data.npz", tmp_path / "run")


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_compare_checks_the_program_that_searches_run(model, module, precision):
    parity = tb.compare(module, model.with_precision(precision))
    assert parity.ok and parity["frozen logits"].error < 1e-5
    assert parity[f"{precision} search: logits"].error > 0


def _sensitive_module():
    """Its logits are small differences of large sums, so TF32 moves them by more than 0.02."""
    layers = nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 8)
    module = nn.Sequential(*layers).requires_grad_(False).eval()
    module[-1].weight *= 10_000
    module[-1].bias -= module(torch.full((1, 3, 8, 8), 0.5))[0]
    return module


def test_every_success_holds_in_pytorchs_float32_and_none_is_lost_to_rounding():
    module = _sensitive_module()
    model = tb.convert(module, (8, 8, 3))
    images = 0.5 + np.random.default_rng(0).normal(0, 1e-3, (64, 8, 8, 3)).astype(np.float32)
    logits = module(channels_first(images))
    with jax.default_matmul_precision("tensorfloat32"):
        assert np.abs(model.apply(images) - logits.numpy()).max() > 0.05
    assert relative_error(model(images), logits.numpy()) < 1e-3

    options = {"eps": 1e-4, "steps": 40, "step_size": 5e-6}
    labels = logits.argmax(1).numpy()
    exact = jp.pgd(model.with_precision("float32"), images, labels, **options)
    assert 8 < exact.success.sum() < 64
    attack = jax.jit(lambda x: jp.pgd(model, x, labels, **options))
    for found in attack(images), jp.pgd(model, images, labels, **options):
        verdicts = module(channels_first(found.adversarial)).argmax(1).numpy() != labels
        np.testing.assert_array_equal(found.success, verdicts)
    # Under jit, a success that only TF32 saw is lost. On the host it is searched for again.
    assert found.success.sum() > attack(images).success.sum()
    assert found.success.sum() >= 0.9 * exact.success.sum()


def test_reported_probabilities_and_maps_are_pytorchs(model, module, images):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (model.mean, model.std))
    expected = module((channels_first(images) - mean) / std).softmax(1).amax(1)
    assert_close(jp.pixel_mask(model, images, steps=1).probability, expected)
    assert_close(jp.grad_cam(model, images).probability, expected)
    assert_close(jax.jit(lambda x: jp.grad_cam(model, x).probability)(images), expected)
