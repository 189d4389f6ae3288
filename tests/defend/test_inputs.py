"""Input defences: what they do to an image, and that attacks get through them."""

from io import BytesIO

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import norm

import jaxperturb as jp
from jaxperturb.io.images import sample_images
from jaxperturb.runs.fingerprints import model_fingerprint
from tests.helpers import assert_close, linear_model, random_array

SHAPE = (16, 16, 3)
# Smooth weights, which survive compression and resizing.
WEIGHTS = np.asarray(jax.image.resize(random_array(2, 2, 3, 2), (*SHAPE, 2), "bilinear")) / 10
MODEL = linear_model(SHAPE, 2, WEIGHTS.reshape(-1, 2))
IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (6, *SHAPE)).astype(np.float32)


def through_pillow(images, quality=75):
    def one(image):
        file = BytesIO()
        Image.fromarray(np.uint8(np.rint(image.squeeze() * 255))).save(
            file, "JPEG", quality=quality
        )
        return np.asarray(Image.open(file)).reshape(image.shape) / np.float32(255)

    return np.stack([one(image) for image in images])


@pytest.mark.parametrize("quality", [10, 75, 95])
@pytest.mark.parametrize("shape", [(64, 64, 3), (35, 50, 3), (28, 28, 1)])
def test_jpeg_is_near_to_a_real_file(shape, quality):
    images = np.rint(sample_images(shape, 2) * 255) / np.float32(255)
    ours, expected = (
        jax.jit(jp.JPEG(quality).transform)(images, None),
        through_pillow(images, quality),
    )
    assert np.abs(ours - expected).mean() < min(1.5 / 255, 0.35 * np.abs(images - expected).mean())


def test_bit_depth_keeps_that_many_levels():
    ramp = np.linspace(0, 1, 100, dtype=np.float32).reshape(1, 10, 10, 1)
    assert_close(np.unique(jp.BitDepth(2).transform(ramp, None)), [0, 1 / 3, 2 / 3, 1])


def _with_key(images, key):
    return images + 0.02 * jax.random.normal(key, images.shape)


DEFENDERS = {
    "jpeg": jp.JPEG(),
    "bits": jp.BitDepth(),
    "noise": jp.GaussianNoise(),
    "resize": jp.ResizeAndPad(),
    "two": lambda model: jp.GaussianNoise()(jp.BitDepth()(model)),
    "pillow": lambda model: jp.transformed(model, through_pillow),
    "torch": lambda model: jp.transformed(model, lambda x: torch.tensor(x).mul(8).round() / 8),
    "rounding in jax": lambda model: jp.transformed(model, lambda x: jnp.round(x * 8) / 8),
    "noise from a key": lambda model: jp.transformed(model, _with_key),
}


@pytest.mark.parametrize("name", DEFENDERS)
@pytest.mark.slow
def test_gradients_get_through_and_no_image_depends_on_its_batch_mates(name):
    model = DEFENDERS[name](MODEL)
    assert model.stochastic == (name in ("noise", "resize", "two", "noise from a key"))
    found = jp.pgd(model, IMAGES, eps=0.1, steps=3, noise_samples=2, early_exit=False)
    assert found.success.all()
    # The worst case of the bare model, which a random start reaches in half of the values.
    signs = 2 * np.asarray(found.predictions) - 1
    worst = np.sign(WEIGHTS[..., 0] - WEIGHTS[..., 1]) * signs[:, None, None, None]
    assert (np.sign(IMAGES - found.adversarial) == worst).mean() > 0.75
    assert_close(model(IMAGES[4:5], ids=[4]), model(IMAGES)[4:5], 1e-4)


def test_a_differentiable_function_keeps_its_own_gradient():
    def gradient(**settings):
        model = jp.transformed(MODEL, lambda x: 1 - x, **settings)
        return jax.grad(lambda x: model.apply(x)[0])(IMAGES[0])

    assert_close(gradient(), -WEIGHTS[..., 0], 1e-3)
    assert_close(gradient(gradient="identity"), WEIGHTS[..., 0], 1e-3)


def test_noise_from_numpy_is_not_frozen_by_the_trace():
    random = np.random.default_rng(0)
    model = jp.transformed(MODEL, lambda x: x + random.normal(0, 1, x.shape).astype(np.float32))
    rates = jp.Attack.from_images(model, IMAGES, IMAGES, 0).success_rate
    assert model.stochastic and (rates > 0.1).all() and (rates < 0.9).all()


@pytest.mark.parametrize(
    ("defend", "message"),
    [
        (jp.JPEG(0), "quality is a whole number from 1 to 100"),
        (jp.BitDepth(9), "bits"),
        (jp.GaussianNoise(-1), "sigma"),
        (jp.ResizeAndPad(2), "least_scale"),
        (lambda model: jp.transformed(model, lambda x: x[:, :8]), "in the shape that it gets"),
        (lambda model: jp.transformed(model, lambda x: x * 255), r"near \[0, 1\]"),
        (lambda model: jp.transformed(model, through_pillow, gradient="own"), "no gradient of its"),
    ],
)
def test_a_bad_defence_is_named(defend, message):
    with pytest.raises(ValueError, match=message):
        defend(MODEL)


def test_a_stochastic_model_is_judged_by_the_majority_of_its_draws():
    """Its noise flips an image with a known chance, which one draw would often get wrong."""
    model = jp.GaussianNoise(0.05)(linear_model((1, 1, 1), 2, np.float32([[0, 1]])))
    offsets = np.repeat(np.float32([-0.05, 0.05]), 100)
    images = (0.5 + offsets).reshape(-1, 1, 1, 1)
    found = jp.Attack.from_images(model, images, images, 0)
    assert (model(images).argmax(1) != (offsets > 0)).sum() > 15
    assert (
        found.success.tolist() == (offsets > 0).tolist() == found.predictions.astype(bool).tolist()
    )
    assert abs(found.success_rate[100:].mean() - norm.cdf(1)) < 0.02
    curve = jp.robustness(model, images, 0, eps=[0.005, 0.2], attack="pgd", steps=2)
    assert (curve.clean_accuracy, curve.accuracy.tolist()) == (0.5, [0.5, 0])


def test_a_run_tells_defences_apart_by_their_settings_and_code():
    def prints():
        models = [defend(MODEL) for defend in (*DEFENDERS.values(), jp.JPEG(50))]
        return [model_fingerprint(model) for model in (MODEL, *models)]

    assert prints() == prints() and len(set(prints())) == len(DEFENDERS) + 2
