import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxperturb as jp
from jaxperturb.model.classes import check_classes, find_class
from tests.helpers import assert_close, channels_first, channels_last, random_array
from torch_bridge.reference import Normalized

pytestmark = pytest.mark.float32


def test_any_number_of_images_in_any_accepted_form(model, module):
    levels = np.random.default_rng(0).integers(0, 256, (150, 20, 24, 3), np.uint8)
    expected = Normalized(module, model.mean, model.std)(channels_first(levels) / 255).numpy()
    assert_close(model(levels), expected)
    assert_close(model(levels[:7] / 255), expected[:7])
    assert_close(model(jnp.asarray(levels[:1] / 255)), expected[:1])
    assert_close(model.apply(levels[0]), expected[0])
    assert_close(jax.jit(lambda m, x: m(x))(model, levels[:2]), expected[:2])


def test_rounding_just_outside_the_range_is_accepted(model, images):
    nudged = images.copy()
    nudged[0, 0, 0] = -3e-8, 1 + 1e-7, 0
    assert np.isfinite(model(nudged)).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.transpose(0, 3, 1, 2), "channels-first"),
        (lambda x: (x - 0.45) / 0.22, "already normalised"),
        (lambda x: x * 255, "divide by 255"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x[:0], "no images"),
        (lambda x: [], "no images"),
        (lambda x: x[0], r"image\[None\]"),
        (lambda x: x[:, :10], r"\(20, 24, 3\), not \(10, 24, 3\)"),
        (lambda x: (x * 255).astype(np.int64), "uint8, not int64"),
        (lambda x: ["cat.jpg"], "load_images"),
    ],
)
def test_bad_images_are_refused_by_cause(model, images, spoil, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(spoil(images))


def test_the_plain_form_has_weight_gradients_and_second_derivatives(model, module, images):
    def score(model, x):
        return model.apply(x)[:, 3].sum()

    pixels_module = Normalized(module, model.mean, model.std)
    x, tangent = channels_first(images), random_array(*images.shape)
    by_weight = torch.func.grad(
        lambda weights: torch.func.functional_call(pixels_module, weights, x)[:, 3].sum()
    )(dict(pixels_module.named_parameters()))
    ours = jax.grad(score)(model, images).weights
    assert_close(ours["2.weight"], by_weight["module.2.weight"].permute(2, 3, 1, 0))
    assert_close(ours["6.weight"], by_weight["module.6.weight"].T)

    _, curvature = jax.jvp(lambda x: jax.grad(score, 1)(model, x), (images,), (tangent,))
    _, expected = torch.autograd.functional.hvp(
        lambda x: pixels_module(x)[:, 3].sum(), x, channels_first(tangent)
    )
    assert_close(curvature, channels_last(expected))


def test_the_frozen_form_is_kept_but_never_stale(model, images):
    copy = jax.tree.map(lambda weight: weight, model)
    assert copy.frozen().weights is copy.frozen().weights
    before = copy(images)
    copy.weights["6.bias"] += 1
    assert_close(copy(images), before + 1)


def test_a_plain_function_is_a_classifier(images):
    matrix = random_array(3, 4)
    expected = ((images - 0.5) / 2).mean((1, 2)) @ matrix
    with_weights = jp.Classifier(lambda w, x: x.mean((1, 2)) @ w, matrix, mean=0.5, std=2)
    assert_close(with_weights(images), expected)
    assert_close(
        jp.Classifier(lambda x: x.mean((1, 2)) @ matrix, mean=0.5, std=2)(images), expected
    )
    with pytest.raises(ValueError, match=r"\(N, classes\) logits"):
        jp.Classifier(lambda x: x.mean(1))(images)


def test_constants_inside_a_users_jit(model, images):
    copy = jax.tree.map(lambda weight: weight, model)
    assert_close(jax.jit(lambda: copy(images) + copy.frozen().apply(images))(), 2 * model(images))
    assert_close(copy.frozen().apply(images), model(images))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: model.frozen())(model)


@pytest.mark.parametrize("explain", [jp.pixel_mask, jp.grad_cam])
def test_probabilities_are_not_taken_for_logits(images, explain):
    with pytest.raises(ValueError, match="returns probabilities"):
        explain(jp.Classifier(lambda x: jax.nn.softmax(jnp.tanh(x).mean((1, 2)))), images)


def test_a_stochastic_models_noise_belongs_to_the_image(images):
    noisy = jp.Classifier(lambda x, key: jax.random.normal(key, (len(x), 4)), stochastic=True)
    logits = np.asarray(noisy(images, key=3))
    assert len(np.unique(logits)) == logits.size
    assert_close(noisy(images[2:4], key=3, ids=[2, 3]), logits[2:4])
    with pytest.raises(ValueError, match="needs a key"):
        noisy.apply(images)


NAMES = ["crane", "tabby, tabby cat", "crane", "missile", "projectile, missile", "tiger_cat"]


@pytest.mark.parametrize(("name", "index"), [("Tabby  Cat", 1), ("missile", 3), ("tiger cat", 5)])
def test_classes_are_found_by_name(name, index):
    assert find_class(name, NAMES) == index


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("crane", r"several classes: 0 \(crane\); 2"),
        ("cat", "Close: tabby cat, tiger cat"),
        (6, "out of range"),
        ([0, -1], "out of range"),
        ([0, 1, 2], "there are 2 images"),
        ([0.5, 1], "indices or names"),
    ],
)
def test_bad_classes_are_refused_by_cause(classes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_classes("targets", classes, 2, len(NAMES), NAMES)


def test_a_saved_model_runs_without_torch_or_global_changes(model, model_file):
    program = f"""
import os, sys, jax, numpy as np
before = dict(os.environ), dict(jax.config.values)
import jaxperturb as jp
model = jp.load_model({str(model_file)!r})
print(model(np.ones((1, 20, 24, 3)))[0, 0])
assert "torch" not in sys.modules
assert all(jax.config.values[name] == value for name, value in before[1].items())
assert all(os.environ[name] == value for name, value in before[0].items())
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    assert float(output.stdout) == pytest.approx(
        float(model(np.ones((1, 20, 24, 3)))[0, 0]), rel=1e-2
    )
