"""Tensors between the frameworks, where one of them has no card or no CPU backend."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_bridge as tb
from tests.helpers import assert_close, channels_first

pytestmark = pytest.mark.gpu

TYPES = torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool


def _refuse(*arguments):
    raise RuntimeError("There is no backend for this device.")


@pytest.mark.parametrize("dtype", TYPES)
def test_host_tensors_cross_without_jaxs_cpu_backend_or_pytorchs_cuda(dtype, monkeypatch):
    monkeypatch.setattr(jnp, "from_dlpack", _refuse)
    monkeypatch.setattr(torch, "from_dlpack", _refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tensor = torch.arange(6).view(2, 3).T.to(dtype)
    array = tb.to_jax(tensor)
    assert array.astype(np.float32).tolist() == tensor.float().tolist()
    torch.testing.assert_close(tb.to_tensor(array), tensor, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("current", [0, 1])
def test_a_module_on_the_second_card_converts_onto_it(module, images, current):
    with torch.cuda.device(current):
        model = tb.convert(copy.deepcopy(module).to("cuda:1"), (20, 24, 3))
    assert {d for weight in model.weights.values() for d in weight.devices()} == {jax.devices()[1]}
    assert_close(model(images), module(channels_first(images)))
