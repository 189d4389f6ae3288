from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.robust_networks import mnist_network
from jaxperturb.attack.ensemble import Ensemble
from jaxperturb.attack.masking import signs_of_masking
from jaxperturb.attack.plans import plan_of
from tests.helpers import linear_model, random_array

SHAPE = (5, 4, 3)
WEIGHTS = random_array(60, 2)
IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (40, *SHAPE)).astype(np.float32)


@pytest.mark.slow
def test_a_linear_models_curve_is_the_exact_one():
    model, eps = linear_model(SHAPE, 2, WEIGHTS), np.array([0.02, 0, 0.005, 0.1, 0.02])
    gap = (IMAGES.reshape(40, -1) - 0.5) @ (WEIGHTS[:, 1] - WEIGHTS[:, 0])
    correct = np.arange(40) % 4 > 0
    found = jp.robustness(model, IMAGES, ((gap > 0) == correct).astype(int), eps=eps)

    flipped = np.abs(gap) < eps[:, None] * np.abs(WEIGHTS[:, 1] - WEIGHTS[:, 0]).sum()
    assert 0 < flipped[2].sum() < flipped[0].sum() < 40
    assert found.flipped.tolist() == flipped.tolist()
    # A wrong image that flips to its true class is still not robust.
    assert found.accuracy.tolist() == (correct & ~flipped).mean(1).tolist()
    assert found.flip_rate.tolist() == flipped.mean(1).tolist()
    assert found.clean_accuracy == found.accuracy[1] == 0.75
    assert not found.warnings

    least = np.where(flipped, eps[:, None], np.inf).min(0)
    assert (np.abs(found.adversarial - IMAGES).max((1, 2, 3)) <= least + 1e-6).all()
    assert (model(found.adversarial).argmax(1) != found.predictions).tolist() == flipped[3].tolist()


def _behind(function):
    return jp.Classifier(lambda x: (function(x).reshape(len(x), -1) - 0.5) @ WEIGHTS)


def test_nan_gradients_are_flagged_and_never_count_as_robust():
    # The branch that is not taken has a NaN slope, in the first image only.
    images = IMAGES.copy()
    images[0, 0, 0] = 0
    model = _behind(lambda x: x + jnp.where(x > 0.1, 0 * jnp.sqrt(x - 0.1), 0))
    labels = model(images).argmax(1)
    found = jp.robustness(model, images, labels, eps=[0, 1e-6], attack="pgd", steps=2)
    assert found.robust.tolist() == [[True] * 40, [False] + [True] * 39]
    assert found.nonfinite.sum() == 1 and not found.flipped.any()
    assert "1 image(s) had NaN" in found.warnings[0]
    attack = jp.pgd(model, images, labels, eps=1e-6, steps=2)
    assert (
        np.isfinite(attack.adversarial).all() and attack.nonfinite.tolist() == [True] + [False] * 39
    )


def test_masked_gradients_are_flagged():
    model = _behind(lambda x: jnp.round(x * 64) / 64)
    found = jp.robustness(model, IMAGES, model(IMAGES).argmax(1), eps=[0.1], attack="pgd", steps=2)
    assert found.flipped_by_noise.any() and found.flipped[0][found.flipped_by_noise].all()
    assert all(sign in " ".join(found.warnings) for sign in ("gradient of zero", "random noise"))


