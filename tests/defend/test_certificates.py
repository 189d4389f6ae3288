from itertools import combinations_with_replacement, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jaxperturb as jp
from jaxperturb.defend.boxes import box_masks
from jaxperturb.defend.mask_set import mask_intervals, mask_set
from jaxperturb.ops.backend import default_device, is_gpu
from tests.helpers import assert_close, channels_first, linear_model, random_array
from torch_bridge import reference


@pytest.mark.parametrize(
    ("patch", "side", "starts"),
    [
        (23, 56, [0, 34, 68, 102, 136, 168]),
        (32, 64, [0, 33, 66, 99, 132, 160]),
        (39, 69, [0, 31, 62, 93, 124, 155]),
        (66, 92, [0, 27, 54, 81, 108, 132]),
    ],
)
def test_the_masks_are_the_papers(patch, side, starts):
    expected = [[[top, left, top + side, left + side]] for top, left in product(starts, starts)]
    assert mask_set((224, 224, 3), (patch, patch), 6, 1).tolist() == expected


def test_along_an_axis_some_mask_hides_every_place():
    for length, count in product(range(1, 41), range(1, 9)):
        for patch in range(1, length + 1):
            masks = mask_intervals(length, patch, count)
            assert len(masks) <= count and masks[0][0] == 0 and masks[-1][1] == length
            for place in range(length - patch + 1):
                assert any(start <= place and place + patch <= end for start, end in masks)


@given(st.data(), st.integers(1, 300), st.integers(1, 300), st.integers(1, 4), st.integers(1, 2))
def test_some_mask_hides_all_patches_at_once(data, height, width, masks, patches):
    bound = data.draw(st.tuples(st.integers(1, height), st.integers(1, width)))
    hidden = box_masks(mask_set((height, width, 1), bound, masks, patches), (height, width), np)
    shown = ~hidden.any(1)
    room = np.subtract((height, width), bound) + 1
    for corners in np.random.default_rng(0).integers(0, room, (20, patches, 2)):
        covered = box_masks(np.hstack([corners, np.add(corners, [bound])]), (height, width), np)
        assert not (shown & covered.any(0)[None]).any((1, 2)).all()


# The toy has 6 × 6 images, patches of 2 × 2 and four masks, each of which hides one corner.
ENTRIES = list(combinations_with_replacement(range(4), 2))
ENTRY_OF_CORNERS = np.zeros(16, int)
ENTRY_OF_CORNERS[[(1 << first) | (1 << second) for first, second in ENTRIES]] = range(10)
TOY = {"size": 2, "masks": 2}


def _obedient(x):
    """Each pixel spells a class for each entry in base 3. If a patch shows, its pixels count."""
    x = x[..., 0]
    corners = (x[:, ::5, ::5] == 0).reshape(-1, 4) @ np.array([1, 2, 4, 8])
    code = jnp.round(x.max((1, 2)) * 2**17).astype(int) % 2**16 - 1
    answer = code // 3 ** jnp.asarray(ENTRY_OF_CORNERS)[corners] % 3
    return jax.nn.one_hot(answer, 3) * (2.0 + corners[:, None] % 3)


def _spelled(tables, *, is_patch=False):
    return np.float32((np.asarray(tables) @ 3 ** np.arange(10) + 1 + is_patch * 2**16) / 2**17)


def _toy_images(tables):
    return np.tile(_spelled(tables).reshape(-1, 1, 1, 1), (1, 6, 6, 1))


def _every_attack(clean):
    """The image with a patch at each place, for every choice of answers where the patch shows."""
    masks, attacked = mask_set((6, 6, 1), (2, 2), 2, 1)[:, 0], []
    for top, left in product(range(5), repeat=2):
        hides = (masks[:, :2] <= [[top, left]]).all(1) & (
            masks[:, 2:] >= [[top + 2, left + 2]]
        ).all(1)
        choices = [[0] if hides[list(entry)].any() else range(3) for entry in ENTRIES]
        patches = _spelled(list(product(*choices)), is_patch=True)
        images = np.repeat(clean[None], len(patches), 0)
        images[:, top : top + 2, left : left + 2] = patches.reshape(-1, 1, 1, 1)
        attacked.append(images)
    return np.concatenate(attacked)


