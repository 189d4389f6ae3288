import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.io.images import sample_photograph
from tests.helpers import assert_close
from torch_bridge.reference import Normalized
from torch_bridge.validation.explanations import replay_mask_method

pytestmark = pytest.mark.float32

METHODS = [jp.PixelMask(tv=0.5, jitter=2), jp.MeaningfulPerturbation(mask_size=5, noise_std=0.2)]
DRIVERS = [jp.pixel_mask, jp.meaningful_perturbation]


@pytest.mark.parametrize(
    "method",
    [
        jp.PixelMask(),
        jp.PixelMask(obfuscation="gaussian", maximize_label=False, l1=0.01, tv=1.0, jitter=3),
        jp.PixelMask(obfuscation="zeros", game="deletion", l1=0.01),
        jp.PixelMask(objective="log", beta2=0.9, steps=3, decay=0.8, tv=5.0, gradient_blur=1.5),
        jp.PixelMask(objective="log", maximize_label=False),
        jp.PixelMask(objective="log", game="deletion"),
        jp.MeaningfulPerturbation(mask_size=6),
        jp.MeaningfulPerturbation(mask_size=(5, 7), fill="constant", tv_beta=0.7, jitter=2),
        jp.MeaningfulPerturbation(mask_size=6, fill="noise", game="preservation", mask_blur=1.5),
        jp.MeaningfulPerturbation(mask_size=6, objective="log", blur_sigma=2.0, blur_size=None),
        jp.MeaningfulPerturbation(mask_size=6, objective="log", game="preservation", jitter=1),
    ],
)
@pytest.mark.slow
def test_every_option_matches_the_reference(model, module, images, method):
    pixels_module = Normalized(module, model.mean, model.std)
    ours, theirs = replay_mask_method(method, model, pixels_module, images[:2], steps=3, samples=2)
    assert ours.keys() == theirs.keys() >= {"loss", "gradient", "mask", "saliency", "l1", "tv"}
    for name in ours:
        assert_close(ours[name], theirs[name], 2e-3 if name in ("mask", "saliency") else 2e-4)


@pytest.mark.parametrize("method", [jp.PixelMask(), jp.MeaningfulPerturbation(noise_std=0.2)])
@pytest.mark.slow
def test_loss_and_gradient_match_the_reference_on_resnet18(resnet18, resnet18_source, method):
    image = jp.load_images(sample_photograph(), resnet18)
    pixels_module = Normalized(resnet18_source.module, resnet18.mean, resnet18.std)
    ours, theirs = replay_mask_method(
        method, resnet18.frozen(), pixels_module, image, steps=1, samples=2
    )
    assert_close(ours["loss"], theirs["loss"], 1e-4)
    # ReLU ties alone move a float32 gradient by about 3e-3.
    difference = np.linalg.norm(ours["gradient"] - theirs["gradient"])
    assert difference < 1e-2 * np.linalg.norm(theirs["gradient"])