def test_a_level_curve_and_survivors_of_any_noise_are_flagged():
    robust, none = np.arange(40) < np.array([[40], [25], [25]]), np.zeros(40, bool)
    signs = signs_of_masking(
        "linf", np.array([0.01, 0.1, 0.5]), robust, none[None], none, none, none
    )
    assert len(signs) == 2 and "plain grey" in signs[0] and "0.1 and 0.5" in signs[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack": "fgsm"}, "'auto'"),
        ({"eps": []}, "list"),
        ({"step_size": 0.1}, "not a setting of apgd"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jp.robustness(linear_model(SHAPE, 2), IMAGES, 0, **settings)


@pytest.mark.optimised
@pytest.mark.slow
def test_it_is_as_strong_as_foolbox_and_autoattack_were(shared, mnist):
    recorded = np.load(shared / "golden/gabor_lenet_mnist.npz")
    model = tb.load(shared / "golden/gabor_lenet_mnist.pth.tar")
    images, labels = mnist.images[:1000], mnist.labels[:1000]
    found = jp.robustness(model, images, labels, eps=recorded["foolbox_eps"], attack="pgd")
    assert (found.accuracy <= recorded["foolbox_robust"].mean(1) + 0.005).all()
    assert found.accuracy[0] > 0.9 and not found.warnings

    # Those that AutoAttack left standing can only count in our favour, so they need not be tried.
    fell = np.flatnonzero(~recorded["autoattack_robust"])
    found = jp.robustness(model, images[fell], labels[fell], eps=0.1, ids=fell, chunk_size=32)
    assert found.robust.sum() <= 0.005 * 500


def _counting(function):
    """A linear model that counts the images that it sees, with gradients and without."""
    seen = []

    def network(x):
        jax.debug.callback(lambda x: seen.append(len(x)), x)
        return (function(x).reshape(len(x), -1) - 0.5) @ WEIGHTS

    return jp.Classifier(network, input_shape=SHAPE), seen


def test_on_a_curve_the_default_pays_for_one_failure():
    model, seen = _counting(lambda x: x)
    labels, passes = model(IMAGES[:2]).argmax(1), []
    for eps in ([1e-4], [1e-5, 2e-5, 3e-5, 5e-5, 1e-4]):
        seen.clear()
        assert jp.robustness(model, IMAGES[:2], labels, eps=eps, chunk_size=1).robust.all()
        passes.append(sum(seen))
    assert passes[0] == passes[1] < 2 * 600


@pytest.mark.parametrize("attack", ["auto", "autoattack"])
@pytest.mark.slow
def test_a_search_without_gradients_finds_what_rounding_hides(attack):
    model = _behind(lambda x: jnp.round(x * 1024) / 1024)
    gap = np.abs(np.diff(model(IMAGES), axis=1)[:, 0]) / np.abs(np.diff(WEIGHTS, axis=1)).sum()
    found = jp.robustness(model, IMAGES, model(IMAGES).argmax(1), eps=0.03, attack=attack, steps=2)
    assert found.flipped[0][gap < 0.028].all() and not found.flipped[0][gap > 0.032].any()
    assert "fell only to a search without gradients" in " ".join(found.warnings)


@pytest.mark.parametrize(
    ("norm", "is_stochastic", "expected"),
    [
        ("linf", False, "APGD 1×100, APGD 9×100, FAB 9×100, Square 1×5000"),
        ("l1", False, "APGD 5×100, APGD 5×100, FAB 9×100, Square 1×5000"),
        ("l2", True, "APGD 1×100, APGD 1×100"),
    ],
)
def test_autoattack_is_the_published_sequence(norm, is_stochastic, expected):
    parts = plan_of("autoattack", norm, is_stochastic)
    stages = [Ensemble(linear_model(SHAPE, 12), SHAPE, [p], norm, {}, 0).attempts for p in parts]
    found = (f"{type(s[0]).__name__} {len(s)}×{s[0].steps:.0f}" for s in stages)
    assert ", ".join(found) == expected
    assert not any(part.nearness for part in parts)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_finds_what_gradients_miss_on_trades_and_respects_a_certificate(shared, mnist):
    """Published, on all images: 92.81% under AutoAttack, 96.07% under PGD; and 94.2% certified."""
    rows, accuracies = np.arange(0, 10_000, 40), {}
    for name, file, eps in [
        ("trades", "trades_mnist.pt", 0.3),
        ("convex", "convex_mnist.pth", 0.1),
    ]:
        model = tb.convert(mnist_network(name, shared / "golden/robust" / file), (28, 28, 1))
        run = partial(jp.robustness, model, mnist.images[rows], mnist.labels[rows], eps=eps)
        accuracies[name] = run().accuracy[0], run(attack="pgd").accuracy[0]
    sampling = 2 * np.sqrt(0.93 * 0.07 / len(rows))
    assert abs(accuracies["trades"][0] - 0.9281) < sampling
    assert accuracies["trades"][0] < accuracies["trades"][1]
    assert 0.942 - sampling < accuracies["convex"][0] <= accuracies["convex"][1]
