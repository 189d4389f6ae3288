"""Step for step beside the PyTorch references and AutoAttack."""

import jax
import numpy as np
import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

import jaxperturb as jp
from tests.helpers import assert_close, channels_first, channels_last
from torch_bridge.validation.attacks import replay_attack
from torch_bridge.validation.parity import pixel_module

pytestmark = pytest.mark.float32


@pytest.mark.parametrize(
    "method",
    [
        jp.PGD(steps=4),
        jp.PGD(steps=4, loss="margin", targeted=True, step_size=0.01),
        jp.PGD(steps=4, norm="l2"),
        jp.Fool(steps=4, lr=0.02),
        jp.Fool(steps=4, lr=0.02, start_noise=0.01, goal="probability", projected=False),
    ],
)
def test_several_steps_match_the_reference(method, model, module, images):
    pixels = np.clip(1.2 * images - 0.1, 0, 1)
    classes = np.argsort(model(pixels))[:, -2]
    ours, theirs = replay_attack(method, model, pixel_module(module, model), pixels, classes, 0.05)
    assert_close(ours["margin"], theirs["margin"], 1e-3)
    assert np.mean(np.abs(ours["adversarial"] - theirs["adversarial"]) > 1e-4) < 2e-3


@pytest.mark.parametrize(("norm", "eps", "dlr"), [("linf", 0.2, False), ("l2", 3.0, True)])
def test_apgd_takes_autoattacks_path(norm, eps, dlr, model, module, images):
    method, labels = (
        jp.APGD(steps=30, norm=norm, loss="dlr" if dlr else "cross-entropy"),
        model(images).argmax(1),
    )

    @jax.jit
    @jax.vmap
    def run(image, label):
        start = method.init(model, image, label, eps=eps)
        end, _ = jax.lax.scan(lambda state, _: method.step(model, state), start, length=31)
        memory = end.optimizer_state[1]
        return start.params, memory.peak, memory.step_size, start.task.data["aim"]

    start, peak, step_size, rival = jax.device_get(run(images, labels))
    kind = APGDAttack_targeted if dlr else APGDAttack
    peer = kind(
        pixel_module(module, model), n_iter=30, norm=norm.capitalize(), eps=eps, device="cpu"
    )
    peer.init_hyperparam(channels_first(images))
    peer.y_target = torch.tensor(rival).long() if dlr else None
    theirs, *_ = peer.attack_single_run(
        channels_first(images), torch.tensor(np.asarray(labels)).long(), channels_first(start)
    )
    assert rival.tolist() == np.argsort(model(images))[:, -2].tolist()
    assert (step_size < 2 * eps).any()
    assert np.median(np.abs(peak - channels_last(theirs)).mean((1, 2, 3))) < 1e-4
