"""What a GPU would be given, checked ahead of time on a machine without one."""

import re
from collections import namedtuple

import jax
import numpy as np
import pytest
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model import frozen
from jaxperturb.model.graph.freeze import freeze
from jaxperturb.runtime import compilation as compiled

CARD = namedtuple("Card", "platform")("gpu")
IMAGES = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
# These run before a driver's main program.
PREPARATIONS = {"predict_chunk", "begin", "admit", "regroup", "_already_won", "probes"}
CALLS = {
    "pixel_mask": lambda m: jp.pixel_mask(m, IMAGES, steps=1),
    "meaningful": lambda m: jp.meaningful_perturbation(m, IMAGES, steps=1),
    "extremal": lambda m: jp.extremal_perturbation(m, IMAGES, steps=1),
    "grad_cam": lambda m: jp.grad_cam(m, IMAGES),
    "score_maps": lambda m: jp.score_maps(m, IMAGES, IMAGES[..., 0], steps=1),
    "pgd": lambda m: jp.pgd(m, IMAGES, steps=1),
    "apgd": lambda m: jp.apgd(m, IMAGES, steps=1, norm="l2"),
    "fool": lambda m: jp.fool(m, IMAGES, 1, steps=1),
    "train_patch": lambda m: jp.train_patch(m, IMAGES, 1, size=4, steps=1, max_angle=10),
    "remove_patch": lambda m: jp.remove_patch(m, IMAGES),
    "bfloat16": lambda m: jp.pgd(m.with_bfloat16(), IMAGES, steps=1),
}


class _Exported(Exception):
    pass


@pytest.fixture(scope="module")
def network():
    block = (
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.MaxPool2d(2),
    )
    return tb.convert(nn.Sequential(*block, nn.Flatten(), nn.Linear(1152, 4)), (16, 16, 3))


@pytest.mark.parametrize("name", CALLS)
def test_a_drivers_program_has_plain_convolutions_and_stays_on_the_card(name, network, monkeypatch):
    compile_for, put = compiled.compile_for, jax.device_put

    def freeze_for_card(graph, weights, device, **job):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "device_put", lambda weights, card: put(weights, device))
            return freeze(graph, weights, CARD, **job)

    def export(function, *args, **static):
        if function.__name__ in PREPARATIONS:
            return compile_for(function, *args, **static)
        raise _Exported(
            jax.export.export(function, platforms=["cuda"])(*args, **static).mlir_module()
        )

    monkeypatch.setattr(frozen, "freeze", freeze_for_card)
    monkeypatch.setattr(compiled, "compile_for", export)
    with pytest.raises(_Exported) as exported:
        CALLS[name](jax.tree.map(lambda weight: weight, network))  # a copy without frozen forms
    text, kind = str(exported.value), "bf16" if name == "bfloat16" else "f32"
    assert re.search(rf"stablehlo\.convolution.*tensor<3x3x32x32x{kind}>", text)
    assert "callback" not in text and "outfeed" not in text
