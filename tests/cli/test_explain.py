import json
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

import jaxperturb as jp
from tests.helpers import assert_close


@pytest.fixture
def explain(cli, model_file):
    def run(*arguments, code=0):
        options = "--model", model_file, "--method", "pixel-mask", "--steps", 20
        return cli("explain", *options, *arguments, code=code)

    return run


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("method", "function"),
    [("pixel-mask", jp.pixel_mask), ("meaningful", jp.meaningful_perturbation)],
)
@pytest.mark.slow
def test_the_run_folder_holds_what_the_api_gives(explain, photo, table, model, method, function):
    explain(
        photo("cat.png"),
        "--out",
        "run",
        "--method",
        method,
        "--seed",
        3,
        "--target",
        "Tabby",
        "--l1",
        0.5,
    )
    image = jp.load_images("cat.png", model)
    expected = function(model, image, 8, key=3, ids=[zlib.crc32(b"cat.png")], steps=20, l1=0.5)

    (row,) = table("run/results.csv")
    assert (row["file"], row["status"], row["target_name"]) == ("cat.png", "ok", "tabby, tabby cat")
    assert float(row["probability"]) == pytest.approx(float(expected.probability[0]))
    after = jax.nn.softmax(model(expected.perturbed))[0, 8]
    assert float(row["perturbed_probability"]) == pytest.approx(float(after), rel=1e-4)
    arrays = np.load(f"run/arrays/{row['name']}.npz")
    assert_close(arrays["mask"], expected.mask[0])
    assert_close(arrays["history_loss"], expected.history["loss"][0])
    pictures = {
        p.stem: np.asarray(Image.open(p)) for p in Path("run/pictures", row["name"]).iterdir()
    }
    assert pictures.keys() == {"mask", "heatmap", "overlay", "perturbed", "figure", "loss"}
    np.testing.assert_allclose(pictures["perturbed"], 255 * expected.perturbed[0], atol=0.51)
    np.testing.assert_allclose(pictures["mask"], 255 * expected.saliency[0], atol=0.51)

    colours = colormaps["viridis"](np.asarray(expected.saliency[0]))[..., :3]
    np.testing.assert_allclose(pictures["heatmap"] / 255, colours, atol=0.02)
    preview = np.asarray(Image.open(f"run/previews/{row['name']}.jpg").convert("L"), float)
    assert np.abs(preview[:, :24] - np.asarray(Image.open("cat.png").convert("L"))).mean() < 8

    settings = json.loads(Path("run/settings.json").read_text())
    wanted = {"jaxperturb_run_format": 2, "method": method, "seed": 3, "l1": 0.5, "steps": 20}
    assert settings.items() >= wanted.items()
    assert settings.keys() >= {"lr", "tv", "jitter", "versions", "device", "model", "preprocessing"}


def test_an_unreadable_file_costs_only_its_own_row(explain, photo, table):
    photo("in/a.PNG"), photo("in/deep/c.jpeg"), photo("in/.hidden.png")
    Path("in/b.jpg").write_text("not a picture")
    Path("in/labels.csv").write_text("file,label")
    output = explain("in", "gone.png", "--out", "run", code=1)
    assert all(name in output for name in ("b.jpg", "gone.png", "labels.csv", "2 of 4"))
    assert [(Path(row["file"]).name, row["status"]) for row in table("run/results.csv")] == [
        ("a.PNG", "ok"),
        ("b.jpg", "unreadable"),
        ("c.jpeg", "ok"),
        ("gone.png", "unreadable"),
    ]


def test_inputs_with_one_name_keep_their_own_results(explain, photo, table, model):
    names = [photo(name, seed) for seed, name in enumerate(["a/x.png", "b/x.png", "b/X.jpg"])]
    explain("a", "b", "a/x.png", "--out", "run")
    rows = table("run/results.csv")
    assert sorted(row["file"] for row in rows) == sorted(names)
    for row in rows:
        assert_close(
            np.load(f"run/arrays/{row['name']}.npz")["image"], jp.load_images(row["file"], model)[0]
        )


