"""`load` and `load_source`, on every form of name and file that they take."""

import argparse
import copy
import inspect
import os
import re

import huggingface_hub
import numpy as np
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

pytestmark = pytest.mark.float32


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
    """Unpickling it creates a folder, which shows that the file's code has run."""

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


@pytest.mark.parametrize("form", ["export", "export with any batch", "pickle"])
def test_files_that_hold_a_network(module, images, tmp_path, form):
    module = copy.deepcopy(module)
    x = channels_first(images)
    path = tmp_path / "m.pt2"
    if form == "pickle":
        torch.save(module, path)
    else:
        batch = [{0: torch.export.Dim("batch")}] if "any" in form else None
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=batch), path)
    with pytest.raises(ValueError, match="trust_code"):
        tb.load(path)
    model = tb.load(path, trust_code=True, input_shape=(20, 24) if form == "pickle" else None)
    assert_close(model(images), module(x))
    assert "2" in [layer.name for layer in model.layers()]


def test_a_function_that_builds_the_network(module, images):
    model = tb.load("tests.helpers:tiny_module", input_shape=(20, 24), mean=0.5, std=2)
    assert_close(model(images), module((channels_first(images) - 0.5) / 2))


def test_load_takes_every_argument_of_load_source():
    assert inspect.signature(tb.load).parameters == inspect.signature(tb.load_source).parameters


@pytest.mark.parametrize("option", [{"mean": 0}, {"pretrained": False}])
def test_a_saved_model_refuses_what_only_a_conversion_can_change(model, tmp_path, option):
    jp.save_model(model, tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match=f"{next(iter(option))}` cannot change"):
        tb.load(tmp_path / "m.safetensors", **option)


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
    state = torchvision.models.resnet50().state_dict()
    asked = []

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


def scaled(state, factor):
    return {
        key: value * factor if value.is_floating_point() else value for key, value in state.items()
    }


@pytest.mark.parametrize(
    ("content", "key", "factor", "note"),
    [
        (lambda s: {"net": s, "best": np.float32(0.9), "curve": np.arange(3.0)}, None, 1, None),
        (
            lambda s: {"weights": prefixed("backbone.", s), "optimizer": {"m": torch.ones(1)}},
            None,
            1,
            None,
        ),
        (lambda s: prefixed("1.", s) | {"0.mean": torch.ones(3)}, None, 1, "also holds 0.mean"),
        (lambda s: {"ema": scaled(s, 2), "student": s}, None, 1, "'student' are taken.* ema"),
        (
            lambda s: {"model": s, "model_ema": scaled(s, 2)},
            "model_ema",
            2,
            "'model_ema' are taken",
        ),
        (lambda s: s | prefixed("swa.module.", scaled(s, 2)), "swa", 2, "'swa.module' are taken"),
    ],
)
def test_the_weights_are_found_beside_other_things(trained, tmp_path, content, key, factor, note):
    torch.save(content(trained), tmp_path / "w.pt")
    source = tb.load_source("test_resnet", weights=tmp_path / "w.pt", weights_key=key, classes=3)
    torch.testing.assert_close(source.module.state_dict(), scaled(trained, factor))
    if note is None:
        assert not source.notes
    else:
        (only_note,) = source.notes
        assert re.search(note, only_note)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xef\xbb\xbf\n<?xml version='1.0'?><Error>AccessDenied</Error>", "a web page"),
        (b'{"error": "quota exceeded"}', "JSON"),
        (b"404: Not Found", "no format that PyTorch writes"),
        (b"", "empty"),
        (b"\x80\x02}q\x00(X\x01\x00", "damaged"),
    ],
)
@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_a_failed_download_is_named_without_advice_to_trust_it(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        tb.load(tmp_path / name)
    assert "trust" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("channels", [1, 5])
def test_torchvision_networks_take_other_channel_counts(tmp_path, channels):
    network = torchvision.models.squeezenet1_1(num_classes=2).eval()
    network.features[0] = torch.nn.Conv2d(channels, 64, 3, 2)
    torch.save(network.state_dict(), tmp_path / "w.pt")
    options = {"weights": tmp_path / "w.pt", "classes": 2, "input_shape": (32, 32, channels)}
    source = tb.load_source("torchvision:squeezenet1_1", **options)
    x = torch.rand(1, channels, 32, 32)
    assert torch.equal(source.module(x), network(x))
    assert source.classifier().input_shape == (32, 32, channels)


def test_a_class_in_a_python_file_with_several_outputs(tmp_path):
    (tmp_path / "sizes_beside.py").write_text("CLASSES = 4")
    (tmp_path / "my net.py").write_text(
        "import torch, sizes_beside\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.flatten(1)[:, :2], x.flatten(1)[:, :sizes_beside.CLASSES]\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit('training')\n"
    )
    name = f"{tmp_path}/my net.py:Net"
    assert tb.load(name, input_shape=(5, 5), output=1).class_count() == 4
    with pytest.raises(tb.ConversionError, match="no output 2"):
        tb.load(name, input_shape=(5, 5), output=2)


def test_a_backbone_is_refused_unless_its_features_are_wanted():
    backbone = timm.create_model("test_resnet", num_classes=0)
    with pytest.raises(tb.ConversionError, match="backbone without a head"):
        tb.convert(backbone, (32, 32, 3))
    assert (
        tb.convert(backbone, (32, 32, 3), task="regression").class_count() == backbone.num_features
    )


def test_downloaded_weights_load_without_asking_the_hub(resnet18_source, monkeypatch):
    attempts = []

    def refuse(*address, **options):
        attempts.append(address)
        raise OSError("This test has no network.")

    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    huggingface_hub.close_session()  # or a connection that is still open would serve
    assert torch.equal(
        tb.load_source("resnet18.a1_in1k").module.fc.bias, resnet18_source.module.fc.bias
    )
    assert attempts == []
