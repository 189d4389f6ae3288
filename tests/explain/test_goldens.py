"""Results recorded from the methods' original implementations."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import channels_first, tiny_module
from torch_bridge import reference

pytestmark = pytest.mark.float32

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXEL_MASK_RUNS = {
    "zeros": (8, 1.0, {"maximize_label": True, "l1": 0.05, "tv": 0.5}),
    "uniform": (20, 1.0, {"maximize_label": True, "l1": 0.1, "tv": 0.0}),
    "gaussian": (20, 0.5, {"maximize_label": False, "l1": 2e-4, "tv": 2e-4}),
}


@pytest.fixture(scope="module")
def recorded_module(shared):
    module = tiny_module()
    module.load_state_dict(load_file(shared / "golden/tiny_classifier.safetensors"))
    return module


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("fill", PIXEL_MASK_RUNS)
def test_pixel_mask(shared, recorded_module, fill, frozen):
    golden = np.load(shared / "golden/pixel_mask.npz")
    steps, start, settings = PIXEL_MASK_RUNS[fill]
    model = tb.convert(recorded_module, (20, 24, 3))
    model = model.frozen() if frozen else model
    method = jp.PixelMask(obfuscation=fill, **settings)

    def run(image, target, draws):
        state = method.init(model, image, target, mask_init=start)
        state, history = jax.lax.scan(lambda s, d: method.step(model, s, d), state, draws, steps)
        return method.finish(state.params, state.task), history

    draws = golden.get(f"{fill}/draws")
    final, history = jax.jit(jax.vmap(run, (0, 0, 1)))(golden["images"], golden["targets"], draws)
    assert_allclose(final.mask, golden[f"{fill}/mask"], rtol=0, atol=5e-4)
    assert_allclose(final.perturbed, golden[f"{fill}/explanation"], rtol=0, atol=5e-4)
    assert_allclose(history["distortion"].T, golden[f"{fill}/distortion"], rtol=2e-3, atol=1e-7)
    for term in ("l1", "tv"):
        assert_allclose(history[term].sum(0), golden[f"{fill}/{term}"], rtol=1e-3, atol=1e-7)


def test_pixel_mask_driver(shared, recorded_module):
    golden = np.load(shared / "golden/pixel_mask.npz")
    model = tb.convert(recorded_module, (20, 24, 3))
    settings = {"preset": "published", "obfuscation": "zeros", "steps": 8, "l1": 0.05, "tv": 0.5}
    found = jp.pixel_mask(model, golden["images"], golden["targets"], **settings)
    assert_allclose(found.mask, golden["zeros/mask"], rtol=0, atol=5e-4)
    assert_allclose(found.history["distortion"].T, golden["zeros/distortion"], rtol=1e-3)


@pytest.mark.parametrize("fill", PIXEL_MASK_RUNS)
def test_pixel_mask_reference(shared, recorded_module, fill):
    golden = np.load(shared / "golden/pixel_mask.npz")
    steps, start, settings = PIXEL_MASK_RUNS[fill]
    found = reference.pixel_mask(
        recorded_module,
        channels_first(golden["images"]),
        torch.tensor(golden["targets"]),
        steps=steps,
        noise_samples=3,
        mask_init=start,
        obfuscation=fill,
        draws=None if fill == "zeros" else channels_first(golden[f"{fill}/draws"]),
        **settings,
    )
    assert_allclose(found.mask, golden[f"{fill}/mask"], rtol=0, atol=5e-4)


def test_meaningful_perturbation(shared, recorded_module):
    golden = np.load(shared / "golden/meaningful_perturbation.npz")
    model = tb.convert(recorded_module, (224, 224, 3), *IMAGENET)
    method = jp.MeaningfulPerturbation(noise_std=0.0)
    state = method.init(model, golden["image"] / np.float32(255), golden["target"])
    assert_allclose(state.task.data["fill"][:32, :32], golden["blurred"], rtol=0, atol=1e-5)
    step = jax.jit(jp.MeaningfulPerturbation.step)
    for expected in golden["masks"]:
        assert_allclose(state.params, expected, rtol=0, atol=5e-3)
        state, _ = step(method, model, state)

    found = jp.meaningful_perturbation(
        model, golden["image"][None], golden["target"], preset="published", steps=20, noise_std=0
    )
    assert_allclose(found.saliency[0], golden["saliency"], rtol=0, atol=5e-4)


def test_meaningful_perturbation_reference(shared, recorded_module):
    golden = np.load(shared / "golden/meaningful_perturbation.npz")
    found = reference.meaningful_perturbation(
        reference.Normalized(recorded_module, *IMAGENET),
        channels_first(golden["image"][None]) / 255,
        torch.tensor(golden["target"][None]),
        steps=20,
        noise_std=0,
    )
    assert_allclose(found.saliency[0], golden["saliency"], rtol=0, atol=5e-4)
