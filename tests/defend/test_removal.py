import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.camera import as_jpeg, through_lens
from benchmarks.patch_defence import overlap
from jaxperturb.attack.placement import disc
from jaxperturb.defend.boxes import box_masks
from jaxperturb.defend.locate import locate
from jaxperturb.defend.round_seam import best_circle
from jaxperturb.defend.seams import Seams, best_rectangle
from jaxperturb.io.images import sample_images
from jaxperturb.ops.filters import blur
from tests.helpers import assert_close, channels_first, random_array
from torch_bridge import reference
from torch_bridge.reference import Normalized
from torch_bridge.validation.patches import with_noise_patch

CORNERS = np.array([[0, 0], [48, 72], [20, 72], [30, 41]])
BOXES = np.hstack([CORNERS, CORNERS + 24])
NOISE = np.random.default_rng(0).integers(0, 2, (24, 24, 3)).astype(np.float32)
FLAT = np.broadcast_to(np.float32([0.7, 0.3, 0.7]), NOISE.shape)


@pytest.mark.parametrize("patch", [NOISE, FLAT], ids=["rough", "smooth"])
@pytest.mark.slow
def test_a_square_is_boxed_to_the_pixel_and_only_it_is_filled(gullible, scenes, patch):
    patched = np.asarray(jp.apply_patch(scenes, patch, CORNERS))
    defence = jp.remove_patch(gullible, patched)
    assert defence.found.all() and (defence.input_logits.argmax(1) == 1).all()
    assert np.abs(defence.box - BOXES).max() <= 1
    outside = ~box_masks(np.asarray(defence.box), patched.shape[1:], np)
    np.testing.assert_array_equal(defence.restored[outside], patched[outside])
    assert (defence.predictions == 0).all()
    assert_close(defence.logits, gullible(defence.restored))


@pytest.mark.parametrize(
    "options", [{"mask": disc((24, 24))}, {"angle": 30}], ids=["round", "turned"]
)
def test_other_shapes_count_by_their_bounding_box(gullible, scenes, options):
    patched = np.asarray(jp.apply_patch(scenes, NOISE, (20, 30), **options))
    half = 12 if "mask" in options else 12 * (np.cos(np.pi / 6) + np.sin(np.pi / 6))
    true = np.array([[32 - half, 42 - half, 32 + half, 42 + half]] * 4)
    assert overlap(np.asarray(jp.remove_patch(gullible, patched).box), true).min() > 0.75


THREE = np.array([[2, 4, 26, 28], [44, 30, 68, 54], [10, 66, 34, 90]])


def _with_patches(scenes, patches):
    images = scenes.copy()
    for patch, (top, left, bottom, right) in zip(patches, THREE, strict=False):
        images[:, top:bottom, left:right] = patch
    return images


def test_patches_that_hide_each_others_effect_are_all_removed(gullible, scenes):
    harmless = NOISE * np.float32([0.3, 1, 0.3])
    images = np.concatenate(
        [
            _with_patches(scenes[:2], [NOISE, NOISE, harmless]),
            _with_patches(scenes[2:], [NOISE]),
        ]
    )
    defence = jp.remove_patch(gullible, images)
    assert [len(one.patch_boxes()) for one in defence] == [3, 3, 1, 1]
    for one in defence[:2]:
        boxes = one.patch_boxes()
        assert overlap(boxes[boxes[:, 1].argsort()], THREE).min() > 0.7
    outside = ~box_masks(np.asarray(defence.boxes), images.shape[1:], np).any(1)
    np.testing.assert_array_equal(defence.restored[outside], images[outside])
    assert (defence.predictions == 0).all()
    assert_close(defence.logits, gullible(defence.restored))
    assert "3 patches" in defence[0].plot().axes[1].get_title()


def test_a_smooth_round_patch_is_boxed_by_its_seam(gullible, scenes):
    patched = jp.apply_patch(scenes, FLAT, CORNERS, mask=disc((24, 24)))
    defence = jp.remove_patch(gullible, patched)
    assert defence.found.all() and np.abs(defence.box - BOXES).max() <= 1


