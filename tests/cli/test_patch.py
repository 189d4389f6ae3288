import json

import numpy as np
import pytest
from PIL import Image

import jaxperturb as jp
from jaxperturb.runs.job import BOX_COLUMNS


@pytest.fixture
def photos(photo):
    for seed in range(6):
        photo(f"photos/{seed}.png", seed)
    return "photos"


def test_success_is_reported_on_unseen_images_and_holds_for_the_files(
    cli, photos, table, model, model_file, tmp_path
):
    options = "--model", model_file, "--size", 14, "--steps", 30, "--shape", "round"
    output = cli("patch", photos, "--target", "thing 3", *options, "--out", "run")
    rows = table("run/results.csv")
    unseen = [row["success"] == "True" for row in rows if row["trained_on"] == "False"]
    assert len(rows) == 6 and f" on {sum(unseen)} of 3 " in output
    saved = jp.load_images([tmp_path / "run" / row["saved"] for row in rows], model)
    assert model(saved).argmax(1).tolist() == [int(row["patched_prediction"]) for row in rows]
    patch, (top, left, bottom, right) = (
        jp.load_patch("run/patch.png"),
        (int(rows[0][c]) for c in BOX_COLUMNS),
    )
    assert patch.target == 3
    np.testing.assert_array_equal(
        saved[0, top:bottom, left:right] * patch.mask[..., None], patch.pixels
    )

    cli("patch", photos, "--patch", "run/patch.png", "--model", model_file, "--out", "again")
    again = table("again/results.csv")
    assert [row["target_probability"] for row in again] == [
        row["target_probability"] for row in rows
    ]


def test_each_image_can_have_its_own_patch(cli, photo, table, model_file):
    options = "--model", model_file, "--size", 6, "--steps", 3, "--corner", "14,18"
    cli("patch", photo("a.png"), "--target", 1, *options, "--out", "run")
    (row,) = table("run/results.csv")
    assert [row[side] for side in BOX_COLUMNS] == ["14", "18", "20", "24"]
    assert Image.open("run/pictures/1-a/patch.png").size == (6, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "Give --target"),
        (("--target", 1), "needs images to train on"),
        (("--patch", "a.png", "--steps", 3), "finished patch"),
        (("--patch", "a.png"), "which class"),
        (("--patch", "a.png", "--target", 10), "out of range"),
    ],
)
def test_bad_options_are_named(cli, photo, model_file, options, message):
    assert message in cli("patch", photo("a.png"), "--model", model_file, *options, code=2)


def test_defend_saves_what_it_judged(cli, photos, table, model, model_file, tmp_path):
    (tmp_path / "labels.csv").write_text("".join(f"{i}.png,{i}\n" for i in range(6)))
    options = photos, "--model", model_file, "--labels", "labels.csv"
    clean = jp.load_images(sorted((tmp_path / photos).iterdir()), model)
    for out, more, found in (
        ("all", ("--preset", "published"), 6),
        ("none", ("--threshold", 99), 0),
    ):
        cli("defend", *options, *more, "--out", out)
        rows, summary = (
            table(f"{out}/results.csv"),
            json.loads((tmp_path / out / "summary.json").read_text()),
        )
        saved = jp.load_images([tmp_path / out / row["saved"] for row in rows], model)
        predictions = model(saved).argmax(1)
        assert predictions.tolist() == [int(row["restored_prediction"]) for row in rows]
        assert summary["found"] == (saved != clean).any((1, 2, 3)).sum() == found
        assert summary["correct_after"] == (predictions == np.arange(6)).sum()
    assert Image.open("none/pictures/1-0/figure.png").width > 7 * 224


def test_defend_certifies_as_python_does(cli, photos, table, model, model_file, tmp_path):
    images = jp.load_images(sorted((tmp_path / photos).iterdir()), model)
    labels = np.array(model(images).argmax(1))
    labels[0] = (labels[0] + 1) % 10
    (tmp_path / "labels.csv").write_text("".join(f"{i}.png,{c}\n" for i, c in enumerate(labels)))
    command = "defend", photos, "--model", model_file, "--method", "certified", "--masks", 3
    output = cli(*command, "--size", "4,6", "--labels", "labels.csv", "--out", "run")
    expected = jp.certify_patch(model, images, labels, size=(4, 6), masks=3)
    certified = [row["certified"] == "True" for row in table("run/results.csv")]
    assert certified == expected.certified.tolist() and any(certified) and not certified[0]
    assert "Clean accuracy: 5 of 6" in output
    assert f"Certified accuracy: {sum(certified)} of 6" in output
    assert "Without labels" in cli(*command, "--out", "unlabelled")
    assert "not a setting" in cli(*command, "--inpainter", "lama", code=2)

    options = "--method", "certified", "--set", "size=2,16", "--labels", "labels.csv"
    cli("sweep", photos, "--model", model_file, *options, "--out", "swept")
    small = [row["certified"] == "True" for row in table("swept/sweep.csv") if row["size"] == "2"]
    assert small == jp.certify_patch(model, images, labels, size=2).certified.tolist()