def test_an_earlier_run_goes_only_when_asked_and_when_the_new_one_starts(explain, photo, table):
    explain(photo("a.png"), "--out", "run")
    Path("run/notes.txt").write_text("mine")
    before = snapshot("run")
    assert "steps 20 (not 3)" in explain("a.png", "--out", "run", "--steps", 3, code=2)
    assert "lr is a number" in explain("a.png", "--out", "run", "--overwrite", "--lr", -1, code=2)
    assert "delete inputs" in explain("run/pictures", "--out", "run", "--overwrite", code=2)
    explain("typo.png", "--out", "run", "--overwrite", code=2)
    assert snapshot("run") == before

    explain(photo("b.png"), "--out", "run", "--overwrite")
    assert [path.name for path in Path("run/pictures").iterdir()] == ["1-b"]
    assert len(table("run/results.csv")) == 1
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_folder_of_the_users_own_is_never_used(explain, photo):
    photo("mine/pictures/a.png")
    assert "not a run folder" in explain("mine", "--out", "mine", "--overwrite", code=2)


def test_runs_inside_the_input_folder_are_not_inputs(explain, photo):
    photo("a.png")
    explain(".")
    assert "1 of 1" in explain(".", "--out", "again")


def test_names_stay_text(explain, photo, table):
    Path("[bold]x.png").write_text("")
    output = explain(photo("=1+1 é.png"), "[bold]x.png", "--target", 9, "--out", "run", code=1)
    assert "[bold]x.png" in output
    row = table("run/results.csv")[0]
    assert (row["file"], row["target_name"]) == ("'=1+1 é.png", "'=cmd $x_$ [/b]")


def test_squashing_keeps_the_whole_picture(explain, tmp_path):
    wide = np.zeros((20, 96, 3), np.uint8)
    wide[:, :16] = 255
    Image.fromarray(wide).save(tmp_path / "wide.png")
    explain("wide.png", "--out", "cropped")
    explain("wide.png", "--out", "whole", "--fit", "squash")
    assert np.load("cropped/arrays/1-wide.npz")["image"].max() == 0
    assert np.load("whole/arrays/1-wide.npz")["image"].mean() == pytest.approx(1 / 6, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "dog"], "No class is named 'dog'"),
        (["--target", "10"], "out of range"),
        (["--fill", "blur"], "--fill is not a setting of --method pixel-mask"),
        (["--preset", "authors"], "preset is one of"),
        (["--model", "resnet81"], "Close: resnet"),
        (["--model", "tests.helpers:tiny_module", "--input-shape", "9000"], "up to 67,108,864"),
        (["--cluster", "2/2"], "RANK/COUNT"),
        (["--mean", "half"], "--mean takes numbers"),
    ],
)
def test_bad_options_end_in_one_message_and_no_folder(explain, photo, arguments, message):
    assert message in explain(photo("a.png"), "--out", "run", *arguments, code=2)
    assert not Path("run").exists()


def test_an_empty_folder_is_named(explain, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no images in empty" in explain("empty", code=2)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_demo_finds_the_tie(cli, table):
    cli("demo", "--out", "demo")
    for method in ("meaningful", "pixel-mask"):
        (row,) = table(f"demo/{method}/results.csv")
        assert row["target_name"].startswith("bow tie")
        saliency = np.load(f"demo/{method}/arrays/{row['name']}.npz")["saliency"]
        assert saliency[135:, 65:165].mean() > 3 * saliency[:135].mean()


@pytest.mark.slow
def test_several_methods_are_compared_as_in_python(cli, photo, table, model, model_file, tmp_path):
    files = [photo(f"photos/{name}.png", seed) for seed, name in enumerate("abc")]
    command = ["explain", "photos", "--model", model_file, "--method", "layer-cam, occlusion"]
    output = cli(*command, "--window", 10, "--target", 3, "--out", "run")
    lines = table("run/comparison.csv")
    assert [line["method"] for line in lines] == ["layer-cam", "occlusion", "random", "centre"] * 3
    images = jp.load_images(files, model)
    scores = jp.score_maps(model, images, jp.occlusion(model, images, 3, window=10))
    assert_close([float(line["deletion"]) for line in lines[1::4]], scores.deletion, 1e-3)
    assert f"{scores.deletion.mean():.3f} ±" in output
    assert "occlusion − layer-cam" in (tmp_path / "run/comparison.md").read_text("utf-8")
    assert (tmp_path / "run/comparison.pdf").read_bytes().startswith(b"%PDF")
    layer_cam = jp.grad_cam(model, images, 3, variant="layer-cam").saliency
    assert_close(jp.load_run("run").arrays(2)["saliency"][0], layer_cam[2], 1e-3)

    cli(*command, "--window", 10, "--target", 3, "--out", "run")
    assert table("run/comparison.csv") == lines
    assert "is not a setting" in cli(*command, "--masks", 5, code=2)
    cli(*command, "--target", 3, "--out", "run", code=2)
    cli(*command[:-1], "layer-cam", "--out", "run", "--overwrite")
    assert not list((tmp_path / "run").glob("comparison*"))
