"""Momentum, input diversity, and the verdicts of other models."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.ops.filters import shrink_and_pad
from tests.helpers import assert_close, channels_first, channels_last, linear_model, random_array


@pytest.mark.float32
def test_momentum_is_torchattacks_mi_fgsm(module, images):
    from torchattacks import MIFGSM

    pixels = channels_first(images)
    labels = module(pixels).argmax(1)
    expected = channels_last(MIFGSM(module, 0.1, 0.02, 8, decay=0.9)(pixels, labels))
    settings = {"steps": 8, "step_size": 0.02, "random_start": False, "early_exit": False}
    model = tb.convert(module, images.shape[1:])
    found, plain = (jp.pgd(model, images, eps=0.1, momentum=m, **settings) for m in (0.9, None))
    assert np.isclose(found.adversarial, expected, atol=1e-6).mean() > 0.995
    assert np.isclose(plain.adversarial, expected, atol=1e-6).mean() < 0.98


def test_shrinking_is_pytorchs_bilinear_at_every_size_and_place():
    image = np.random.default_rng(0).uniform(0.1, 1, (20, 20, 2)).astype(np.float32)
    keys, seen = jax.random.split(jax.random.key(0), 150), set()
    for found in np.asarray(jax.vmap(shrink_and_pad, (None, 0, None))(image, keys, 0.9)):
        rows, columns = (np.flatnonzero(found.any((axis, 2))) for axis in (1, 0))
        expected = functional.interpolate(channels_first(image[None]), len(rows), mode="bilinear")
        assert_close(found[np.ix_(rows, columns)], channels_last(expected)[0])
        seen.add((len(rows), rows[0], columns[0]))
    assert len(seen) == 3 * 3 + 2 * 2  # sides of 18 and 19, at each of their places


def test_diversity_changes_the_steps_and_not_what_is_returned():
    """The model reads one pixel, so only a shrunken copy has a gradient anywhere else."""
    model = jp.Classifier(lambda x: x[:, 5, 5] * np.float32([[2, 1]]), input_shape=(20, 20, 2))
    images = np.full((1, 20, 20, 2), 0.5, np.float32)
    settings = {"eps": 0.1, "steps": 20, "random_start": False, "early_exit": False}
    changed = [
        (jp.pgd(model, images, diversity=chance, **settings).adversarial != images).any(3).sum()
        for chance in (0, 1)
    ]
    assert changed[0] == 1 and 4 <= changed[1] <= 16


def test_a_judge_counts_only_the_images_that_it_had_right():
    weights = random_array(60, 2)
    model, images = linear_model((5, 4, 3), 2, weights), random_array(30, 5, 4, 3).clip(0, 1)
    labels = np.asarray(model(images)).argmax(1)
    adversarial = jp.pgd(model, images, eps=0.1, early_exit=False).adversarial
    other = weights + 0.7 * random_array(60, 2, seed=1)
    before, after = ((np.reshape(x, (30, -1)) - 0.5) @ other for x in (images, adversarial))
    found = jp.transfer(linear_model((5, 4, 3), 2, other), images, adversarial, labels)
    is_right = before.argmax(1) == labels
    assert found.already.tolist() == (~is_right).tolist() and not is_right.all()
    assert 0 < found.rate == (after.argmax(1) != labels)[is_right].mean() < 1


def test_a_judge_of_another_size_gets_resized_images(images):
    judge = jp.Classifier(lambda x: x[:, 2, 3], input_shape=(10, 12, 3))
    small = functional.interpolate(
        channels_first(images), (10, 12), mode="bilinear", antialias=True
    )
    found = jp.transfer(judge, images, images, 0)
    assert found.predictions.tolist() == torch.argmax(small[:, :, 2, 3], 1).tolist()
