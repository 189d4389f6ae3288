"""The six networks and their checkpoints, beside the recorded results and the references."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.runtime.compilation import compile_for
from tests.helpers import assert_close, channels_first, random_array, recorded_network
from torch_bridge.loading.gabor_networks import to_module

pytestmark = pytest.mark.float32

RECORDED = {
    "lenet": (2, 1),
    "madry": (2, 1),
    "alexnet": (7, 1, 1),
    "vgg16": (3, 1, 3),
    "resnet18": (3, 1, 1),
    "wide-resnet": (4, 1, 1),
}
_apply = jax.jit(jp.Classifier.apply)


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_network_is_found_from_its_keys_and_reproduced(shared, tmp_path, name):
    arrays, state = recorded_network(shared, name)
    torch.save(
        {"state_dict": {k: torch.tensor(v) for k, v in state.items()}}, path := tmp_path / "net.pth"
    )

    run, _ = tb.load_checkpoint(path)
    assert (run.network.name, run.network.families) == (name, RECORDED[name])
    arguments = run.model, arrays["images"]
    assert_close(compile_for(_apply, *arguments, quick=True)(*arguments), arrays["logits"], 1e-4)
    module = to_module(run.network, run.weights).eval()
    assert_close(module(channels_first(arrays["images"])).detach(), arrays["logits"], 1e-4)

    written = run.network.state_dict(run.weights)
    assert list(written) == list(state) == list(module.state_dict())
    for key, value in state.items():
        np.testing.assert_allclose(written[key], value, atol=1e-6)


def test_the_authors_checkpoint(shared, mnist, tmp_path):
    path = shared / "golden/gabor_lenet_mnist.pth.tar"
    source, logits = (
        tb.load_source(path),
        np.load(path.with_name("gabor_lenet_mnist.npz"))["logits"],
    )
    converted = source.classifier()
    for model in tb.load(path), converted:
        assert_close(model(mnist.images[:100]), logits, 1e-4)

    tb.save_checkpoint(tb.load_checkpoint(path)[0], tmp_path / "ours.pth.tar")
    theirs, ours = torch.load(path), torch.load(tmp_path / "ours.pth.tar")
    assert (ours["epoch"], ours["best_acc"]) == (theirs["epoch"], theirs["best_acc"])
    torch.testing.assert_close(
        ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=0
    )
    renamed = {f"module.{key}": value for key, value in ours["state_dict"].items()}
    torch.testing.assert_close(renamed, dict(theirs["state_dict"]))


def test_a_checkpoint_is_a_model_like_any_other(tmp_path):
    """With G2 alone, other angles, and an input size that the keys do not tell."""
    network = jp.GaborNetwork(
        "lenet", (22, 26, 3), 3, (0, 2), 5, (0.4, 0.5, 0.6), 0.2, ["a", "b", "c"]
    )
    tb.save_checkpoint(jp.Training.start(network), path := tmp_path / "model.pth.tar")
    assert tb.load_checkpoint(path)[0].network == network
    source = tb.load_source(path)
    model = source.classifier()
    parity = tb.compare(source.module, model)
    assert parity and len(parity.layers) == 5, str(parity)

    images = np.random.default_rng(0).random((2, 22, 26, 3), np.float32)
    jp.save_model(model, tmp_path / "model.safetensors")
    saved = jp.load_model(tmp_path / "model.safetensors")
    assert saved.function == model.function and saved.class_names == ("a", "b", "c")
    expected = tb.reference.grad_cam(
        tb.reference.Normalized(source.module, model.mean, model.std),
        channels_first(images),
        layer=source.module.conv1,
    )
    assert_close(jp.grad_cam(saved, images, layer="conv1").saliency, expected, 1e-3)


@pytest.mark.parametrize("name", ["lenet", "resnet18"])
def test_first_weights_have_pytorchs_spread(name):
    network = jp.GaborNetwork(name, (32, 32, 3), 10, (0, 2))
    ours = network.state_dict(network.init(0))
    for key, theirs in tb.reference.networks.network(
        name, (32, 32, 3), 10, (0, 2)
    ).named_parameters():
        if theirs.numel() > 400 or "bn" in key:
            assert np.square(ours[key]).mean() == pytest.approx(
                theirs.square().mean().item(), rel=0.2
            )


def test_weights_that_do_not_fit_are_refused():
    network = jp.GaborNetwork("lenet", (28, 28, 1), 10, (1,))
    state = network.state_dict(network.init())
    faults = {
        "Missing: fc2.bias": {k: v for k, v in state.items() if k != "fc2.bias"},
        "Surplus: conv1.bias": state | {"conv1.bias": np.zeros(8)},
        "usual grid": state | {"conv1.x": random_array(1, 8, 5, 5)},
    }
    for message, faulty in faults.items():
        with pytest.raises(ValueError, match=message):
            network.weights_from(faulty)
    with pytest.raises(ValueError, match="another input shape"):
        replace(network, input_shape=(32, 32, 1)).weights_from(state)
    for changes, message in [
        ({"families": (1, 1, 1)}, "only 2"),
        ({"input_shape": (9, 9, 1)}, "too small"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(network, **changes)
