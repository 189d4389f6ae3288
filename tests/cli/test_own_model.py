"""A user's own network and .npz, through every command, with no file made by hand."""

from pathlib import Path

import numpy as np
import pytest
import torch

import jaxperturb as jp

NETWORK = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, outputs=3):
        super().__init__(
            nn.Conv2d(1, 6, 3, padding=1), nn.Softplus(), nn.AvgPool2d(2),
            nn.Flatten(), nn.Linear(6 * 8 * 8, outputs),
        )

def one_output():
    return Net(1)
"""
OPTIONS = "--input-shape 16,16,1 --mean 0.4 --std 0.3"


def _network(name):
    code = {}
    exec(NETWORK, code)
    torch.save((module := code[name]()).state_dict(), "net.pt")
    return module


@pytest.fixture
def run(cli):
    Path("net.py").write_text(NETWORK)
    return lambda command, **options: cli(*command.split(), **options)


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (12, 16, 16), np.uint8)


def _outputs(module, pixels):
    return module((torch.tensor(pixels)[:, None] / 255 - 0.4) / 0.3).detach()


@pytest.mark.slow
def test_from_the_checkpoint_to_the_defence(run, pixels):
    labels = _outputs(_network("Net"), pixels).argmax(1).numpy()
    labels[0] = (labels[0] + 1) % 3
    np.savez("data.npz", images=pixels, labels=labels)
    source = f"--model net.py:Net --weights net.pt {OPTIONS}"
    assert "apgd" in run(f"validate data.npz {source} --limit 2").lower()
    run(f"convert {source} --out net.safetensors")
    assert "add --overwrite" in run(f"convert {source} --out net.safetensors", code=2)
    assert "no model that jaxperturb saved" in run(f"convert {source} --out net.pt", code=2)

    model = "--model net.safetensors --figures 1"
    output = run(f"attack data.npz {model} --eps 64/255 --out attack")
    assert "Labels: from data.npz." in output
    assert "Device: " in output and "Images: 12." in output and "Classes: 3" in output
    assert "eps 64/255 in L∞" in output and "11 of 11 images that the model had right" in output
    run(f"explain data.npz {model} --method grad-cam --limit 5 --out explain")
    assert len(jp.load_run("explain").rows) == 5
    refusal = run(f"explain data.npz {model} --method grad-cam --out explain", code=2)
    assert "Choose another --out, or add --overwrite." in refusal
    output = run(f"evaluate data.npz {model} --eps 2/255 --attack pgd --steps 2 --out evaluate")
    assert "11/12" in output and "2/255" in output and "pgd" in output.lower()
    run(f"patch data.npz {model} --target 1 --size 5 --steps 3 --out patch")
    run(f"defend patch/adversarial {model} --labels data.npz --out defend")
    assert [row["label"] for row in jp.load_run("defend").rows] == labels.tolist()


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("one_output", "", lambda z: z[:, 0].abs().sigmoid()),
        ("Net", "--task multilabel", lambda z: z.max(1).values.sigmoid()),
        ("one_output", "--task regression", lambda z: z[:, 0]),
    ],
)
def test_the_reported_scores_follow_the_head(run, pixels, name, task, expected):
    outputs = _outputs(_network(name), pixels)
    np.savez("data.npz", x=pixels)
    source = f"--model net.py:{name} --weights net.pt {OPTIONS} {task}"
    run(f"explain data.npz {source} --method grad-cam --figures 1 --out run")
    column = "value" if "regression" in task else "probability"
    found = [row[column] for row in jp.load_run("run").rows]
    np.testing.assert_allclose(found, expected(outputs), atol=1e-5)


def test_a_mistake_and_a_bug_look_different(run, pixels, model_file, monkeypatch):
    command = f"explain data.npz --model {model_file} --method grad-cam --out run"
    mistake = run(command, code=2)
    assert "data.npz is missing" in mistake and "Traceback" not in mistake
    monkeypatch.setenv("JAXPERTURB_TRACEBACK", "1")
    assert "Traceback" in run(command, code=2)
    monkeypatch.delenv("JAXPERTURB_TRACEBACK")
    np.savez("data.npz", x=pixels)
    monkeypatch.setattr(
        "jaxperturb.runs.runner._cut_into_batches", lambda *_: np.zeros(2) + np.zeros(3)
    )
    bug = run(command, code=3)
    assert "Traceback" in bug and "a bug in jaxperturb" in bug
