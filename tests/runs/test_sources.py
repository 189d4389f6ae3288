"""Every kind of data gives the same images and labels."""

import json
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import jaxperturb as jp
from jaxperturb.io import label_tables
from jaxperturb.io.datasets import sample_over_classes
from jaxperturb.runs import sources
from jaxperturb.runs.jobs.attack import AttackJob
from jaxperturb.runs.run_folder import HostRank
from jaxperturb.runs.runner import Observer, Plan, run_job
from tests.helpers import channels_first, linear_model

SHAPE, COUNT = (6, 8, 3), 24
LINEAR = linear_model(SHAPE, 5)
_MANY = np.random.default_rng(0).integers(0, 256, (200, *SHAPE), np.uint8)
_PREDICTED = np.argmax(LINEAR(_MANY), 1)
# Eight images that the model puts in each of the classes 1, 2 and 3, sorted by class.
PIXELS = np.concatenate([_MANY[label == _PREDICTED][:8] for label in (1, 2, 3)])
LABELS = np.repeat([1, 2, 3], 8)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        Path(f"in/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"in/{label}/p{index:02}.png")
    Path("in/t.csv").write_text("".join(f"p{i:02}.png,{n}\n" for i, n in enumerate(LABELS)))


def _attack(inputs, out="run", **options):
    options = {"eps": 0.3, "steps": 3, "figures": 0} | options
    return jp.run_files(jp.pgd, LINEAR, inputs, out, **options)


def _npz(**arrays):
    np.savez("set.npz", **arrays)
    return "set.npz"


def _tensors():
    return TensorDataset(channels_first(PIXELS) / 255, torch.tensor(LABELS))


def _image_folder():
    found = torchvision.datasets.ImageFolder("in", target_transform=lambda index: index + 1)
    del found.classes
    return found


SOURCES = {
    "folders": lambda: "in",
    "table": lambda: "in/t.csv",
    "npz": lambda: _npz(x_train=PIXELS[:2], y_train=LABELS[:2], x_test=PIXELS, y_test=LABELS),
    "npz from PyTorch": lambda: _npz(
        Images=PIXELS.transpose(0, 3, 1, 2) / 255, Labels=np.eye(5)[LABELS]
    ),
    "Dataset": lambda: jp.Dataset(PIXELS, LABELS),
    "TensorDataset": _tensors,
    "shuffled DataLoader": lambda: DataLoader(_tensors(), 5, shuffle=True),
    "ImageFolder": _image_folder,
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_images_with_their_labels(name):
    run = jp.run_files(jp.robustness, LINEAR, SOURCES[name](), "run", eps=0, attack="pgd", steps=1)
    assert [(row["label"], row["prediction"]) for row in run.rows] == [(n, n) for n in LABELS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\ngone.png,1\np01.png,1", "names 'gone.png', which is no image"),
        ("file,label\np01,1\ngone,2", "names 'gone', which is no image"),
        ("file,label\np01.png,1\np02.png,", "no label for 1 image"),
    ],
)
def test_a_table_of_files_loses_none_of_its_rows(text, message):
    Path("in/t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        _attack("in/t.csv")


def test_a_table_of_files_is_parsed_once(monkeypatch):
    read_table = Mock(wraps=label_tables._read_table)
    monkeypatch.setattr(label_tables, "_read_table", read_table)
    assert [row["label"] for row in _attack("in/t.csv")] == LABELS.tolist()
    assert read_table.call_count == 1


def test_a_table_must_label_every_image_of_a_data_set():
    Path("few.csv").write_text("id,label\n0,1\n8,2\n")
    data = jp.Dataset(PIXELS, LABELS)
    with pytest.raises(ValueError, match="no label for 22 image"):
        _attack(data, labels="few.csv")
    assert [row["label"] for row in _attack(data, labels="few.csv", limit=5)] == [1, 2]


def test_only_an_npz_with_splits_is_shown_with_one():
    assert _attack(_npz(x_train=PIXELS), "split")[0]["file"] == "set.npz/train/0"
    assert _attack(_npz(x=PIXELS), "whole")[0]["file"] == "set.npz/0"


def test_a_run_that_showed_an_npz_as_its_training_set_resumes(monkeypatch):
    def run_host(rank):
        source = sources.Source(_npz(x=PIXELS, y=LABELS))
        inputs = source.inputs(LINEAR, sources.Selection(), lambda size: ())
        job = AttackJob(LINEAR, jp.pgd, 0, {"eps": 0.3, "steps": 3})
        plan = Plan(figures=0, save_every=12, share=HostRank(rank, 2))
        return run_job(job, inputs, plan, Observer()).folder

    with monkeypatch.context() as patch:
        patch.setattr(sources, "has_splits", lambda path: True)
        folder = run_host(0)
    assert run_host(1) == folder
    run = jp.load_run(folder)
    assert (run[0]["file"], run[-1]["file"]) == ("set.npz/train/0", "set.npz/23")
    options = {"labels": "set.npz", "eps": 0, "attack": "pgd", "steps": 1}
    again = jp.run_files(jp.robustness, LINEAR, folder / "adversarial", "again", **options)
    assert [row["label"] for row in again] == LABELS.tolist()


def test_a_loaders_sampler_chooses_the_images():
    loader = DataLoader(_tensors(), 2, sampler=SubsetRandomSampler([20, 3, 9]))
    assert [(row["id"], row["label"]) for row in _attack(loader).rows] == [(3, 1), (9, 2), (20, 3)]


def test_normalised_tensors_are_refused():
    with pytest.raises(ValueError, match="look already normalised"):
        _attack(TensorDataset(channels_first(PIXELS) / 64 - 2))


@pytest.mark.parametrize("name", ["folders", "table", "npz", "TensorDataset"])
def test_a_limit_is_a_seeded_sample_over_the_classes(name):
    runs = [
        _attack(SOURCES[name](), f"run{number}", limit=6, seed=seed)
        for number, seed in enumerate([0, 0, 1])
    ]
    first, again, other = ([row["file"] for row in run.rows] for run in runs)
    assert first == again != other
    assert Counter(row["label"] for row in runs[2].rows) == {1: 2, 2: 2, 3: 2}


@given(st.lists(st.integers(0, 6), min_size=1, max_size=80), st.integers(1, 90), st.integers(0, 9))
def test_a_sample_keeps_each_class_in_proportion(labels, count, seed):
    chosen = list(sample_over_classes(labels, count, seed))
    assert chosen == sorted(set(chosen)) and len(chosen) == min(count, len(labels))
    taken = Counter(labels[row] for row in chosen)
    for label, size in Counter(labels).items():
        assert abs(taken[label] - size * len(chosen) / len(labels)) < 1 + 1e-9


@pytest.mark.parametrize("shift", [1, -1])
def test_shifted_labels_stop_the_run_which_says_how_to_read_them(shift):
    data = jp.Dataset(PIXELS, LABELS + shift)
    with pytest.raises(ValueError, match=f"gets 0 of 24.*`label_offset={-shift}` to read"):
        _attack(data)
    assert not Path("run").exists()
    assert all(row["correct"] for row in _attack(data, label_offset=-shift).rows)
    assert _attack(data, "kept", label_offset=0).summary["already"] == COUNT


def test_images_that_had_their_target_are_counted_apart():
    summary = _attack(jp.Dataset(PIXELS, LABELS), target=2).summary
    assert (summary["already"], summary["attacked"], summary["successes"]) == (8, 16, 16)


@pytest.mark.parametrize("name", ["folders", "table", "npz"])
def test_saved_attacks_keep_their_labels(name):
    _attack(SOURCES[name](), labels="folders" if name == "folders" else None)
    options = {"eps": 0, "attack": "pgd", "steps": 1}
    run = jp.run_files(jp.robustness, LINEAR, "run/adversarial", "again", **options)
    assert [row["label"] for row in run.rows] == LABELS.tolist()
    assert run.summary["accuracy"] == [0]


def test_a_run_resumes_under_another_spelling_of_its_input():
    rows = _attack("in").rows
    Path("out").mkdir()
    Path("out/.DS_Store").write_bytes(b"\0")
    assert _attack(Path("in").resolve()).rows == rows == _attack("in", "out").rows


def test_hosts_of_different_runs_cannot_be_merged():
    _attack("in", "first", share=(0, 2), save_every=12)
    _attack("in", "second", share=(1, 2), save_every=12, eps=0.1)
    shutil.copy("second/journal/host-1.jsonl", "first/journal")
    with pytest.raises(ValueError, match=r"host-1\.jsonl is from a run with other settings"):
        jp.load_run("first")


def test_an_output_that_was_zeroed_is_made_again():
    file = Path("run", _attack("in").rows[5]["saved"])
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    _attack("in")
    assert file.read_bytes() == content


@pytest.mark.slow
def test_boxes_match_in_any_unicode_form_and_must_meet_the_image(model):
    Image.fromarray(PIXELS[0]).resize((24, 20)).save("cafe\u0301.png")
    np.save("array.npy", np.zeros((20, 24, 3), np.float32) + 0.5)

    def explain(box, out):
        Path("b.json").write_text(json.dumps({"caf\u00e9.png": [box], "array.npy": [box]}))
        files = ["cafe\u0301.png", "array.npy"]
        return jp.run_files(jp.grad_cam, model, files, out, boxes="b.json", figures=0)

    assert [row["pointing"] for row in explain([0, 0, 24, 20], "run").rows] == [1, 1]
    with pytest.raises(ValueError, match="outside"):
        explain([30, 0, 40, 20], "outside")