def test_brute_force_turns_exactly_the_images_without_a_certificate():
    model = jp.Classifier(_obedient, input_shape=(6, 6, 1))
    # The first image is right under all masks, and each other is wrong in one entry.
    images = _toy_images(np.eye(11, 10, -1, int))
    defend = jax.jit(jp.DoubleMasking(**TOY)(model).apply)
    can_be_turned = [bool(defend(_every_attack(image)).argmax(1).any()) for image in images]
    certificate = jp.certify_patch(model, images, 0, **TOY)
    assert can_be_turned == [False] + [True] * 10
    assert certificate.certified.tolist() == [True] + [False] * 10
    boxes = mask_set((6, 6, 1), (2, 2), 2, 1)[:, 0]
    np.testing.assert_array_equal(certificate.failed_masks[1:], boxes[ENTRIES])


def test_both_loops_answer_as_the_whole_table_does():
    model = jp.Classifier(_obedient, input_shape=(6, 6, 1))
    entries = np.random.default_rng(0).choice(3, (600, 10), p=[0.6, 0.3, 0.1])
    tables = np.zeros((600, 4, 4), int)
    first, second = np.transpose(ENTRIES)
    tables[:, first, second] = tables[:, second, first] = entries
    expected = [reference.double_masking(table) for table in torch.tensor(tables)]
    images = _toy_images(entries)
    certificate = jp.certify_patch(model, images, 0, **TOY)
    assert certificate.predictions.tolist() == expected
    assert certificate.certified.tolist() == (entries == 0).all(1).tolist()
    assert_close(jp.DoubleMasking(**TOY)(model)(images), certificate.logits)


@pytest.fixture(scope="module")
def blotches():
    """Images of a few large cells, so that a mask often changes the class."""
    return np.random.default_rng(0).random((40, 2, 3, 3), np.float32).repeat(10, 1).repeat(8, 2)


def test_a_converted_model_gets_pytorchs_certificates_from_fewer_passes(model, module, blotches):
    normalized = reference.Normalized(module, model.mean, model.std)
    tables = reference.mask_table(
        normalized, channels_first(blotches), torch.tensor(model.mean), size=4, masks=4, batch=512
    )
    labels = normalized(channels_first(blotches)).argmax(1)
    expected = (tables == labels[:, None, None]).flatten(1).all(1).numpy()
    calls = []
    found = jp.certify_patch(
        model, blotches, labels, size=4, masks=4, progress=lambda done, _: calls.append(done)
    )
    assert 5 < expected.sum() < 35 and found.certified.tolist() == expected.tolist()
    assert found.predictions.tolist() == [reference.double_masking(table) for table in tables]
    assert found.input_logits.argmax(1).tolist() == labels.tolist()
    # A card takes many masks at once, so it stops an image later.
    most_passes = 136 if is_gpu(default_device()) else 136 / 4
    assert (found.passes[expected] == 136).all() and found.passes[~expected].mean() < most_passes
    assert np.diff(calls).min() > -1e-6 and calls[-1] == 40


def test_another_size_or_count_does_not_compile(model, blotches, compilations):
    jp.certify_patch(model, blotches, size=4, masks=4)
    compilations.clear()
    jp.certify_patch(model, blotches[:3], size=(3, 7), masks=3)
    assert not compilations