@pytest.mark.parametrize(("diameter", "top", "left"), [(15, 40, 50), (30, 20, 41), (47, 33, 22)])
def test_the_search_for_a_circle_has_the_outline_of_a_round_patch(diameter, top, left):
    inside = np.zeros((96, 100), np.float32)
    inside[top : top + diameter, left : left + diameter] = disc((diameter, diameter))
    down, right = (np.diff(inside, axis=axis, prepend=0, append=0) for axis in (0, 1))
    seams = Seams(*(np.float32(rise > 0) for rise in (down, -down, right, -right)))
    box, score = jax.jit(best_circle)(seams, (48, 48))
    assert box.tolist() == [top, left, top + diameter, left + diameter]
    assert float(score) == pytest.approx(np.sqrt(np.pi * diameter))


def test_a_faint_patch_counts_only_in_a_blurred_photograph():
    blotches = np.random.default_rng(0).random((8, 8, 3)).repeat(8, 0).repeat(8, 1)
    scene = sample_images((192, 192, 3), 2)[1:]
    patched = np.asarray(jp.apply_patch(scene, np.float32(0.3 + 0.4 * blotches), (64, 64)))
    (blurred,) = through_lens(patched, blurs=(1.2, 1.2)) / np.float32(255)
    # The same patch, in surroundings that grain has made sharp.
    grainy = (blurred + 0.02 * random_array(192, 192, 1)).clip(0, 1)
    grainy[56:136, 56:136] = blurred[56:136, 56:136]
    evidence = np.pad(np.ones((2, 2), np.float32), 2)
    found, missed = (jax.jit(locate)(image, evidence) for image in (blurred, grainy))
    assert found.score >= 1 > missed.score
    assert overlap(found.box[None], np.array([[64, 64, 128, 128]])) > 0.6


def test_a_patch_is_still_found_after_jpeg(gullible, scenes):
    blotches = np.random.default_rng(0).integers(0, 2, (8, 8, 3)).repeat(3, 0).repeat(3, 1)
    lossy = as_jpeg(np.asarray(jp.apply_patch(scenes, np.float32(blotches), CORNERS)), 75)
    assert overlap(np.asarray(jp.remove_patch(gullible, lossy).box), BOXES).min() > 0.6


def test_clean_flat_and_harmless_images_come_back_bit_for_bit(gullible, scenes):
    green = jp.apply_patch(scenes[:1], NOISE * np.float32([0.3, 1, 0.3]), (8, 8))[0]
    images = np.stack([scenes[0], np.zeros_like(green), np.full_like(green, 0.5), green])
    defence = jp.remove_patch(gullible, images)
    assert not defence.found.any() and not defence.box.any() and not defence.score.any()
    np.testing.assert_array_equal(defence.restored, images)


def test_the_threshold_decides_without_compiling(gullible, scenes, compilations):
    patched = jp.apply_patch(scenes, NOISE, CORNERS)
    scores = np.asarray(jp.remove_patch(gullible, patched).score)
    compilations.clear()
    middle = float(np.median(scores))
    found = np.asarray(jp.remove_patch(gullible, patched, threshold=middle).found)
    assert not compilations and found.sum() == 2
    np.testing.assert_array_equal(found, scores >= middle)


def test_the_search_for_a_rectangle_is_exact():
    top, bottom, left, right = (random_array(11, 11, seed=s) for s in range(4))
    seams = Seams(top[:, :10], bottom[:, :10], left[:10], right[:10])
    sums = {
        (t, lf, b, r): top[t, lf:r].sum()
        + bottom[b, lf:r].sum()
        + (left[t:b, lf] + right[t:b, r]).sum()
        for t in range(2, 6)
        for lf in range(1, 5)
        for b in range(6, 10)
        for r in range(5, 9)
    }
    box, score = jax.jit(best_rectangle)(seams, (5, 4))
    t, lf, b, r = best = max(sums, key=sums.get)
    assert tuple(box.tolist()) == best
    assert_close(score, sums[best] / np.sqrt(2 * (b - t + r - lf)))


