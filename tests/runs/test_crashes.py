"""A failure at every write of a run, an overwrite and a training.

Python's audit events show each change to a file, whichever of our functions makes it.
"""

import errno
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import jaxperturb as jp
from jaxperturb.cli.app import app
from jaxperturb.runs.replacement import Replacement
from tests.helpers import linear_model, results_in

SHAPE = (6, 8, 3)
LINEAR = linear_model(SHAPE, 3)
DATA = jp.Dataset(
    np.random.default_rng(0).integers(0, 256, (4, *SHAPE), np.uint8), np.arange(4) % 3
)
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")
OWN_FILES = ("notes.txt", "pictures/mine.png", "adversarial/1.jpg", "arrays/deep/x", ".1-x.json")


class Disk:
    """Fails the write with the number `fatal`. After a kill, no later write happens either."""

    fatal, is_kill, writes, is_busy = None, False, 0, False

    @classmethod
    def audit(cls, event, arguments):
        if cls.fatal is None or cls.is_busy:
            return
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (opens or event in CHANGES) or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0])).absolute()
        if not path.is_relative_to(Path.cwd()) or (event == "os.mkdir" and path.exists()):
            return
        cls.writes += 1
        if cls.writes == cls.fatal and opens and arguments[2] & os.O_TRUNC:
            cls.is_busy = True
            path.write_bytes(b"half")
            cls.is_busy = False
        if cls.writes == cls.fatal or (cls.is_kill and cls.writes > cls.fatal):
            raise OSError(errno.ENOSPC, "No space left on device")

    @classmethod
    @contextmanager
    def failing(cls, fatal, is_kill):
        cls.fatal, cls.is_kill, cls.writes = fatal, is_kill, 0
        try:
            with suppress(OSError):
                yield
        finally:
            cls.fatal = None


sys.addaudithook(Disk.audit)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _add_own_files(folder):
    for name in OWN_FILES:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(name)


def _after_each_failure(command, start, is_kill):
    """Runs the command in a fresh copy of the folder `start`, until no write is left to fail."""
    for fatal in count(1):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree(start, "out")
        with Disk.failing(fatal, is_kill):
            command("out")
        if Disk.writes < fatal:
            assert fatal > 15
            return
        yield
        for name in OWN_FILES:
            if Path(start, name).exists():
                assert Path("out", name).read_text() == name


def _attack(out, eps=0.2, **options):
    return jp.run_files(jp.pgd, LINEAR, DATA, out, eps=eps, steps=2, save_every=2, **options)


def _shown(folder):
    return {
        name: content for name, content in results_in(folder).items() if name.parts[0][0] != "."
    }


@pytest.mark.parametrize("is_kill", [True, False])
@pytest.mark.slow
def test_a_run_keeps_whole_batches_and_resumes_to_the_same_files(is_kill):
    whole = _attack("whole", figures=1)
    Path("empty").mkdir()
    for _ in _after_each_failure(lambda out: _attack(out, figures=1), "empty", is_kill):
        if Path("out/settings.json").exists():
            part = jp.load_run("out")
            assert part.rows == whole.rows[: len(part.rows)] and len(part.rows) % 2 == 0
            for row in range(len(part.rows)):
                np.testing.assert_equal(part.arrays(row), whole.arrays(row))
        _attack("out", figures=1)
        assert results_in("out") == results_in("whole")


@pytest.mark.parametrize("is_kill", [True, False])
@pytest.mark.slow
def test_an_overwrite_leaves_the_old_or_the_new_run_whole(is_kill):
    def overwrite(out):
        _attack(out, 0.1, floats=True, figures=0, overwrite=True)

    _attack("old", figures=1)
    overwrite("new")
    for folder in ("old", "new"):
        _add_own_files(folder)
    seen = set()
    for _ in _after_each_failure(overwrite, "old", is_kill):
        run = jp.load_run("out")
        seen.add(expected := "old" if run.settings["eps"] == 0.2 else "new")
        assert _shown("out") == _shown(expected) and run.rows == jp.load_run(expected).rows
    assert seen == {"old", "new"}
    assert results_in("out") == results_in("new")


def _train(out, options):
    command = f"train -d data.npz -a lenet --attack none --epochs 1 -c {out} {options}"
    return CliRunner().invoke(app, command.split())


def _models(folder):
    names = "checkpoint.pth.tar", "model_best.pth.tar"
    states = (torch.load(Path(folder, name))["state_dict"].values() for name in names)
    weights = [tensor.numpy().tobytes() for state in states for tensor in state]
    return weights, Path(folder, "log.txt").read_text()


@pytest.mark.slow
def test_a_training_that_replaces_another_leaves_one_of_them_whole(monkeypatch):
    monkeypatch.setattr("jaxperturb.training.folder.TrainFolder.write_plot", lambda *_: None)
    pixels = np.random.default_rng(0).integers(0, 256, (20, 16, 16), np.uint8)
    np.savez("data.npz", x=pixels, y=np.arange(20) % 2)
    for folder, seed in (("old", 1), ("new", 2)):
        assert _train(folder, f"--seed {seed}").exit_code == 0
    _add_own_files("old")
    old, new, seen = _models("old"), _models("new"), set()
    for _ in _after_each_failure(lambda out: _train(out, "--seed 2 --overwrite"), "old", True):
        Replacement(Path("out")).finish()  # as the next command there does
        assert _models("out") in (old, new)
        seen.add(_models("out") == new)
    assert seen == {True, False}
