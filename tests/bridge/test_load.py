import argparse
import copy
import os

import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.images import sample_photograph
from tests.helpers import assert_close, channels_first, channels_last


@pytest.fixture(scope="module")
def trained():
    return timm.create_model("test_resnet", num_classes=3).eval().state_dict()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pth", torch.save),
        ("w.SAFETENSORS", save_file),
        ("w.pt", lambda s, p: torch.save({"epoch": 3, "state_dict": prefixed("module.", s)}, p)),
        ("w.ckpt", lambda s, p: torch.save({"state_dict": prefixed("model._orig_mod.", s)}, p)),
        ("w.tar", lambda s, p: torch.save({"model": s, "args": argparse.Namespace(lr=1)}, p)),
        ("w.bin", lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False)),
    ],
)
def test_weights_load_as_people_save_them(trained, tmp_path, name, save):
    save(trained, tmp_path / name)
    source = tb.load_source("test_resnet", weights=tmp_path / name, classes=3)
    torch.testing.assert_close(source.module.state_dict(), trained)
    assert source.class_names is None


@pytest.mark.parametrize(
    ("change", "classes", "message"),
    [
        (lambda s: s, None, r"is \(3,\) there and \(1000,\) here"),
        (lambda s: {k: v for k, v in s.items() if k != "fc.bias"}, 3, "Missing: fc.bias"),
        (lambda s: s | {"extra": torch.ones(1)}, 3, "Surplus: extra"),
        (lambda s: {"epoch": 3}, 3, "no state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(trained, tmp_path, change, classes, message):
    torch.save(change(trained), tmp_path / "w.pth")
    with pytest.raises(ValueError, match=message):
        tb.load("test_resnet", weights=tmp_path / "w.pth", classes=classes)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_file_runs_no_code_unless_trusted(tmp_path):
    torch.save(MakesAFolder(tmp_path / "ran"), tmp_path / "w.pth")
    for name, options in [
        ("test_resnet", {"weights": tmp_path / "w.pth"}),
        (tmp_path / "w.pth", {}),
    ]:
        with pytest.raises(ValueError, match="trust_code"):
            tb.load(name, **options)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["export", "export with any batch", "pickle"])
def test_files_that_hold_a_network(module, images, tmp_path, kind):
    module, x, path = copy.deepcopy(module), channels_first(images), tmp_path / "m.pt2"
    if kind == "pickle":
        torch.save(module, path)
    else:
        batch = [{0: torch.export.Dim("batch")}] if "any" in kind else None
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=batch), path)
    with pytest.raises(ValueError, match="trust_code"):
        tb.load(path)
    model = tb.load(path, trust_code=True, input_shape=(20, 24) if kind == "pickle" else None)
    assert_close(model(images), module(x))
    assert "2" in [layer.name for layer in model.layers()]


def test_a_function_that_builds_the_network(module, images):
    model = tb.load("tests.helpers:tiny_module", input_shape=(20, 24), mean=0.5, std=2)
    assert_close(model(images), module((channels_first(images) - 0.5) / 2))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet81", {}, "Close: resnet"),
        ("resnet18.a9_in1k", {}, r"Close: resnet18\."),
        ("torchvision:resnet81", {}, "Close: resnet"),
        ("torchvision:resnet18.V9", {}, "IMAGENET1K_V1"),
        ("resnet18", {"classes": 3}, "your own weights"),
        ("tests.helpers:nothing", {}, "Cannot import"),
        ("os:getcwd", {}, r"not a torch\.nn\.Module"),
        ("missing/model.pth", {}, "no file"),
    ],
)
def test_bad_names_are_refused_by_cause(name, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        tb.load(name, **options)


def test_weights_alone_say_how_to_name_the_network(trained, tmp_path):
    torch.save(trained, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="--weights"):
        tb.load(tmp_path / "w.pth")


def test_torchvision_names_use_its_weights_and_preprocessing(monkeypatch):
    weights = torchvision.models.ResNet50_Weights.IMAGENET1K_V2
    state, asked = torchvision.models.resnet50().state_dict(), []

    def download(url, **options):
        asked.append(url)
        return state

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    source = tb.load_source("torchvision:resnet50")
    assert asked == [weights.url]
    assert torch.equal(source.module.fc.weight, state["fc.weight"])
    assert source.class_names[281] == "tabby"

    options = {"input_shape": source.input_shape, "preprocessing": source.preprocessing}
    ours = jp.load_images(sample_photograph(), jp.Classifier(lambda x: x[:, 0, 0], **options))[0]
    expected = channels_last(weights.transforms()(Image.open(sample_photograph())))
    assert_close((ours - source.mean) / source.std, expected)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def download(url, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    with pytest.raises(OSError, match=r"resnet18-\w+\.pth.*no route.*--weights"):
        tb.load("torchvision:resnet18")
