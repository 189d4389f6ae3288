import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.cli import model_cache
from tests.helpers import output_of
from torch_bridge.loading.zoo import Source


@pytest.fixture
def conversions(tmp_path, monkeypatch, model):
    """Each request that reaches PyTorch. The hub is a mock, whose commit is in a file."""
    monkeypatch.setenv("JAXPERTURB_CACHE", str(tmp_path / "cache"))
    requests, commit = [], tmp_path / "commit"
    commit.write_text("first")

    def load_source(name, **keywords):
        requests.append(name)
        return Source(torch.nn.Identity(), (), repository="owner/net")

    def download(repository, name, **options):
        return str(tmp_path / commit.read_text() / name)

    monkeypatch.setattr(tb, "load_source", load_source)
    monkeypatch.setattr(Source, "classifier", lambda self: model)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)  # a hit asks no network
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", download)
    return requests


def _flip_last_weight(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 128]))


def test_only_the_same_request_weights_commit_and_code_hit(
    conversions, tmp_path, monkeypatch, model
):
    (weights := tmp_path / "mine.pt").write_bytes(b"one")
    (tmp_path / "transformers").mkdir()
    (code := tmp_path / "transformers/__init__.py").write_text("")
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    keywords = {"weights": weights}
    changes = [
        lambda: None,
        lambda: weights.write_bytes(b"two"),
        lambda: keywords.update(mean=[0.5]),
        lambda: (tmp_path / "commit").write_text("second"),
        lambda: code.write_text("# edited"),
        lambda: [file.write_bytes(b"torn") for file in tmp_path.glob("cache/*/*.safetensors")],
        lambda: [_flip_last_weight(file) for file in tmp_path.glob("cache/*/*.safetensors")],
        lambda: [file.write_text("{}") for file in tmp_path.glob("cache/*/*.json")],
    ]
    for count, change in enumerate(changes, 1):
        change()
        _, kept = (model_cache.load_converted("owner/net", keywords, False)[0] for _ in range(2))
        assert len(conversions) == count
    assert kept is not model and kept.function == model.function
    assert all(np.array_equal(kept.weights[name], w) for name, w in model.weights.items())


@pytest.mark.parametrize(("name", "trust"), [("my.nets:build", False), ("net", True), (".", False)])
def test_models_that_depend_on_other_code_or_files_are_not_kept(conversions, name, trust):
    for _ in range(2):
        model_cache.load_converted(name, {}, trust)
    assert len(conversions) == 2


def test_the_models_that_were_used_last_stay(conversions, monkeypatch, model_file):
    monkeypatch.setattr(model_cache, "MAX_MODEL_BYTES", 1.5 * model_file.stat().st_size)
    for name in ("a", "b", "b", "a"):
        assert isinstance(model_cache.load_converted(name, {}, False)[0], jp.Classifier)
    assert conversions == ["a", "b", "a"]


def test_help_imports_no_framework():
    code = "import sys, jaxperturb.cli.app; print({'jax', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_a_damaged_program_cache_heals(launch, photo, model_file, tmp_path):
    def explain(out):
        options = "--model", model_file, "--method", "grad-cam", "--figures", 0, "--out", out
        return output_of(launch("explain", "a.png", *options, JAXPERTURB_CACHE="cache"))

    photo("a.png")
    explain("first")
    first, *others = programs = sorted(tmp_path.glob("cache/programs/*-cache"))
    Path(str(first).removesuffix("cache") + "atime").unlink()  # as a full disk leaves it
    for program in others:
        program.write_bytes(bytes(program.stat().st_size))
    assert others and "Error" not in explain("second")
    assert sorted(tmp_path.glob("cache/programs/*-cache")) == programs
    assert all(any(program.read_bytes()) for program in programs)
