"""What release 0.1.0 stored opens whole."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.cli.app import app
from tests.helpers import assert_close

UNFINISHED = "explain images --model model.safetensors --figures 1 --method grad-cam --save-every 3"


@pytest.fixture(autouse=True)
def expected(shared, tmp_path, monkeypatch):
    shutil.copytree(shared / "released/b3f9136", tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in (tmp_path / "copy").glob("**"):
        folder.chmod(0o700)
    monkeypatch.chdir(tmp_path / "copy")
    return dict(np.load("expected.npz"))


def _cli(command, code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_saved_models_give_what_they_gave(expected):
    model, binary = jp.load_model("model.safetensors"), jp.load_model("binary.safetensors")
    images = jp.load_images(sorted(Path("images").rglob("*.png")), model)
    assert_close(model(images), expected["model_logits"])
    assert binary.head().task == "binary"
    jp.save_model(binary, "again.safetensors")
    for loaded in (binary, jp.load_model("again.safetensors")):
        assert_close(jax.nn.softmax(loaded(images)), expected["binary_probabilities"])


@pytest.mark.parametrize("name", ["explain", "attack", "evaluate", "patch", "defend", "sweep"])
def test_a_finished_run_has_all_its_rows_and_arrays(name):
    run = jp.load_run(name)
    with open(f"{name}/results.csv", newline="", encoding="utf-8") as file:
        assert [row["file"] for row in csv.DictReader(file)] == [row["file"] for row in run.rows]
    assert run.summary == json.loads(Path(name, "summary.json").read_text())
    assert len(run.rows) == run.settings["inputs"]
    for number, row in enumerate(run.rows):
        is_stored = row.get("saved") or Path(name, "arrays", f"{row['name']}.npz").exists()
        assert bool(run.arrays(number)) == bool(is_stored)


def test_a_patch_still_applies():
    patch = jp.load_patch("patch/patch.png")
    assert patch.target == jp.load_model("model.safetensors").class_names.index("ship")
    _cli("patch images --model model.safetensors --patch patch/patch.png --out applied")
    assert len(jp.load_run("applied").rows) == 6


def test_an_unfinished_run_is_finished_with_its_old_rows():
    before = jp.load_run("unfinished")
    _cli(f"{UNFINISHED} --out unfinished")
    _cli(f"{UNFINISHED} --out fresh")
    after, fresh = jp.load_run("unfinished"), jp.load_run("fresh")
    assert (len(before.rows), len(after.rows)) == (3, 6) and after.rows[:3] == before.rows
    for row in range(6):
        assert_close(after.arrays(row)["saliency"], fresh.arrays(row)["saliency"], 1e-3)


def test_a_run_of_a_changed_method_says_why_it_starts_again():
    settings = json.loads(Path("unfinished/settings.json").read_text())
    Path("unfinished/settings.json").write_text(json.dumps(settings | {"method": "extremal"}))
    command = UNFINISHED.replace("grad-cam", "extremal")
    assert "has to start again" in _cli(f"{command} --out unfinished", code=2)
    assert len(jp.load_run("unfinished").rows) == 3


def test_an_old_run_is_overwritten_without_leftovers():
    Path("attack/adversarial/mine.txt").write_text("mine")
    _cli(f"{UNFINISHED} --out attack --overwrite")
    assert [path.name for path in Path("attack/adversarial").iterdir()] == ["mine.txt"]


def test_a_checkpoint_gives_what_it_gave_and_trains_on(expected):
    images = np.load("data.npz")["x_train"][:6]
    assert_close(tb.load("train/model_best.pth.tar")(images), expected["train_logits"])
    first = Path("train/log.txt").read_text()
    picture = Path("train/kernels_epoch_1.pdf").read_bytes()
    _cli("train --resume train/checkpoint.pth.tar --epochs 2 --attack none")
    assert Path("train/log.txt").read_text().startswith(first)
    assert tb.load_checkpoint("train/checkpoint.pth.tar")[0].epochs == 2
    # The first epoch's picture is kept, under the number that it has now.
    assert Path("train/kernels_epoch_0.pdf").read_bytes() == picture
    assert Path("train/kernels_epoch_1.pdf").read_bytes() != picture