@pytest.mark.slow
def test_the_defended_model_has_the_defences_logits_and_the_fills_gradient(gullible, scenes):
    images = np.concatenate([jp.apply_patch(scenes[:2], NOISE, CORNERS[:2]), scenes[2:]])
    defence, model = jp.remove_patch(gullible, images), jp.defended(gullible)
    weights = random_array(*images.shape)

    @jax.jit
    def gradients(images):
        holes = box_masks(defence.box, images.shape[1:])
        through = jax.grad(lambda x: (jp.remove_patch(gullible, x).restored * weights).sum())
        return through(images), jax.grad(lambda x: (jp.fill_holes(x, holes) * weights).sum())(
            images
        )

    assert_close(model(images), defence.logits)
    assert_close(*gradients(images))


@pytest.mark.slow
def test_stealth_lowers_the_score_that_the_defence_gives_a_patch(gullible, scenes):
    def score(stealth):
        patch = jp.train_patch(jp.defended(gullible), scenes, 1, size=24, steps=40, stealth=stealth)
        return jp.remove_patch(gullible, jp.apply_patch(scenes, patch, CORNERS)).score

    bold, hidden = score(0), score(30)
    assert (bold >= 1).all() and hidden.mean() < 0.8 * bold.mean()


@pytest.mark.optimised
@pytest.mark.slow
def test_the_published_boxes_are_opencvs_on_resnet18(resnet18, resnet18_source, photographs):
    clean = jp.load_images(photographs[:4], resnet18)
    images = np.concatenate([clean, with_noise_patch(clean)])
    module = Normalized(resnet18_source.module, resnet18.mean, resnet18.std)
    expected = reference.locate_patch(module, channels_first(images), layer=module.module.layer4)
    np.testing.assert_array_equal(jp.locate_patch(resnet18, images, preset="published"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threshold": -1}, "threshold"), ({"preset": "x"}, "preset"), ({"layer": "x"}, "no layer")],
)
def test_bad_settings_are_named(gullible, scenes, options, message):
    with pytest.raises(ValueError, match=message):
        jp.remove_patch(gullible, scenes, **options)


def _roughest(x):
    """Class 1 where some 3 × 3 window is rougher than any in a photograph."""
    steps = jnp.abs(jnp.diff(x, axis=1))[:, :, 1:] + jnp.abs(jnp.diff(x, axis=2))[:, 1:]
    rough = jax.nn.relu(jax.vmap(lambda own: blur(own, np.ones(5)))(steps) - 0.7)
    return 1000 * rough.mean((1, 2, 3))[:, None] - 0.1


@pytest.mark.parametrize(("side", "channels"), [(28, 1), (32, 3), (48, 1), (160, 3)])
@pytest.mark.slow
def test_a_patch_of_the_usual_fraction_is_boxed_at_any_size(side, channels):
    clean, size = sample_images((side, side, channels), 4), round(side * 66 / 224)
    patch = np.random.default_rng(0).integers(0, 2, (size, size, channels)).astype(np.float32)
    corners = np.array([[0, 0], [2, side - size], [side // 2, 3], [side // 3, side // 2]])
    images = np.concatenate([jp.apply_patch(clean, patch, corners), clean])
    defence = jp.remove_patch(jp.Classifier(_roughest), images)
    assert defence.found.tolist() == [True] * 4 + [False] * 4
    assert overlap(np.asarray(defence.box[:4]), np.hstack([corners, corners + size])).min() > 0.6


def test_the_strokes_of_digits_are_no_patches(shared, mnist):
    model = tb.load(shared / "golden/gabor_lenet_mnist.pth.tar")
    assert jp.remove_patch(model, mnist.images[:200]).found.mean() <= 0.02
