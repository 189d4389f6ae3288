"""Reading training data, and evaluating a model on data that stay in their files."""

import csv

import numpy as np
import optax
import pytest
from PIL import Image

import jaxperturb as jp
from jaxperturb.io import training_data
from jaxperturb.training.evaluation import score, write_robustness_table

MODEL = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))


@pytest.mark.parametrize("in_memory", [True, False])
def test_class_folders(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(training_data, "MAX_BYTES_IN_MEMORY", 10**6 if in_memory else 0)
    images = np.random.default_rng(0).integers(0, 256, (4, 16, 16), np.uint8)
    for split, rows in {"Train": range(4), "val": [1]}.items():
        for row in rows:
            folder = tmp_path / split / "ba"[row % 2]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[row]).save(folder / f"{row}.png")
    data, test = training_data.from_folders(tmp_path)
    assert isinstance(data.images, np.ndarray) == in_memory
    assert repr(data) == "Dataset(4 images of (16, 16, 3), 2 classes)"
    assert data.class_names == ["a", "b"]
    assert (data.labels.tolist(), test.labels.tolist()) == ([0, 0, 1, 1], [0])
    assert np.array_equal(data.take([3, 0]).loaded().images[..., 2], images[[2, 1]])


def test_a_table_numbers_its_classes_by_value_and_skips_empty_cells(tmp_path):
    for name in "abcd":
        Image.new("RGB", (6, 4)).save(tmp_path / f"{name}.png")
    table = tmp_path / "labels.csv"
    table.write_text("file,label\na.png,10\nb.png,9\nc.png,\nd.png,10\n")
    data, test = training_data.from_table(table, tmp_path, None, (), None)
    assert (data.class_names, data.labels.tolist(), test) == (["9", "10"], [1, 0, 1], None)
    assert data.images.shape == (3, 4, 6, 3)


def test_a_split_loses_and_repeats_nothing():
    rest, held = jp.Dataset(np.arange(50), np.arange(50)).split(7)
    assert len(held.labels) == 7 and sorted([*rest.images, *held.labels]) == list(range(50))


@pytest.fixture
def files(tmp_path):
    """A data set that is read on demand, and on which `MODEL` gets all but one image right."""
    images = np.random.default_rng(0).integers(0, 256, (11, 8, 8, 3), np.uint8)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    labels = images.mean((1, 2)).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    return jp.Dataset(training_data.ImageFiles(paths, (8, 8, 3)), labels)


def test_the_score_of_files_is_that_of_their_pixels(files):
    images, labels, _ = files.loaded()
    loss = optax.softmax_cross_entropy_with_integer_labels(MODEL(images), labels).mean()
    assert score(MODEL, files) == pytest.approx((float(loss), 100 * 10 / 11))


def test_the_table_has_the_numbers_of_robustness(files, tmp_path):
    eps = (0.005, 0.02, 0.5)
    write_robustness_table(
        MODEL, files, tmp_path, protocol="pgd", eps=eps, seed=3, progress=lambda *_: None
    )
    with open(tmp_path / "attack_results.csv", newline="") as file:
        _, *rows = csv.reader(file)
    images, labels, _ = files.loaded()
    expected = jp.robustness(MODEL, images, labels, eps=eps, attack="pgd", key=3)
    assert 0 < expected.accuracy[1] < expected.clean_accuracy
    columns = eps, 100 * expected.accuracy, 100 * expected.flip_rate
    np.testing.assert_allclose(np.array(rows[1:], float).T, columns, atol=1e-5)


def test_an_image_that_cannot_be_attacked_is_an_error_and_leaves_no_table(files, tmp_path):
    data = files.loaded()
    data.images[4] = 0
    model = jp.Classifier(lambda x: 1 / x.mean((1, 2)), input_shape=(8, 8, 3))
    with pytest.raises(ValueError, match="Test image 4 cannot be attacked"):
        write_robustness_table(
            model, data, tmp_path, protocol="pgd", eps=[0.01], seed=0, progress=lambda *_: None
        )
    assert not (tmp_path / "attack_results.csv").exists()