def test_saturated_pixels_still_get_a_gradient(model, module):
    """From a mask of ones, pure black and white lie exactly on the clamp's bounds."""
    image = np.random.default_rng(0).integers(0, 2, (1, 20, 24, 3)).astype(np.float32)
    pixels_module = Normalized(module, model.mean, model.std)
    ours, theirs = replay_mask_method(
        jp.PixelMask(l1=0.0), model, pixels_module, image, steps=1, samples=2, mask_init=1.0
    )
    assert (theirs["gradient"] != 0).all()
    assert_close(ours["gradient"], theirs["gradient"], 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_the_pure_level_works_under_jit_vmap_and_grad(model, images, method):
    def two_steps(method, model, image, key):
        state = method.init(model, image, mask_init=0.5)
        state, _ = method.step(model, state, method.draw(state, key, 3))
        return method.step(model, state, method.draw(state, key, 3))[1]["loss"]

    keys = jax.random.split(jax.random.key(0), 2)
    single = jax.jit(two_steps)
    batched = jax.jit(jax.vmap(two_steps, (None, None, 0, 0)))(method, model, images[:2], keys)
    assert_close(batched, [single(method, model, images[i], keys[i]) for i in range(2)])

    def at_rate(lr):
        return two_steps(type(method)(**vars(method) | {"lr": lr}), model, images[0], keys[0])

    around = np.asarray(jax.jit(jax.vmap(at_rate))(jnp.array([0.095, 0.105])))
    assert float(jax.jit(jax.grad(at_rate))(0.1)) == pytest.approx(
        (around[1] - around[0]) / 0.01, rel=2e-2
    )


def spot_model(gain):
    """Class 1 is the contrast of stripes in one 8×8 square."""
    stripes = np.zeros((32, 32, 3), np.float32)
    stripes[8:16, 16:24] = np.resize([1, -1], 8)[:, None] / 96

    def logits(x):
        return jnp.stack([jnp.zeros(len(x)), gain * ((x * stripes[None]).sum((1, 2, 3)) - 0.5)], 1)

    return jp.Classifier(logits), np.resize([0.95, 0.05], (32, 32))[None, :, :, None].repeat(3, 3)


@pytest.mark.parametrize("gain", [10, 60])
@pytest.mark.parametrize("game", ["preservation", "deletion"])
@pytest.mark.parametrize(
    ("explain", "options"),
    [
        (jp.pixel_mask, {}),
        (jp.meaningful_perturbation, {}),
    ],
)
@pytest.mark.slow
def test_masks_find_the_only_region_that_matters(explain, options, game, gain):
    """At a gain of 60 the probability rounds to 1, where the published objectives are flat."""
    model, image = spot_model(gain)
    found = explain(model, image, game=game, jitter=0, **options)
    saliency = np.asarray(found.saliency[0])
    assert saliency[6:18, 14:26].sum() > 0.7 * saliency.sum() > 0
    assert (model(found.perturbed)[0, 1] > 0) == (game == "preservation")


@pytest.mark.parametrize("explain", DRIVERS)
@pytest.mark.slow
def test_the_result_describes_what_the_model_saw(model, images, explain):
    found = explain(model, images, ["tabby", 1, 2, 3, 4], steps=20)
    assert found.targets.tolist() == [8, 1, 2, 3, 4]
    assert found.predictions.tolist() == model(images).argmax(1).tolist()
    assert_close(
        found.probability, jax.nn.softmax(model.apply(images))[np.arange(5), found.targets]
    )
    assert found.saliency.shape == (5, 20, 24)
    assert 0 <= found.saliency.min() < found.saliency.max() <= 1
    assert {term.shape for term in found.history.values()} == {(5, 20)}


@pytest.mark.parametrize("start", ["ones", "zeros", 0.25, "one array", "arrays"])
def test_initial_masks(model, images, start):
    arrays = {"one array": images[0, ..., 0], "arrays": images[..., 0]}
    given = arrays.get(start, start)
    found = jp.pixel_mask(model, images, steps=0, mask_init=given)
    expected = {"ones": 1, "zeros": 0, **arrays}.get(start, start)
    assert_close(found.mask, np.broadcast_to(expected, (5, 20, 24)))
    assert_close(found.perturbed, np.asarray(found.mask)[..., None] * images)


def test_a_constant_mask_and_a_small_beta_give_no_nan(model, images):
    still = jp.meaningful_perturbation(model, images, steps=20, lr=0, tv_beta=0.5, mask_init=0.3)
    assert not still.saliency.any()
    assert np.isfinite(still.history["loss"]).all()


@pytest.mark.parametrize(
    ("explain", "options", "message"),
    [
        (jp.pixel_mask, {"preset": "paper"}, "preset is one of"),
        (jp.pixel_mask, {"obfuscation": "blur"}, "obfuscation is one of"),
        (jp.pixel_mask, {"lr": -1}, "lr is a number"),
        (jp.pixel_mask, {"l1": float("nan")}, "l1 is a number"),
        (jp.pixel_mask, {"noise_samples": 0}, "noise_samples is a whole number"),
        (jp.pixel_mask, {"mask_init": 2}, r"\[0, 1\]"),
        (jp.pixel_mask, {"mask_init": np.ones((3, 3))}, "mask_init has shape"),
        (jp.pixel_mask, {"mask_init": "random"}, "mask_init is one of"),
        (jp.pixel_mask, {"targets": 10}, "out of range"),
        (jp.meaningful_perturbation, {"mask_size": 0}, "mask_size is a whole number"),
        (jp.meaningful_perturbation, {"blur_size": 4}, "odd"),
        (jp.meaningful_perturbation, {"game": "neither"}, "game is one of"),
    ],
)
def test_bad_settings_are_named(model, images, explain, options, message):
    with pytest.raises(ValueError, match=message):
        explain(model, images, **options)


def test_a_nan_gradient_is_an_error_not_a_mask(images):
    broken = jp.Classifier(lambda x: jnp.sqrt(0 * x).mean((1, 2)))
    with pytest.raises(FloatingPointError, match="gradient is NaN"):
        jp.pixel_mask(broken, images, steps=1)
