import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.runs import locks
from jaxperturb.training.settings import NetworkSettings
from tests.helpers import assert_close
from torch_bridge.loading.for_training import load_for_training

TRAIN = "train -d bars.npz -a lenet --kernels1 2 --orientations 3 --train-batch 16 --lr 0.02"


def _bars(count, seed):
    """Class 0 has a bright row, and class 1 a bright column."""
    random = np.random.default_rng(seed)
    images, labels = random.integers(0, 60, (count, 16, 16), np.uint8), np.arange(count) % 2
    images[::2, 6:9], images[1::2, :, 6:9] = 255, 255
    return images, labels


@pytest.fixture(autouse=True)
def bars(tmp_path):
    (x, y), (x_test, y_test) = _bars(100, 0), _bars(10, 1)
    np.savez(
        tmp_path / "bars.npz",
        x_train=x,
        y_train=y,
        x_test=x_test,
        y_test=y_test[:, None],
        classes=["row", "column"],
    )


def _run(cli, options, code=0):
    return cli(*f"{TRAIN} {options}".split(), code=code)


def _contents(folder):
    files = {path.name: torch.load(path) for path in Path(folder).glob("*.pth.tar")}
    for content in files.values():
        content["jaxperturb"] = torch.tensor(list(content["jaxperturb"].encode()))
    return files, Path(folder, "log.txt").read_text(), sorted(os.listdir(folder))


@pytest.mark.slow
def test_it_writes_the_authors_files(cli, table):
    output = _run(cli, "--epochs 6 --schedule 4 5 --wd 1e-4 --attack pgd --eps 0.01,1 -c run")
    header, *rows = Path("run/log.txt").read_text().splitlines()
    assert header == "Learning Rate\tTrain Loss\tValid Loss\tTrain Acc.\tValid Acc.\t"
    assert [row.split("\t")[0] for row in rows] == ["0.020000"] * 4 + ["0.002000", "0.000200"]
    assert rows[-1].endswith("\t100.000000\t") and "test accuracy 100.00%" in output
    assert "arch: lenet | kernels1: 2" in Path("run/params.txt").read_text()
    assert sorted(path.stem[-1] for path in Path("run").glob("kernels_*")) == list("012345")
    assert Path("run/kernels_epoch_0.pdf").read_bytes().startswith(b"%PDF")
    spectra = jp.singular_values(tb.load("run/model_best.pth.tar"))
    np.testing.assert_equal(dict(np.load("run/singular_values.npz")), spectra)
    assert Image.open("run/training.png").width > 600
    assert [row["test_set_accs"] for row in table("run/attack_results.csv")][:2] == ["100.0"] * 2
    assert table("run/attack_results.csv")[2]["flip_rates"] == "100.0"
    others = {name for name in os.listdir("run") if not name.startswith((".locks", "kernels_"))}
    assert others == {
        *("checkpoint.pth.tar", "model_best.pth.tar", "log.txt", "params.txt", "training.png"),
        *("attack_results.csv", "curves.png", "singular_values.npz"),
    }

    saved = torch.load("run/checkpoint.pth.tar")
    assert (saved["epoch"], saved["best_acc"], len(saved["state_dict"]["conv1.thetas"])) == (
        6,
        100,
        3,
    )
    assert tb.load("run/model_best.pth.tar").class_names == ("row", "column")
    before = _contents("run")[1:]
    assert "test accuracy 100.00%" in cli("train", "-e", "--resume", "run/model_best.pth.tar")
    assert "--resume" in _run(cli, "-c run", code=2)
    assert "has --kernels1 2" in cli(
        "train", "--resume", "run/checkpoint.pth.tar", "--kernels1", "3", code=2
    )
    assert _contents("run")[1:] == before


NET = """
from torch import nn
import torch_bridge as tb

def build():
    layers = tb.GaborLayer(1, 4, 3, 4, 0, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 1))
"""


