"""What every attack promises."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
from tests.helpers import linear_model, random_array

SHAPE = (5, 4, 3)
MODEL = linear_model(SHAPE, 5)
IMAGES = np.random.default_rng(0).integers(0, 256, (7, *SHAPE)).astype(np.float32) / 255
IMAGES[0, 0], IMAGES[1, 0] = 0, 1
LABELS = np.asarray(MODEL(IMAGES)).argmax(1)
TARGETS = (LABELS + 1) % 5
EPS = np.array([0, 0.002, 0.3, 0.01, 0.05, 0.5, 0.1], np.float32)

ATTACKS = {
    "pgd": partial(jp.pgd, steps=6, restarts=2),
    "pgd margin": partial(jp.pgd, steps=6, loss="margin"),
    "pgd without early exit": partial(jp.pgd, steps=6, restarts=2, early_exit=False),
    "pgd l2 targeted 8-bit": partial(jp.pgd, steps=6, norm="l2", targeted=True, quantize=True),
    "apgd": partial(jp.apgd, steps=10),
    "apgd dlr": partial(jp.apgd, steps=10, loss="dlr"),
    "apgd l2": partial(jp.apgd, steps=10, norm="l2"),
    "pgd l1": partial(jp.pgd, steps=6, norm="l1"),
    "pgd for transfer": partial(jp.pgd, steps=6, momentum=1, diversity=0.5, early_exit=False),
    "apgd l1": partial(jp.apgd, steps=10, norm="l1"),
    "apgd l1 8-bit": partial(jp.apgd, steps=10, norm="l1", quantize=True),
    "square 8-bit": partial(jp.square, queries=40, quantize=True),
    "square l2 targeted": partial(jp.square, queries=40, norm="l2", targeted=True),
    "square l1": partial(jp.square, queries=40, norm="l1"),
    "fab": partial(jp.fab, steps=5, restarts=2),
    "fab l2 targeted": partial(jp.fab, steps=5, norm="l2", targeted=True),
    "fab l1": partial(jp.fab, steps=5, norm="l1"),
    "fool 8-bit": partial(jp.fool, steps=20, quantize=True),
    "fool published": partial(jp.fool, preset="published"),
}


@pytest.mark.parametrize("name", ATTACKS)
def test_contract(name):
    targeted, order = "targeted" in name or "fool" in name, 2 if "l2" in name else np.inf
    order = 1 if "l1" in name else order
    classes, eps = TARGETS if targeted else LABELS, EPS * {np.inf: 1, 2: 4, 1: 16}[order]
    attack = partial(ATTACKS[name], MODEL, chunk_size=2)
    found = jax.device_get(attack(IMAGES, classes, eps=eps))

    distance = np.linalg.norm((found.adversarial - IMAGES).reshape(7, -1), order, axis=1)
    assert (distance <= eps * (1 + 2e-6) + 1e-6).all()
    np.testing.assert_allclose(found.distance, distance, rtol=2e-6, atol=1e-6)
    assert found.adversarial.min() >= 0 and found.adversarial.max() <= 1
    assert found.adversarial[0].tobytes() == IMAGES[0].tobytes()

    fresh = np.asarray(MODEL.apply(found.adversarial)).argmax(1)
    assert found.predictions.tolist() == fresh.tolist()
    assert found.success.tolist() == ((fresh == classes) == targeted).tolist()
    assert found.success.any() and not found.success.all()
    assert not found.nonfinite.any()
    if "8-bit" in name:
        assert np.array_equal(
            np.rint(found.adversarial * 255).astype(np.uint8) / np.float32(255), found.adversarial
        )

    rows = np.array([6, 3, 4, 1, 2, 2, 2])
    others = attack(IMAGES[rows], classes[rows], eps=eps[rows], ids=rows)
    np.testing.assert_allclose(others.adversarial, found.adversarial[rows], atol=1e-5)
    assert others.steps.tolist() == found.steps[rows].tolist()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("scale", [1, 1e-12, 1e6])
def test_a_linear_model_loses_exactly_eps_times_the_dual_norm(norm, dual, scale):
    """Whatever the loss's scale: there the squares underflow, or the probability rounds to 1."""
    weights = scale * random_array(60, 2)
    model = linear_model(SHAPE, 2, weights)
    images = np.full((2, *SHAPE), 0.5, np.float32)
    found = jp.pgd(model, images, [0, 1], eps=0.1, norm=norm, step_size=10, early_exit=False)
    before, after = (np.diff(logits, axis=1)[:, 0] for logits in (model(images), found.logits))
    best = 0.1 * np.linalg.norm(weights[:, 1].astype(float) - weights[:, 0], dual)
    np.testing.assert_allclose(after - before, [best, -best], rtol=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_dlr_with_few_classes(classes):
    found = jp.apgd(linear_model(SHAPE, classes), IMAGES, eps=0.6, loss="dlr", steps=5)
    assert found.success.all() and not found.nonfinite.any()


def test_early_exit_spends_nothing_on_what_is_decided():
    labels = np.where(np.arange(7) == 2, TARGETS, LABELS)
    run = partial(jp.pgd, MODEL, IMAGES, labels, eps=EPS, steps=6, restarts=2, chunk_size=2)
    found = run()
    assert found.steps[2] == 0 and np.array_equal(found.adversarial[2], IMAGES[2])
    assert found.steps[1] == 12 and not found.success[1]
    assert found.steps[5] < 6 and found.success[5]
    assert run(early_exit=False).steps.tolist() == [0] + [12] * 6


def test_waiting_images_take_the_free_slots_without_recompiling(compilations):
    images = np.random.default_rng(1).random((70, *SHAPE), np.float32)
    eps, calls = np.resize(EPS[1:], 70), []
    run = partial(jp.pgd, MODEL, steps=9, restarts=2)
    whole = run(images, eps=eps, chunk_size=64)
    run(images, eps=eps, chunk_size=2)
    compilations.clear()
    queued = run(images, eps=eps, chunk_size=2, progress=lambda *call: calls.append(call))
    run(images, eps=eps / 2, chunk_size=2, steps=4, loss="margin", key=5, early_exit=False)
    assert not compilations
    np.testing.assert_allclose(queued.adversarial, whole.adversarial, atol=1e-4)
    assert queued.steps.tolist() == whole.steps.tolist()
    assert calls == sorted(calls) and calls[-1] == (140, 140) and len(calls) > 4


def test_under_jit_and_grad_it_is_the_same_attack_and_a_constant():
    settings = {"eps": EPS, "steps": 6, "restarts": 2, "early_exit": False}

    def loss(model, images):
        return model.apply(images)[:, 0].sum()

    @jax.jit
    def training_step(model, images, labels, key):
        def attacked(model):
            found = jp.pgd(model, images, labels, key=key, **settings)
            return loss(model, found.adversarial), found

        return jax.grad(attacked, has_aux=True)(model)

    gradient, found = training_step(MODEL, IMAGES, LABELS, jax.random.key(3))
    expected = jp.pgd(MODEL, IMAGES, LABELS, key=3, chunk_size=2, **settings)
    np.testing.assert_allclose(found.adversarial, expected.adversarial, atol=1e-6)
    assert found.success.tolist() == expected.success.tolist()
    np.testing.assert_allclose(
        gradient.weights, jax.grad(loss)(MODEL, found.adversarial).weights, atol=1e-5
    )


def test_averaging_over_noise_sees_through_a_randomised_model():
    direction = np.sign(random_array(60))

    def noisy(x, key):
        score = (x.reshape(len(x), -1) - 0.5) @ (direction + 4 * jax.random.normal(key, (60,)))
        return jnp.stack([score, -score], 1)

    model, images = jp.Classifier(noisy, stochastic=True), np.full((4, *SHAPE), 0.5, np.float32)

    def agreement(samples):
        found = jp.pgd(
            model, images, 1, eps=0.1, steps=1, step_size=1, early_exit=False, noise_samples=samples
        )
        assert found.success.tolist() == (found.success_rate > 0.5).tolist()
        return (np.sign(np.asarray(found.adversarial) - 0.5).reshape(4, -1) == direction).mean()

    assert agreement(1) < 0.75 and agreement(200) > 0.98


def test_the_published_fooling_stalls_where_ours_does_not():
    sure = linear_model(SHAPE, 5, 40 * MODEL.weights)
    unlikely = np.asarray(sure(IMAGES)).argmin(1)
    assert not jp.fool(sure, IMAGES, unlikely, eps=0.4, preset="published").success.any()
    found = jp.fool(sure, IMAGES, unlikely, eps=0.4, quantize=True)
    assert found.success.all() and jax.nn.softmax(found.logits).max(1).min() >= 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "at least 0"),
        ({"eps": float("nan")}, "at least 0"),
        ({"eps": [0.1, 0.2]}, "7 images"),
        ({"norm": "l0"}, "'linf', 'l2', 'l1'"),
        ({"loss": "hinge"}, "'margin'"),
        ({"restarts": 0}, "restarts"),
        ({"steps": 1.5}, "steps"),
        ({"step_size": -1}, "step_size"),
        ({"labels": 5}, "Class 5 in labels is out of range"),
        ({"targeted": True}, "classes to aim at"),
        ({"labels": 1, "targeted": True, "loss": "dlr"}, "own targets"),
        ({"images": IMAGES * 4 - 2}, "already normalised"),
        ({"images": IMAGES * 0.9, "quantize": True}, "8-bit images"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jp.pgd(MODEL, **{"images": IMAGES} | settings)
