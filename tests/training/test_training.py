from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.ops.training import dropout
from jaxperturb.training.result import EpochLog
from jaxperturb.training.step import augment
from tests.helpers import assert_close, channels_first
from torch_bridge.loading.gabor_networks import to_module

pytestmark = pytest.mark.float32


def _data(network, count):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (count, *network.input_shape), np.uint8)
    return jp.Dataset(images, random.integers(0, network.classes, count))


@pytest.mark.optimised
@pytest.mark.parametrize(
    "network",
    [
        jp.GaborNetwork("lenet", (18, 20, 1), 3, (2,), 3),
        jp.GaborNetwork("wide-resnet", (8, 8, 3), 3, (1, 0, 2), 2, depth=10, widening=1, dropout=0),
    ],
    ids=lambda network: network.name,
)
def test_sgd_matches_the_reference_and_hands_over_to_it(network, tmp_path):
    """An epoch is one batch here, so the order of the images does not matter."""
    recipe = jp.Recipe(4, 8, lr=0.05, schedule=[2], gamma=0.5, weight_decay=0.1, beta=0.3)
    data, start = _data(network, 8), jp.Training.start(network)
    runs = list(jp.train(start, data, data, recipe))

    module = to_module(network, start.weights)
    optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9, weight_decay=0.1)
    pixels, labels = channels_first(data.images) / 255, torch.tensor(data.labels)
    for run, lr in zip(runs, [0.05, 0.05, 0.025, 0.025], strict=True):
        if run.epochs == 4:  # PyTorch resumes from our checkpoint, momentum included
            tb.save_checkpoint(runs[2], tmp_path / "ours.pth.tar", vars(recipe))
            saved = torch.load(tmp_path / "ours.pth.tar")
            module.load_state_dict(saved["state_dict"])
            optimizer = torch.optim.SGD(module.parameters())
            optimizer.load_state_dict(saved["optimizer"])
        else:
            optimizer.param_groups[0]["lr"] = lr
        loss = functional.cross_entropy(module.train()(pixels), labels)
        sigmas = torch.cat([p.flatten() for key, p in module.named_parameters() if "sigmas" in key])
        optimizer.zero_grad()
        (loss - 0.3 * sigmas.square().mean()).backward()
        optimizer.step()

        valid = functional.cross_entropy(module.eval()(pixels), labels)
        assert run.log[-1][:3] == pytest.approx((lr, loss.item(), valid.item()), rel=1e-3)
        ours = network.state_dict(run.weights, run.steps)
        for key, theirs in module.state_dict().items():
            np.testing.assert_allclose(ours[key], theirs, atol=2e-4, rtol=1e-3, err_msg=key)


def test_adversarial_training_sees_harder_images():
    network = jp.GaborNetwork("lenet", (18, 20, 1), 3, (2,), 3)
    data = _data(network, 8)
    hard = jp.Recipe(1, 8, adversarial=True, adversarial_eps=0.3, adversarial_steps=5)
    (plain,), (attacked,) = (jp.train(network, data, data, r) for r in (jp.Recipe(1, 8), hard))
    assert attacked.log[0].train_loss > plain.log[0].train_loss + 0.01


def test_a_training_shows_its_last_epoch_and_plots_its_log():
    start = jp.Training.start(jp.GaborNetwork("lenet", (18, 20, 1), 3))
    log = EpochLog(0.1, 2.0, 1.5, 40.0, 50.0), EpochLog(0.1, 1.0, 0.75, 70.0, 80.0)
    training = replace(start, epochs=5, log=log)
    assert repr(training) == "Training(lenet, 5 epochs, train loss 1, valid accuracy 80.00%)"
    curves = [line.get_xydata().tolist() for axes in training.plot().axes for line in axes.lines]
    assert curves == [[[4, a], [5, b]] for a, b in [(2, 1), (1.5, 0.75), (40, 70), (50, 80)]]


def test_augmentation_is_every_shift_over_zeros_and_its_mirror():
    image = np.arange(1, 73, dtype=np.uint8).reshape(8, 9, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[top : top + 8, left : left + 9] for top in range(3) for left in range(3)]
    for how, expected in {"crop": crops, "crop-flip": crops + [c[:, ::-1] for c in crops]}.items():
        found = jax.jit(augment, static_argnums=2)(np.stack([image] * 300), jax.random.key(0), how)
        assert {x.tobytes() for x in np.asarray(found)} == {x.tobytes() for x in expected}


def test_dropout_keeps_the_mean_and_differs_between_layers():
    ones, key = np.ones((100, 100), np.float32), jax.random.key(0)
    first, second = (np.asarray(dropout(ones, key, rate=0.3, stream=s)) for s in (0, 1))
    assert_close(np.unique(first), [0, 1 / 0.7])
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.09, abs=0.01)