def test_a_patch_trained_through_the_defence_turns_only_uncertified_images(model, blotches):
    defended = jp.DoubleMasking(size=6, masks=3)(model)
    found = jp.certify_patch(model, blotches, size=6, masks=3)
    certified, runner_up = np.asarray(found.certified), np.argsort(found.logits)[:, -2]
    # The best place for a patch is under a mask that fails.
    corners = np.asarray(found.failed_masks[:, 0, :2])
    patches = jp.train_patch(defended, blotches, runner_up, size=6, corners=corners, steps=20)
    attacked = jp.try_patch(defended, blotches, patches, corners=corners)
    turned = np.asarray(attacked.predictions != found.predictions)
    assert certified.any() and not turned[certified].any() and turned[~certified].any()
    assert (model(attacked.patched).argmax(1) != found.predictions)[certified].any()


def _colours_present(x):
    """Each channel's label is on if more than two of its pixels are lit."""
    return x.sum((1, 2)) - 2.5


def test_each_label_of_a_multilabel_head_is_defended_by_itself():
    model = jp.Classifier(_colours_present, input_shape=(12, 12, 3), task="multilabel")
    images = np.zeros((3, 12, 12, 3), np.float32)
    images[..., 0] = 1
    images[1:, :2, :2, 1] = 1  # one mask hides all green
    labels = [[1, 0, 0], [1, 1, 0], [1, -1, 0]]
    found = jp.certify_patch(model, images, labels, size=2, masks=3)
    assert found.certified.tolist() == [True, False, True]
    images[:, 9:11, 9:11, 2] = 1
    predictions = model.head().predict(jp.DoubleMasking(size=2, masks=3)(model)(images))
    assert (model(images)[:, 2] > 0).all() and predictions[:, ::2].tolist() == [[1, 0]] * 3


def test_two_patches_need_masks_for_two_on_a_binary_grey_model():
    model = jp.Classifier(_colours_present, input_shape=(28, 28, 1))
    clean = np.zeros((1, 28, 28, 1), np.uint8)
    attacked = clean.copy()
    attacked[0, 1:5, 1:5] = attacked[0, 20:24, 22:26] = 255
    assert jp.certify_patch(model, clean, 0, masks=3, patches=2).certified.all()
    defences = jp.DoubleMasking(masks=3), jp.DoubleMasking(masks=3, patches=2)
    assert [int(defence(model)(attacked).argmax()) for defence in defences] == [1, 0]


@pytest.mark.float32
def test_the_gradient_is_the_models_under_one_mask():
    weights = random_array(8 * 8, 3)
    defended = jp.DoubleMasking(size=2, masks=2)(linear_model((8, 8, 1), 3, weights))
    image = np.random.default_rng(0).random((8, 8, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda x: defended.apply(x)[0]))(image)[..., 0]
    hidden = box_masks(mask_set((8, 8, 1), (2, 2), 2, 1)[:, 0], (8, 8), np)
    assert sum(np.allclose(gradient, weights[:, 0].reshape(8, 8) * ~mask) for mask in hidden) == 1


def test_a_logit_that_is_not_a_number_certifies_nothing():
    model = jp.Classifier(lambda x: jnp.log(x.min((1, 2)) - 0.1), input_shape=(8, 8, 3))
    with pytest.raises(FloatingPointError, match="under a mask for image 0"):
        jp.certify_patch(model, np.ones((1, 8, 8, 3)), 0)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (jp.GaussianNoise(), {}, "stochastic"),
        (lambda model: model.with_task("regression", 1), {}, "regression"),
        (lambda model: model, {"size": 21}, "size"),
        (lambda model: model, {"masks": 0}, "masks"),
        (lambda model: model, {"patches": 4}, "over 1,024"),
    ],
)
def test_what_cannot_be_proved_is_refused(model, images, change, options, message):
    with pytest.raises(ValueError, match=message):
        jp.certify_patch(change(model), images, **options)
    with pytest.raises(ValueError, match=message):
        jp.DoubleMasking(**options)(change(model))


def test_a_model_behind_the_defence_is_not_masked_twice(model, images):
    with pytest.raises(ValueError, match="undefended"):
        jp.certify_patch(jp.DoubleMasking()(model), images)
