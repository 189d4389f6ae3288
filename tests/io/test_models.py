import json

import numpy as np
import pytest
import torchvision
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.ops.backend import default_device, is_gpu


def test_a_saved_model_comes_back_whole(tmp_path):
    how = jp.Preprocessing((40, 44), "squash", "bicubic")
    module = torchvision.models.mobilenet_v3_small(num_classes=3)
    model = tb.convert(module, (32, 36, 3), 0.5, (1, 2, 3), class_names="aßc", preprocessing=how)
    jp.save_model(model, tmp_path / "m.safetensors")
    for loaded in (jp.load_model(tmp_path / "m.safetensors"), tb.load(tmp_path / "m.safetensors")):
        assert loaded.tree_flatten()[1] == model.with_task("softmax").tree_flatten()[1]
        assert loaded.weights.keys() == model.weights.keys()
        assert all(np.array_equal(loaded.weights[name], w) for name, w in model.weights.items())


def rewritten(model_file, path, change):
    with safe_open(model_file, "numpy") as file:
        description = json.loads(file.metadata()["jaxperturb"])
    change(description)
    save_file(load_file(model_file), path, metadata={"jaxperturb": json.dumps(description)})
    return path


def test_files_that_cannot_be_loaded_say_why(model_file, tmp_path):
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        jp.load_model(rewritten(model_file, tmp_path / "a", lambda d: d.update(format=99)))
    with pytest.raises(ValueError, match="operator 'eval'"):
        jp.load_model(
            rewritten(
                model_file, tmp_path / "b", lambda d: d["graph"]["nodes"][0].__setitem__(1, "eval")
            )
        )
    (tmp_path / "c").write_bytes(model_file.read_bytes()[:-10])
    with pytest.raises(ValueError, match="damaged"):
        jp.load_model(tmp_path / "c")


def test_only_the_plain_form_of_a_converted_model_is_saved(model, tmp_path):
    with pytest.raises(ValueError, match="frozen"):
        jp.save_model(model.frozen(bfloat16=is_gpu(default_device())), tmp_path / "m")
    with pytest.raises(TypeError, match="converted"):
        jp.save_model(jp.Classifier(lambda x: x.mean((1, 2))), tmp_path / "m")
    assert not list(tmp_path.iterdir())
