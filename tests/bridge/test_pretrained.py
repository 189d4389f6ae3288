"""Published ResNets, converted, give what they give in PyTorch on real photographs."""

import copy
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close, channels_last, jax_pass, relative_error, torch_pass
from torch_bridge.reference import Normalized

pytestmark = pytest.mark.float32


@pytest.fixture(
    scope="module",
    params=["resnet18.a1_in1k", pytest.param("resnet50.a1_in1k", marks=pytest.mark.slow)],
)
def pretrained(request):
    source = tb.load_source(request.param)
    return request.param, source.module.requires_grad_(False), source.classifier()


@pytest.mark.optimised
@pytest.mark.slow
def test_top1_from_the_files_is_timms(pretrained, shared, photographs):
    name, _, model = pretrained
    expected = json.loads((shared / "golden/imagenet200_top1.json").read_text())[name]
    assert model(jp.load_images(photographs, model)).argmax(1).tolist() == expected


@pytest.mark.slow
def test_logits_and_gradients_are_as_good_as_torchs(pretrained, photographs):
    _, module, model = pretrained
    pixels = jp.load_images(photographs[:4], model)
    in_float32 = Normalized(module, model.mean, model.std)
    logits, direction, gradient = torch_pass(in_float32, pixels)
    _, _, exact = torch_pass(copy.deepcopy(in_float32).double(), pixels.astype(np.float64))
    for form in (model, model.frozen()):
        as_for_users = {"xla_backend_optimization_level": 3}  # rounding is the subject here
        program = jax_pass.lower(form, pixels, direction).compile(as_for_users)
        our_logits, our_gradient = program(form, pixels, direction)
        assert_close(our_logits, logits, 1e-4)
        # ReLU ties alone make about 3e-3, in whichever implementation happens to meet them.
        assert relative_error(our_gradient, exact) < 3 * max(relative_error(gradient, exact), 3e-3)


@pytest.mark.slow
def test_preprocessing_is_timms_to_the_bit(resnet18, resnet18_source, photographs):
    config = timm.data.resolve_data_config(model=resnet18_source.module)
    transform = timm.data.create_transform(**config, normalize=False)
    expected = torch.stack([transform(Image.open(p).convert("RGB")) for p in photographs[:40]])
    levels = (jp.load_images(photographs[:40], resnet18) * 255).round()
    assert levels.tolist() == channels_last(expected).tolist()


def test_class_names_are_imagenets(resnet18):
    assert resnet18.class_names[281] == "tabby, tabby cat"
