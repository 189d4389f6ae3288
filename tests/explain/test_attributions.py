"""The standard baselines, against Captum, pytorch-grad-cam, SciPy and the maths."""

import copy

import jax
import numpy as np
import pytest
import torch
from scipy import ndimage

import jaxperturb as jp
from jaxperturb.explain.rise import enlarged_mask
from tests.helpers import assert_close, channels_first, channels_last, linear_model, random_array
from torch_bridge.reference import Normalized

pytestmark = pytest.mark.float32
TARGETS = [1, 7]


@pytest.fixture(scope="module")
def captum():
    return pytest.importorskip("captum.attr")


@pytest.fixture(scope="module")
def normalised(model, images):
    return channels_first((images[:2] - np.float32(model.mean)) / np.float32(model.std))


def test_integrated_gradients_equal_captums_and_sum_to_the_change(
    captum, module, model, images, normalised
):
    theirs, gap = captum.IntegratedGradients(module).attribute(
        normalised, target=TARGETS, return_convergence_delta=True
    )
    ours = jp.integrated_gradients(model, images[:2], TARGETS)
    assert_close(ours.attribution, channels_last(theirs), 1e-4)
    change = (module(normalised) - module(0 * normalised))[[0, 1], TARGETS].numpy()
    assert_close(np.sum(ours.attribution, (1, 2, 3)), change, 1e-4)

    _, gap = captum.IntegratedGradients(module).attribute(
        normalised, target=TARGETS, n_steps=2, return_convergence_delta=True
    )
    assert_close(jp.integrated_gradients(model, images[:2], TARGETS, steps=2).gap, gap, 1e-2)


@pytest.mark.parametrize("window, stride", [(7, 4), (20, 3)])
def test_occlusion_equals_captums(captum, module, model, images, normalised, window, stride):
    theirs = captum.Occlusion(module).attribute(
        normalised, (3, window, window), (3, stride, stride), target=TARGETS
    )
    ours = jp.occlusion(model, images[:2], TARGETS, window=window, stride=stride)
    assert_close(ours.attribution, channels_last(theirs)[..., :1], 2e-4)


@pytest.mark.slow
def test_smooth_grad_equals_captums_up_to_its_draws(captum, module, model, images):
    on_pixels, pixels = Normalized(module, model.mean, model.std), channels_first(images[:1])
    saliency = captum.Saliency(on_pixels)
    plain = channels_last(saliency.attribute(pixels.requires_grad_(), 1, abs=False))
    assert_close(jp.smooth_grad(model, images[:1], 1, sigma=0).attribution, plain)
    kinds = {"mean": "smoothgrad", "square": "smoothgrad_sq", "variance": "vargrad"}
    for statistic, kind in kinds.items():
        theirs = captum.NoiseTunnel(saliency).attribute(
            pixels, kind, 2000, stdevs=0.3, target=1, abs=False
        )
        ours = jp.smooth_grad(
            model, images[:1], 1, noise_samples=2000, sigma=0.3, statistic=statistic
        )
        error = np.linalg.norm(ours.attribution - channels_last(theirs)) / theirs.norm()
        assert error < 0.06


def test_rise_masks_are_enlarged_with_mirrored_borders():
    grid = random_array(4, 4)
    enlarged = ndimage.zoom(grid, (25 / 4, 30 / 4), order=1, mode="mirror", grid_mode=True)
    for top, left in (0, 5), (4, 0):
        mask = enlarged_mask(grid, np.array([top, left]), (20, 22))
        assert_close(mask, enlarged[top : top + 20, left : left + 22])


def test_rise_gives_the_mean_value_given_that_a_pixel_shows():
    """The value is one pixel p, so the map is E[M(p)·M] / E[M], over every offset."""
    weights = np.zeros((12 * 12, 1), np.float32)
    weights[3 * 12 + 8] = 1
    model = linear_model((12, 12, 1), 1, weights).with_task("regression")
    cells = np.eye(9).reshape(9, 3, 3)
    basis = ndimage.zoom(cells, (1, 16 / 3, 16 / 3), order=1, mode="mirror", grid_mode=True)
    crops = [basis[:, y : y + 12, x : x + 12] for y in range(4) for x in range(4)]
    overlap = np.mean([np.tensordot(crop[:, 3, 8], crop, 1) for crop in crops], 0)
    expected = 0.3 + 0.7 * overlap - 0.5
    for preset in "default", "published":
        found = jp.rise(
            model, np.ones((1, 12, 12, 1)), preset=preset, masks=4000, cells=3, keep=0.3
        )
        np.testing.assert_allclose(found.attribution[0, ..., 0], expected, atol=0.02)


@pytest.mark.parametrize(
    "variant, name",
    [("grad-cam++", "GradCAMPlusPlus"), ("hires-cam", "HiResCAM"), ("layer-cam", "LayerCAM")],
)
def test_cam_variants_equal_pytorch_grad_cams(module, model, images, normalised, variant, name):
    peer = pytest.importorskip("pytorch_grad_cam")
    trainable = copy.deepcopy(module).requires_grad_()
    targets = [lambda logits, index=index: logits[index] for index in TARGETS]
    theirs = getattr(peer, name)(trainable, [trainable[1]])(normalised, targets)
    ours = jp.grad_cam(model, images[:2], TARGETS, layer="1", variant=variant)
    assert theirs.max() > 0.99
    assert_close(ours.saliency, theirs, 1e-3)


def test_a_baseline_is_a_colour_or_an_image():
    model, images = linear_model((4, 4, 3), 3), np.full((2, 4, 4, 3), 0.75, np.float32)
    slopes = np.asarray(model.weights)[:, 2].reshape(4, 4, 3)
    each = np.random.default_rng(0).random(images.shape, np.float32)
    for given, pixels in [([0, 0.5, 1],) * 2, (each, each), (np.uint8(51), 0.2), (each[0],) * 2]:
        found = jp.integrated_gradients(model, images, 2, baseline=given, steps=1)
        assert_close(found.attribution, (images - pixels) * slopes)
    for given, message in [(-1, r"\[0, 1\]"), (torch.zeros(3, 4, 4), "shape"), ("grey", "black")]:
        with pytest.raises(ValueError, match=message):
            jp.occlusion(model, images, baseline=given)
    with pytest.raises(ValueError, match="would leave gaps"):
        jp.occlusion(model, images, window=2, stride=3)
    with pytest.raises(ValueError, match="does not fit"):
        jp.occlusion(model, images, window=5)


def test_saliency_keeps_the_order_of_the_sizes_and_nan_is_refused(model, images):
    found = jp.integrated_gradients(model, images[:2], TARGETS)[0]
    order = np.argsort(np.abs(found.attribution).sum(2), None)
    assert np.diff(np.ravel(found.saliency)[order]).min() > -1e-6
    rooted = jp.Classifier(lambda x: jax.numpy.sqrt(x).mean((1, 2)), input_shape=(20, 24, 3))
    with pytest.raises(ValueError, match="NaN or infinite for image 0"):
        jp.smooth_grad(rooted, images[:1])
