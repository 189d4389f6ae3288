import json

import numpy as np
import pytest
from PIL import Image

import jaxperturb as jp


def test_a_sweep_writes_a_tidy_table_and_a_sheet(cli, photo, table, model, model_file):
    options = "--method", "pgd", "--set", "eps=1/255,0.2", "--set", "steps=3", "--seeds", 2
    cli(
        "sweep", photo("=a.png"), photo("b.png", 1), "--model", model_file, *options, "--out", "run"
    )
    rows, ids = table("run/sweep.csv"), [int(row["id"]) for row in table("run/results.csv")]
    assert [row["file"] for row in rows] == ["'=a.png"] * 4 + ["b.png"] * 4
    last = jp.pgd(
        model, jp.load_images(["=a.png", "b.png"], model), eps=0.2, steps=3, key=1, ids=ids
    )
    assert (rows[-1]["eps"], rows[-1]["seed"]) == ("0.2", "1")
    assert (rows[-1]["success"], int(rows[-1]["predictions"])) == (
        str(last.success[1]),
        last.predictions[1],
    )
    assert Image.open("run/sweep.png").width > Image.open("run/pictures/2-b/sweep.png").width


@pytest.mark.slow
def test_explain_adds_scores_to_its_rows(cli, photo, table, model, model_file, tmp_path):
    (tmp_path / "boxes.json").write_text(json.dumps({"Photos\\A.PNG": [[0, 0, 24, 20]]}))
    names = [photo("photos/a.png"), photo("photos/b.png", 1)]
    options = "--model", model_file, "--method", "grad-cam", "--boxes", "boxes.json"
    cli("explain", "photos", *options, "--out", "run")
    rows, images = table("run/results.csv"), jp.load_images(names, model)
    scores = jp.score_maps(model, images, jp.grad_cam(model, images))
    np.testing.assert_allclose([float(row["insertion"]) for row in rows], scores.insertion, 1e-5)
    assert [row["pointing"] for row in rows] == ["1.0", ""]


@pytest.mark.parametrize(
    "box", [[None, 0, 9, 9], ["n/a", 0, 9, 9], [0, 9, 9], {}, [12, 8, 6, 6], [[0, 0, 9, 9]]]
)
def test_a_bad_box_is_refused_before_the_run(cli, photo, model_file, tmp_path, box):
    (tmp_path / "boxes.json").write_text(json.dumps({"a.png": [box]}))
    options = "--model", model_file, "--boxes", "boxes.json", "--out", "run"
    assert "a.png in boxes.json" in cli("explain", photo("a.png"), *options, code=2)
    assert not (tmp_path / "run").exists()


def test_explain_runs_extremal_perturbations_with_several_areas(cli, photo, model_file):
    options = "--method", "extremal", "--area", "0.1,0.5", "--out", "run"
    cli("explain", photo("a.png"), "--model", model_file, *options)
    small, large = np.load("run/arrays/1-a.npz")["mask"]
    assert small.mean() + 0.2 < large.mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--method", "pgd", "--set", "l1=1,2"), "--l1 is not a setting"),
        (("--method", "pgd", "--set", "eps"), "NAME=VALUE"),
        (("--method", "pgd", "--set", "eps=0.1,x"), "eps is a number"),
        (("--method", "pgd", "--set", "eps=0.1", "--scores"), "for explanations"),
        (("--method", "grad-cam", "--set", "layer=1", "--boxes", "a.png"), "is not JSON"),
    ],
)
def test_bad_options_are_named(cli, photo, model_file, options, message):
    assert message in cli("sweep", photo("a.png"), "--model", model_file, *options, code=2)
