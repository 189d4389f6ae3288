"""--defence, --judge and the least distance, on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.cli.defences import behind
from tests.helpers import assert_close


@pytest.fixture
def grey(cli):
    """Two 28² grey models with one logit each, and labelled images for them."""
    images = np.random.default_rng(0).integers(0, 256, (6, 28, 28, 1), np.uint8)
    models = {}
    for name in ("mine", "other"):
        module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 1, bias=False))
        models[name] = tb.convert(module, (28, 28, 1), mean=0.5)
        jp.save_model(models[name], f"{name}.safetensors")
    labels = np.asarray(models["mine"](images)).argmax(1)
    np.savez("data.npz", x=images, y=labels)
    return models, images, labels


@pytest.mark.slow
def test_an_attack_through_defences_is_tried_on_each_judge(cli, grey, table):
    models, images, labels = grey
    Path("my_defence.py").write_text("def dim(x, by=1.0):\n    return 0.5 + (x - 0.5) / by\n")
    command = "attack data.npz --model mine.safetensors --eps 0.1 --steps 3 --out run --momentum 1"
    options = (
        "--defence noise,sigma=0.01 --defence my_defence.py:dim,by=2 --judge other.safetensors"
    )
    output = cli(*command.split(), *options.split())
    rows = table("run/results.csv")
    assert [row["success_rate"] for row in rows] == ["1.0"] * 6
    saved = jp.load_images([Path("run", row["saved"]) for row in rows], models["other"])
    before, after = (np.asarray(models["other"](x)).argmax(1) != labels for x in (images, saved))
    assert [row["success_on_other.safetensors"] == "True" for row in rows] == after.tolist()
    assert f"{after[~before].sum()}/{(~before).sum()}" in output.split("other.safetensors")[-1]
    changed = options.replace("by=2", "by=3")
    assert "another model" in cli(*command.split(), *changed.split(), code=2)


def test_the_first_defence_sees_the_image_first(grey):
    from jaxperturb.cli.model_options import ModelOptions

    models, images, _ = grey
    found = ModelOptions("mine.safetensors", defence=["bit-depth,bits=1", "jpeg"]).load()
    assert_close(found(images), jp.BitDepth(1)(jp.JPEG()(models["mine"]))(images))


def test_patch_removal_is_a_defence_too(model):
    assert behind(model, "remove-patch,threshold=2").defender.threshold == 2


def test_the_least_distance_is_the_linear_models_own(cli, grey):
    models, images, _ = grey
    output = cli(
        "attack", "data.npz", "--model", "mine.safetensors", "--method", "min-norm", "--norm", "l2"
    )
    (weights,) = models["mine"].weights.values()
    exact = np.median(np.abs(models["mine"](images)[:, 1])) / np.linalg.norm(weights)
    assert exact <= float(output.split("distance in L2 is ")[1].split()[0][:-1]) < 1.05 * exact


@pytest.mark.slow
def test_evaluate_names_the_version_of_autoattack(cli, grey):
    command = "evaluate data.npz --model mine.safetensors --eps 0.2 --attack autoattack --out run"
    assert "the standard AutoAttack" in cli(*command.split(), "--defence", "jpeg,quality=50")
    assert json.loads(Path("run/summary.json").read_text())["accuracy"] == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--defence blur", "Choose from jpeg, bit-depth"),
        ("--defence jpeg,75", "Its settings: quality"),
        ("--defence jpeg,quality=750", "from 1 to 100"),
        ("--judge TINY", "has 10 softmax outputs and 3 channel(s)"),
        ("--precision half", "'tf32'"),
        ("--precision tf32 --bfloat16", "not both"),
    ],
)
def test_mistakes_are_named(cli, grey, model_file, options, message):
    typed = options.replace("TINY", str(model_file)).split()
    assert message in cli("attack", "data.npz", "--model", "mine.safetensors", *typed, code=2)
