"""The defaults away from 224 pixels, and where there is nothing to show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.explain.controls import centre_maps
from jaxperturb.explain.explanation import Empty
from tests.helpers import assert_close

MASKS = [jp.meaningful_perturbation, jp.pixel_mask, jp.extremal_perturbation]


def _constant(x):
    return jnp.array([[2.0, 0, -5]]) + 0 * x.sum((1, 2, 3))[:, None]


@pytest.fixture(scope="module")
def digits(shared, mnist):
    model = tb.load(shared / "golden/gabor_lenet_mnist.pth.tar")
    images, labels = mnist.images[5000:5016] / np.float32(255), mnist.labels[5000:5016]
    centre = centre_maps((28, 28), len(images))
    return model, images, labels, jp.score_maps(model, images, centre, labels, steps=8)


@pytest.mark.optimised
@pytest.mark.parametrize("explain", [jp.grad_cam, *MASKS])
@pytest.mark.slow
def test_the_defaults_lie_on_a_digits_strokes_and_beat_the_centre(digits, explain):
    model, images, labels, centre = digits
    found = explain(model, images, labels)
    scores = jp.score_maps(model, images, found, steps=8)
    assert scores.insertion.mean() > centre.insertion.mean()
    assert scores.deletion.mean() < centre.deletion.mean()
    ink = (found.saliency * images[..., 0]).sum() / found.saliency.sum()
    assert ink > 2 * images.mean() and not found.empty.any()


@pytest.mark.parametrize("explain", MASKS)
@pytest.mark.slow
def test_a_model_that_ignores_its_input_gets_an_empty_map_that_says_why(explain):
    images = np.random.default_rng(0).random((2, 14, 18, 1), np.float32)
    found = explain(jp.Classifier(_constant), images, [0, 2])
    assert not found.saliency.any()
    assert found.empty.tolist() == [Empty.FILL_IS_AS_GOOD, Empty.NO_REGION]
    assert "replaced by the fill" in found.notes[0] and "same everywhere" in found.notes[1]


@pytest.mark.parametrize("spacing", [1, 3])
@pytest.mark.slow
def test_extremal_masks_prefer_no_place(spacing):
    image, model = np.full((1, 18, 24, 1), 0.5, np.float32), jp.Classifier(_constant)
    options = {"area": 0.1, "spacing": spacing, "mask_sigma": 3.0 * spacing}
    even, published = (
        np.asarray(jp.extremal_perturbation(model, image, border=border, **options).mask[0])
        for border in ("even", "published")
    )
    assert np.ptp(even) < 0.01 < np.ptp(published)


def _spot(x):
    """Class 1 is a bright spot, which a blur keeps: it is the mean of the brightest quarter."""
    quarters = x.reshape(len(x), 2, x.shape[1] // 2, 2, -1).mean((2, 4))
    return 100 * quarters.max((1, 2))[:, None] - 3


@pytest.mark.parametrize("side", [28, pytest.param(512, marks=pytest.mark.slow)])
@pytest.mark.parametrize("explain", MASKS)
@pytest.mark.slow
def test_the_default_fill_removes_evidence_that_a_blur_keeps(explain, side):
    image, spot = np.zeros((1, side, side, 1), np.float32), slice(5 * side // 8, 7 * side // 8)
    image[:, spot, spot] = 0.5
    saliency = np.asarray(explain(jp.Classifier(_spot), image).saliency[0])
    assert saliency[spot, spot].mean() > 0.2 + 3 * saliency[: side // 2].mean()


@pytest.mark.parametrize(
    ("side", "gap", "hit"), [(28, 1, 1), (28, 3, 0), (448, 29, 1), (448, 31, 0)]
)
@pytest.mark.slow
def test_the_pointing_games_tolerance_follows_the_size(side, gap, hit):
    image, maps = np.zeros((1, side, side, 1), np.float32), np.zeros((1, side, side))
    maps[0, 0, 9 + gap] = 1
    scores = jp.score_maps(jp.Classifier(_spot), image, maps, boxes=[[0, 0, 10, 10]], steps=1)
    assert scores.pointing.tolist() == [hit]


def test_both_games_add_up(model, images):
    start = np.random.default_rng(0).random(images.shape[1:3], np.float32)

    def distortion(game, mask):
        method = jp.PixelMask(game=game, obfuscation="zeros", objective="log")
        return jax.jit(lambda: method.step(model, method.init(model, images[0], mask_init=mask)))()[
            1
        ]["distortion"]

    both = distortion("preservation", start) + distortion("deletion", 1 - start)
    assert_close(distortion("both", start), both)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_mask_tells_two_classes_in_one_photograph_apart(resnet18, photographs):
    """The third and fourth photographs show a Shetland sheepdog and a soup bowl."""
    dog, soup = jp.load_images(photographs[2:4], resnet18)[:, :, 56:168]
    image = np.hstack([dog, soup])[None].repeat(2, 0)
    saliency = jp.meaningful_perturbation(resnet18, image, [230, 809], steps=20).saliency
    on_the_left = saliency[..., :112].sum((1, 2)) / saliency.sum((1, 2))
    assert on_the_left[0] > 0.8 and on_the_left[1] < 0.2
