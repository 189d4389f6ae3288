import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import jaxperturb as jp
from jaxperturb.attack.placement import cover, disc, draw_placement
from tests.helpers import assert_close, channels_first, channels_last, linear_model
from torch_bridge.validation.parity import pixel_module
from torch_bridge.validation.patches import replay_patch

PATCH = np.random.default_rng(1).random((5, 7, 3), np.float32)
LINEAR = linear_model((20, 24, 3), 4)


@given(top=st.integers(-40, 45), left=st.integers(-40, 45))
def test_a_patch_is_copied_exactly_and_cut_off_at_the_edges(images, top, left):
    corners = np.array([[top, left], [0, 0], [15, 17], [-2, 20], [18, -6]])
    canvas = np.pad(images, ((0, 0), (50, 50), (50, 50), (0, 0)))
    for image, (row, column) in zip(canvas, corners + 50, strict=True):
        image[row : row + 5, column : column + 7] = PATCH
    np.testing.assert_array_equal(jp.apply_patch(images, PATCH, corners), canvas[:, 50:-50, 50:-50])


def test_a_quarter_turn_is_anticlockwise_about_the_centre(images):
    turned = jp.apply_patch(images, PATCH, (6, 8), angle=90)
    assert_close(turned, jp.apply_patch(images, np.rot90(PATCH), (5, 9)), 1e-5)


def test_scaling_is_bilinear_and_keeps_the_corner(images):
    scaled = np.asarray(jp.apply_patch(images, PATCH, (3, 4), scale=2))
    large = F.interpolate(channels_first(PATCH)[None], scale_factor=2, mode="bilinear")[0]
    assert_close(scaled[0, 4:12, 5:17], channels_last(large)[1:-1, 1:-1])
    np.testing.assert_array_equal(scaled[:, :2], images[:, :2])


def test_the_gradient_reaches_only_what_the_mask_shows(images):
    mask = disc((5, 7))
    gradient = jax.grad(lambda p: jp.apply_patch(images, p, (2, 2), mask=mask).sum())(PATCH.round())
    assert_close(gradient, np.broadcast_to(5 * np.asarray(mask)[..., None], PATCH.shape))
    assert mask[0, 0] == 0 and mask[2, 0] == mask[0, 3] == 1


@pytest.mark.parametrize("moves", [(None, None), (180.0, (0.8, 1.3))])
def test_random_places_reach_every_edge_and_stay_inside(moves):
    mask, keys = np.ones((8, 6), np.float32), jax.random.split(jax.random.key(0), 300)

    @jax.jit
    @jax.vmap
    def covered(key):
        place = draw_placement(key, mask, (20, 24), *moves)
        return cover(mask, place, (20, 24)), 1.0 if place.scale is None else place.scale

    covers, scales = jax.device_get(covered(keys))
    np.testing.assert_allclose(covers.sum((1, 2)), 48 * scales**2, rtol=0.04)
    most = covers.max(0)
    assert min(edge.max() for edge in (most[0], most[-1], most[:, 0], most[:, -1])) > 0.5


@pytest.mark.float32
def test_training_follows_the_reference(model, module, images):
    pixels = pixel_module(module, model)
    ours, theirs = replay_patch(model, pixels, images, steps=6, smoothness=0.5)
    assert_close(ours["loss"], theirs["loss"], 1e-4)
    assert_close(ours["patch"], theirs["patch"], 2e-3)


def test_a_patch_for_one_place_finds_the_best_pixels_of_a_linear_model(images):
    weights = np.random.default_rng(0).choice([-0.01, 0.01], (20, 24, 3)).astype(np.float32)
    model = linear_model((20, 24, 3), 2, np.stack([0 * weights.ravel(), weights.ravel()], 1))
    corners, targets = [(0, 0), (16, 19), (3, 7)], [1, 1, 0]
    patch = jp.train_patch(model, images[:3], targets, size=(4, 5), corners=corners, steps=12)
    for pixels, (top, left), target in zip(patch.pixels, corners, targets, strict=True):
        np.testing.assert_array_equal(
            pixels, (weights[top : top + 4, left : left + 5] > 0) == target
        )


def test_a_universal_patch_works_on_unseen_images_and_survives_its_file(model, images, tmp_path):
    target, unseen = 3, np.random.default_rng(5).random((12, 20, 24, 3), np.float32)
    patch = jp.train_patch(model, images, target, size=14, shape="round", steps=40)
    jp.save_patch(patch, tmp_path / "patch.png")
    loaded = jp.load_patch(tmp_path / "patch.png")
    for field in ("pixels", "mask", "target"):
        np.testing.assert_array_equal(getattr(loaded, field), getattr(patch, field))

    trial = jp.try_patch(model, unseen, loaded)
    odds = [jax.nn.log_softmax(logits)[:, target] for logits in (model(unseen), trial.logits)]
    assert (odds[1] > odds[0]).all() and (odds[1] - odds[0]).mean() > 0.8
    np.testing.assert_array_equal(trial.success, model(trial.patched).argmax(1) == target)
    assert_close(trial.patched, jp.apply_patch(unseen, patch, trial.box[:, :2]), 0.6 / 255)
    alone = jp.try_patch(model, unseen[4:5], loaded, ids=[4])
    np.testing.assert_array_equal(alone.box[0], trial.box[4])


def test_smoothness_smooths_and_new_settings_do_not_compile(images, compilations):
    options = {"size": 8, "steps": 30, "lr": 0.1}
    rough = jp.train_patch(LINEAR, images, [0, 1], **options)
    compilations.clear()
    smooth = jp.train_patch(LINEAR, images, [2, 1], smoothness=1e4, **options | {"steps": 31})
    assert not compilations
    variation = [
        torch.tensor(np.asarray(p.pixels)).diff(dim=1).abs().mean() for p in (rough, smooth)
    ]
    assert rough.pixels.shape == (2, 8, 8, 3) and variation[1] < variation[0] / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 21}, "size is a whole number from 1 to 20"),
        ({"shape": "star"}, "shape is one of"),
        ({"size": 10, "scales": (1, 3)}, "largest scale"),
        ({"size": 4, "corners": (20, 0)}, "outside the image"),
        ({"corners": [(0, 0)] * 2}, "corners has shape"),
        ({"target": 4}, "out of range"),
        ({"target": None}, "needs a target"),
    ],
)
def test_bad_settings_are_named(images, options, message):
    with pytest.raises(ValueError, match=message):
        jp.train_patch(LINEAR, images, **{"target": 0} | options)
