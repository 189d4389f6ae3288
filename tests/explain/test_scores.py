import cv2
import jax
import numpy as np
import pytest
from PIL import Image

import jaxperturb as jp
from jaxperturb.explain.scores import hallucination, pointing, ranks
from tests.helpers import assert_close, linear_model, random_array


def probabilities(model, images, targets):
    return np.asarray(jax.nn.softmax(model(images)))[np.arange(len(images)), targets]


def test_the_curves_follow_their_definitions(model, images):
    maps, targets, steps = random_array(5, 20, 24), np.arange(5), 4
    scores = jp.score_maps(model, images, maps, targets, steps=steps)
    blurred = np.stack([cv2.GaussianBlur(image, (11, 11), 5) for image in images])
    for step in range(steps + 1):
        cuts = [np.sort(np.append(m, np.float32(-np.inf)))[::-1][step * 120] for m in maps]
        top = (maps > np.reshape(cuts, (5, 1, 1)))[..., None]
        inserted, deleted = np.where(top, images, blurred), np.where(top, model.mean, images)
        assert_close(scores.insertion_curve[:, step], probabilities(model, inserted, targets))
        assert_close(scores.deletion_curve[:, step], probabilities(model, deleted, targets))
    assert_close(scores.deletion, np.trapezoid(np.asarray(scores.deletion_curve), dx=0.25))

    low, span = maps.min((1, 2), keepdims=True), np.ptp(maps, (1, 2), keepdims=True)
    kept = ((maps - low) / span)[..., None] * images
    retained = probabilities(model, kept, targets) / probabilities(model, images, targets)
    assert_close(scores.conciseness, retained * images.sum((1, 2, 3)) / kept.sum((1, 2, 3)), 1e-4)
    assert np.isnan(scores.pointing).all()


def test_a_linear_models_own_contributions_delete_best(images):
    weights = 0.05 * random_array(20, 24, 3)
    model = linear_model((20, 24, 3), 2, np.stack([0 * weights.ravel(), weights.ravel()], 1))
    true = (images * weights).sum(3)
    best, chance, worst, flat = (
        jp.score_maps(model, images, maps, 1, steps=4)
        for maps in (true, random_array(5, 20, 24), -true, 0 * true)
    )
    assert (best.deletion < chance.deletion).all() and (chance.deletion < worst.deletion).all()
    assert np.isnan(flat.conciseness).all() and np.isfinite(flat.insertion).all()


def test_ties_favour_no_part_of_the_image():
    places = np.asarray(ranks(np.zeros((40, 40), np.float32)))
    assert sorted(places.ravel()) == list(range(1600))
    assert abs(places[:20].mean() - places[20:].mean()) < 60


@pytest.mark.parametrize(
    ("peaks", "expected"),
    [
        ([(5, 5)], 1),
        ([(9, 24)], 1),
        ([(9, 25)], 0),
        ([(18, 21)], 1),
        ([(19, 21)], 0),
        ([(5, 5), (39, 39)], 0.5),
    ],
)
def test_pointing_hits_within_15_pixels_of_a_box(peaks, expected):
    saliency = np.zeros((40, 40), np.float32)
    saliency[tuple(np.transpose(peaks))] = 1
    assert pointing(saliency, np.array([[0, 0, 10, 10], [39, 39, 39, 39]])) == expected


def test_only_edges_that_the_image_lacks_are_hallucinated():
    image = np.full((24, 40, 3), 0.5, np.float32)
    image[:, 10:] = 1
    cut = image * (np.arange(40) < 30)[:, None] + 0.5 * (np.arange(40) >= 30)[:, None]
    assert hallucination(image, 0.7 * image) == 0
    assert hallucination(image, cut.astype(np.float32)) == 1


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize("turned", [False, True])
def test_boxes_follow_the_resize_and_the_crop(model, tmp_path, fit, turned):
    pixels, exif = np.zeros((90, 200, 3), np.uint8), Image.Exif()
    pixels[20:70, 80:150, 0] = 255
    exif[274] = 6 if turned else 1
    Image.fromarray(np.rot90(pixels) if turned else pixels).save(tmp_path / "a.png", exif=exif)
    rows, columns = np.nonzero(jp.load_images(tmp_path / "a.png", model, fit=fit)[0, ..., 0] > 0.6)
    (box,) = jp.fit_boxes([[80, 20, 150, 70]], tmp_path / "a.png", model, fit=fit)
    np.testing.assert_allclose(
        box, [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1], atol=0.7
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maps": np.zeros((5, 16, 5, 6))}, "Sum a layer"),
        ({"maps": np.full((5, 2, 2), np.nan)}, "NaN"),
        ({"boxes": [[[0, 0, 1, 1]]]}, "each of 5 images"),
        ({"boxes": [[]] * 4 + [[[0, np.nan, 1, 1]]]}, "image 4 are not lists of four numbers"),
        ({"boxes": [[[9, 9, 4, 4]]] * 5}, "ends before it starts"),
    ],
)
def test_bad_maps_and_boxes_are_named(model, images, options, message):
    with pytest.raises(ValueError, match=message):
        jp.score_maps(model, images, **{"maps": np.zeros((5, 2, 2))} | options)