@pytest.mark.slow
def test_the_users_own_network_trains_resumes_and_goes_back(cli, table):
    Path("net.py").write_text(NET)
    options = "train -d bars.npz --model net.py:build --mean 0.2 --std 0.3 --optimizer AdamW"
    options += " --train-batch 16 --trades 1 --adv-steps 2 --attack none"
    output = cli(*options.split(), "--epochs", "4", "-c", "whole")
    assert "under PGD 100.00%" in output and "test accuracy 100.00%" in output
    assert Path("whole/kernels_epoch_3.pdf").exists()
    cli(*options.split(), "--epochs", "2", "-c", "parts")
    cli("train", "--resume", "parts/checkpoint.pth.tar", "--epochs", "4")
    states = [torch.load(f"{name}/checkpoint.pth.tar")["state_dict"] for name in ("parts", "whole")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    resume = "train", "--resume", "parts/checkpoint.pth.tar"
    assert "has --model net.py:build" in cli(*resume, "--model", "resnet18", code=2)

    best, (images, _) = "whole/model_best.pth.tar", _bars(4, 2)
    with warnings.catch_warnings(action="error", category=UserWarning):  # about unused tensors
        own = tb.load("net.py:build", weights=best, input_shape=(16, 16, 1), mean=0.2, std=0.3)
    assert_close(tb.load(best)(images[..., None]), own(images[..., None]))
    Path("net.py").unlink()
    cli("explain", "bars.npz", "--model", best, "--method", "grad-cam", "--out", "maps")
    assert len(table("maps/results.csv")) == 10


def test_a_published_network_keeps_its_body_and_gets_a_head_for_the_data(monkeypatch):
    published = timm.create_model("test_resnet")
    body = published.conv1[0].weight.detach().clone()
    monkeypatch.setattr(timm, "create_model", lambda *args, **options: published)
    settings = NetworkSettings(model="test_resnet")
    model, _ = load_for_training(settings, (16, 16, 3), ["a", "b", "c"], 3, 0, trust_code=False)
    state = tb.state_dict(model)
    assert model.class_names == ("a", "b", "c") and len(state["fc.weight"]) == 3
    assert torch.equal(state["conv1.0.weight"], body)


def test_a_file_of_the_users_own_is_not_replaced(cli):
    Path("attack_results.csv").write_text("mine")
    assert "attack_results.csv" in _run(cli, "-c .", code=2)
    assert Path("attack_results.csv").read_text() == "mine"


def test_a_second_training_in_the_folder_is_refused(cli):
    with ThreadPoolExecutor(1) as rival, locks.claimed(Path("run"), 0, 1):
        output = rival.submit(_run, cli, "--epochs 1 -c run --overwrite", 2).result()
    assert "Another process is running in run" in output


class _Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_run_that_dies_at_any_write_resumes_to_the_same_end(cli, monkeypatch):
    options = "--epochs 2 --schedule 1 --attack none"
    monkeypatch.setattr("jaxperturb.training.folder.TrainFolder.write_plot", lambda *_: None)
    replace, writes, fatal = Path.replace, [], None

    def dying(self, target):
        writes.append(target)
        if len(writes) == fatal:
            os.link(self, self.with_name(f"{self.name}-left"))  # as a real kill leaves it
            raise _Killed
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", dying)
    _run(cli, f"{options} -c whole")
    expected = _contents("whole")
    for fatal in range(1, len(writes) + 1):
        writes.clear()
        with pytest.raises(_Killed):
            _run(cli, f"{options} -c {fatal}")
        last = Path(f"{fatal}/checkpoint.pth.tar")
        cli("train", "--resume", last) if last.exists() else _run(cli, f"{options} -c {fatal}")
        found = _contents(str(fatal))
        torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
        assert found[1:] == expected[1:]
    assert fatal > 8


def test_the_authors_training_resumes_with_its_log(cli, shared, mnist):
    Path("run").mkdir()
    shutil.copyfile(shared / "golden/gabor_lenet_mnist.pth.tar", "run/checkpoint.pth.tar")
    Path("run/log.txt").write_text("Learning Rate\n" + "0.01\t0.5\t0.4\t90.0\t91.0\t\n" * 6)
    np.savez("digits.npz", x_train=mnist.images[:200], y_train=mnist.labels[:200])
    options = "-d digits.npz --augment none --epochs 7 --schedule 3 --attack none"
    cli("train", "--resume", "run/checkpoint.pth.tar", *options.split())
    rows = [line.split() for line in Path("run/log.txt").read_text().splitlines()[1:]]
    assert [row[4] for row in rows[:6]] == ["91.000000"] * 6
    assert rows[6][0] == "0.001000" and float(rows[6][3]) > 95


def test_divergence_stops_and_keeps_the_last_good_checkpoint(cli):
    output = _run(cli, "--epochs 3 --schedule 1 --gamma 1e9 -c run", code=2)
    assert "diverged in epoch 2" in output and "holds epoch 1" in output
    run, _ = tb.load_checkpoint("run/checkpoint.pth.tar")
    assert run.epochs == 1 and all(np.isfinite(w).all() for w in run.weights.values())


def test_the_best_model_is_not_chosen_on_the_test_set_unless_asked(cli):
    arrays = dict(np.load("bars.npz"))
    np.savez("bars.npz", **arrays | {"y_test": 1 - arrays["y_test"]})
    _run(cli, "--epochs 4 --attack none -c held")
    run, _ = tb.load_checkpoint("held/checkpoint.pth.tar")
    assert run.log[-1].valid_accuracy == 100 and run.steps == 4 * 6
    _run(cli, "--epochs 4 --attack none -c test --select-on test")
    assert tb.load_checkpoint("test/checkpoint.pth.tar")[0].log[-1].valid_accuracy == 0


def test_help_lists_the_defaults_without_importing_jax():
    script = (
        "import sys; from jaxperturb.cli.app import app; "
        "app(['train', '--help'], standalone_mode=False); assert 'jax' not in sys.modules"
    )
    variables = os.environ | {"COLUMNS": "250", "PYTHONPATH": str(Path(jp.__file__).parents[1])}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert "By default 100 200." in output and "By default 8/255." in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kernels3 1", "only 2 layers"),
        ("-a vgg16", "too small"),
        ("-a vgg19", "'wide-resnet'"),
        ("-d mnost", "an .npz or a folder"),
        ("-d absent.npz", "missing, damaged"),
        ("--lr -1", "lr is a number"),
        ("--holdout 100", "Cannot hold out"),
        ("--limit 0", "--limit is a whole number"),
        ("--eps 8", "8/255?"),
        ("--model net.py:Net", "cannot go with --model"),
        ("--mean 0.5", "your own network"),
        ("--optimizer adamm", "not 'adamm'"),
        ("-e", "needs the checkpoint"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, options, message):
    assert message in _run(cli, f"{options} -c run", code=2)
    assert not Path("run").exists()
