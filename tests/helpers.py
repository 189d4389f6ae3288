import json
import zlib
from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb


def tiny_module():
    """The recorded classifier's architecture, with weights large enough to give sure answers."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        module = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.SiLU(),
            nn.Conv2d(8, 16, 3, 2, 1),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(16, 10),
        )
    for parameter in module.requires_grad_(False).parameters():
        parameter *= 3
    return module.eval()


def recorded_network(shared, name):
    """A recorded network's inputs and outputs, and its made-up weights."""
    arrays, state = np.load(shared / f"golden/networks/{name}.npz"), {}
    for key, entry in json.loads((shared / f"golden/networks/{name}.json").read_text()).items():
        if entry.get("stored"):
            state[key] = arrays[f"fixed/{key}"]
            continue
        draws = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(entry["shape"])
        state[key] = np.float32(entry["mean"] + entry["std"] * draws)
    return arrays, state


def channels_first(array):
    return torch.tensor(np.asarray(array)).movedim(-1, -3).contiguous()


def channels_last(tensor):
    return tensor.detach().movedim(-3, -1).numpy()


def random_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def torch_pass(module, pixels):
    """Logits, a fixed direction, and the input gradient along it."""
    x = channels_first(pixels).requires_grad_()
    logits = module(x.clone())
    direction = random_array(*logits.shape, seed=1)
    (gradient,) = torch.autograd.grad(logits, x, torch.tensor(direction).to(logits))
    return logits.detach().numpy(), direction, channels_last(gradient)


@jax.jit
def jax_pass(model, pixels, direction):
    logits, pull_back = jax.vjp(model.apply, pixels)
    return logits, pull_back(direction)[0]


class Probe(nn.Module):
    """Any function of (N, C, H, W) as a classifier whose logits are all of its results."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x).reshape(len(x), -1) * 2


def assert_converts(module, pixels, tolerance=2e-5):
    """Both forms give PyTorch's logits and input gradient."""
    logits, direction, gradient = torch_pass(module.eval(), pixels)
    model = tb.convert(module, pixels.shape[1:])
    frozen = model.frozen()
    for form in [model] + [frozen] * (frozen.function.nodes != model.function.nodes):
        ours = jax_pass(form, pixels, direction)
        assert_close(ours[0], logits, tolerance)
        assert_close(ours[1], gradient, tolerance)
    return model


def _linear(weights, x):
    return (x.reshape(len(x), -1) - 0.5) @ weights


def linear_model(shape, classes, weights=None):
    """Quick to compile, and its worst case is known in closed form."""
    weights = random_array(int(np.prod(shape)), classes) if weights is None else weights
    return jp.Classifier(_linear, weights, input_shape=shape)


def results_in(folder):
    """The bytes of each file of a run, without its journal's times and its locks."""
    files = {file.relative_to(folder): file for file in Path(folder).rglob("*") if file.is_file()}
    return {
        name: file.read_bytes()
        for name, file in files.items()
        if name.parts[0] not in ("journal", ".locks")
    }


def output_of(process, code=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == code, output
    return output
