import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxperturb as jp
import torch_bridge as tb


@pytest.fixture(scope="module")
def cropping(model, tmp_path_factory):
    """A model whose preprocessing changes even an image of its own size, and its file."""
    cropped = jp.Classifier(
        model.function,
        model.weights,
        input_shape=model.input_shape,
        mean=model.mean,
        std=model.std,
        class_names=model.class_names,
        preprocessing=jp.Preprocessing((30, 36)),
    )
    jp.save_model(cropped, path := tmp_path_factory.mktemp("model") / "cropping.safetensors")
    return cropped, path


@pytest.mark.parametrize(
    ("options", "eps", "suffix"),
    [
        ("--eps 60/255", 60 / 255, ".png"),
        ("--method fool --random-target --eps 0.9", 0.9, ".png"),
        ("--eps 0.5/255", 0.5 / 255, ".npy"),
    ],
)
@pytest.mark.slow
def test_a_saved_file_is_what_its_row_says(cli, photo, table, cropping, options, eps, suffix):
    model, path = cropping
    files = [photo(f"in/{index}.png", index, (40, 50)) for index in range(2)]
    output = cli("attack", "in", "--model", path, "--out", "run", *options.split())
    rows = table("run/results.csv")
    saved = [Path("run", row["saved"]) for row in rows]
    assert {file.suffix for file in saved} == {suffix} and ("as floats" in output) == (
        suffix == ".npy"
    )
    assert [row["success"] for row in rows] == [str(suffix == ".png")] * 2
    assert json.loads(Path("run/settings.json").read_text())["eps"] == eps

    read_back = jp.load_images(saved, model)
    assert 0 < np.abs(read_back - jp.load_images(files, model)).max() <= eps + 1e-6
    if suffix == ".png":
        assert np.array_equal(
            np.array([Image.open(file) for file in saved]) / np.float32(255), read_back
        )
    cli("attack", "run/adversarial", "--model", path, "--out", "again", "--eps", "0", "--floats")
    for row, again in zip(rows, table("again/results.csv"), strict=True):
        assert again["prediction"] == row["adversarial_prediction"]
        assert (again["prediction"] != row["prediction"]) == (suffix == ".png")
        assert again["prediction"] == (row["target"] or again["prediction"])
        assert float(again["probability"]) == pytest.approx(float(row["adversarial_probability"]))
        assert Image.open(f"run/pictures/{row['name']}/figure.png").width > 600


def test_a_png_that_would_round_the_image_is_refused(tmp_path, images):
    with pytest.raises(ValueError, match="quantize=True"):
        jp.save_image(images[0], tmp_path / "a.png")
    assert not list(tmp_path.iterdir())


def test_evaluate_writes_the_papers_table(cli, photo, table, model, model_file):
    files = [photo(f"in/{index}.png", index) for index in range(3)]
    images = jp.load_images(files, model)
    labels = (np.asarray(model(images)).argmax(1) + np.array([0, 0, 1])) % 8
    lines = [f"{index}.png;Thing {label}" for index, label in enumerate(labels)]
    Path("labels.csv").write_text("\n".join(["\ufeffTitle", "File;Label", *lines, "bad.png;0"]))
    Path("in/bad.png").write_text("no image")
    options = "--labels labels.csv --eps 60/255,1e-5 --attack pgd --save-examples --out run"
    assert "3 of 4" in cli("evaluate", "in", "--model", model_file, *options.split(), code=1)

    assert Path("run/attack_results.csv").read_text().splitlines() == [
        "epsilons,test_set_accs,flip_rates",
        "0.0,66.666667,0.0",
        "1e-05,66.666667,0.0",
        f"{60 / 255},0.0,100.0",
    ]
    rows = table("run/results.csv")
    assert [row["robust_up_to"] for row in rows] == ["1e-05", "1e-05", "", ""]
    assert [row["status"] for row in rows] == ["ok"] * 3 + ["unreadable"]
    examples = jp.load_images([Path("run", row["saved"]) for row in rows[:3]], model)
    assert model(examples).argmax(1).tolist() == [
        int(r["adversarial_prediction"]) for r in rows[:3]
    ]
    assert Image.open("run/curves.png").size == (520, 380)

    cli(
        "attack",
        files[0],
        "--model",
        model_file,
        "--eps",
        "0",
        "--floats",
        "--out",
        "run",
        "--overwrite",
    )
    assert (
        not Path("run/attack_results.csv").exists()
        and len(list(Path("run/adversarial").iterdir())) == 1
    )


def test_evaluate_on_mnist(cli, table, shared, mnist_root, mnist):
    checkpoint = shared / "golden/gabor_lenet_mnist.pth.tar"
    options = "--dataset MNIST --limit 100 --eps 0 --out run"
    cli("evaluate", "--model", checkpoint, "--data", mnist_root, *options.split())
    rows = table("run/results.csv")
    chosen = [int(Path(row["file"]).name) for row in rows]
    assert np.abs(np.bincount(mnist.labels[chosen]) - np.bincount(mnist.labels) / 100).max() < 1
    expected = np.argmax(tb.load(checkpoint)(mnist.take(chosen).loaded().images / 255), 1)
    assert [int(row["prediction"]) for row in rows] == expected.tolist()
    accuracy = table("run/attack_results.csv")[0]["test_set_accs"]
    assert float(accuracy) == (expected == mnist.labels[chosen]).sum() > 90


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("attack a.png --eps 8", "8/255?"),
        ("attack a.png --eps 8/0", "such as 0.03 or 8/255"),
        ("attack a.png --method fool", "needs --target"),
        ("attack a.png --method apgd --step-size 0.1", "not a setting of --method apgd"),
        ("attack a.png --target unicorn", "No class is named"),
        ("evaluate a.png", "folder names are not classes"),
        ("evaluate", "either images"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(cli, photo, model_file, arguments, message):
    photo("a.png")
    assert message in cli(*arguments.split(), "--model", model_file, "--out", "run", code=2)
    assert not Path("run").exists()
