import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close

TINY = (
    "--model",
    "tests.helpers:tiny_module",
    "--input-shape",
    "20x24",
    "--mean",
    "0.5",
    "--std",
    "0.2",
)


@pytest.mark.slow
def test_a_true_model_passes_every_check(cli, photo):
    output = cli("validate", photo("a.png"), *TINY, "--layers")
    rows = (
        "frozen logits",
        "worst of 7 layers",
        "pixel-mask gradient",
        "meaningful update",
        "grad-cam",
        "pgd update",
        "gabor layer gradients",
        "fool gradient",
        "extremal gradient",
        "patch update",
        "published patch box",
    )
    assert all(row in output for row in rows)
    assert "MISMATCH" not in output


@pytest.mark.slow
def test_a_faulty_method_fails_with_its_row(cli, monkeypatch):
    monkeypatch.setattr("jaxperturb.losses.squared_total_variation", lambda mask: mask.var())
    output = cli("validate", *TINY, "--input-shape", "21x24", code=1)
    assert any(
        line.startswith("pixel-mask tv") and "MISMATCH" in line for line in output.splitlines()
    )
    assert not any(
        line.startswith("meaningful") and "MISMATCH" in line for line in output.splitlines()
    )


def test_a_faulty_conversion_fails_with_its_layer(cli, monkeypatch):
    def convert(**source):
        model = tb.convert(**source)
        model.weights["2.bias"] *= 1.1
        return model

    monkeypatch.setattr("torch_bridge.loading.source.convert", convert)
    assert "first layer that departs is '2'" in cli("validate", *TINY, "--no-methods", code=1)


def test_explaining_with_ones_own_weights_and_class_names(cli, photo, table):
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "mine.pth")
    Path("names.txt").write_text("\ufeffcat\r\n\r\ndog \r\n", encoding="utf-8")
    model = "--model test_resnet --weights mine.pth --classes 2 --input-shape 64"
    model += " --class-names names.txt"
    cli(
        "explain",
        photo("a.png"),
        *model.split(),
        "--method",
        "grad-cam",
        "--layer",
        "layer2",
        "--target",
        "DOG",
        "--out",
        "run",
    )

    assert table("run/results.csv")[0]["target"] == "1"
    assert json.loads(Path("run/settings.json").read_text())["layer"] == "layer2"
    loaded = tb.load("test_resnet", weights="mine.pth", classes=2, input_shape=(64, 64))
    expected = jp.grad_cam(loaded, jp.load_images("a.png", loaded), 1, layer="layer2")
    assert_close(np.load("run/arrays/1-a.npz")["saliency"], expected.saliency[0])
