"""A module's custom gradient is kept. Any other difference from its trace is refused by name."""

import random

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import (
    Probe,
    assert_close,
    assert_converts,
    channels_first,
    jax_pass,
    random_array,
    torch_pass,
)

pytestmark = pytest.mark.float32

SHAPE = (6, 7, 3)
PIXELS = random_array(3, *SHAPE)


class ClippedSign(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gradient = gradient.clone()
        gradient[(x > 0.8) | (x < -0.5)] = 0
        return gradient


class Reversed(Function):
    """In the newer style, with a number among its arguments."""

    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(context, inputs, output):
        context.strength = inputs[1]

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Guided(Function):
    """Its backward pass is not linear in the gradient."""

    @staticmethod
    def forward(context, x):
        y = x.relu()
        context.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return gradient.relu() * (context.saved_tensors[0] > 0)


class Crossed(Function):
    """It has two inputs and two outputs."""

    @staticmethod
    def forward(context, a, b):
        return a.floor(), (a + b).round()

    @staticmethod
    def backward(context, first, second):
        return 2 * second + first, first - second


class Substitute(Function):
    """BPDA, which differentiates a smooth surrogate."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(torch.tanh(3 * x), x, gradient)


class SubstituteByBackward(Substitute):
    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].data.clone()
        x.requires_grad = True
        with torch.enable_grad():
            x.sigmoid().backward(2 * gradient)
        return x.grad


class BinaryConv(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(ClippedSign.apply(x), ClippedSign.apply(self.weight), self.bias)


def straight_through(x):
    with torch.no_grad():
        step = x.round() - x
    return x + step


@pytest.mark.parametrize(
    "function",
    [
        ClippedSign.apply,
        lambda x: Reversed.apply(x.sin(), 0.5),
        Guided.apply,
        lambda x: torch.cat(Crossed.apply(x, x.cos()), 1),
        Substitute.apply,
        SubstituteByBackward.apply,
        straight_through,
        nn.Sequential(BinaryConv(3, 4, 3), nn.BatchNorm2d(4, 25), BinaryConv(4, 2, 1)),
    ],
)
def test_the_modules_gradient_is_kept_and_saved(function, tmp_path):
    module = Probe(function).eval()
    jp.save_model(assert_converts(module, PIXELS), tmp_path / "model")
    _, direction, gradient = torch_pass(module, PIXELS)
    assert np.abs(gradient).max() > 0
    assert_close(jax_pass(jp.load_model(tmp_path / "model"), PIXELS, direction)[1], gradient)


def test_pgd_through_a_quantiser_is_as_strong_as_foolboxs(module, images):
    import foolbox

    class Quantise(Function):
        forward = staticmethod(lambda context, x: (x * 15).round() / 15)
        backward = staticmethod(lambda context, gradient: gradient)

    class Defended(nn.Sequential):
        def forward(self, x):
            return super().forward((Quantise.apply(x) - 0.5) / 0.2)

    network = Defended(*module).eval()
    pixels = np.random.default_rng(1).random((64, *images.shape[1:]), np.float32)
    labels, radii = network(channels_first(pixels)).argmax(1), [0.02, 0.05]
    attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / 40)
    peer = foolbox.PyTorchModel(network, (0, 1), device="cpu")
    theirs = attack(peer, channels_first(pixels), labels, epsilons=radii)[2].sum(1)
    model = tb.convert(network, images.shape[1:])
    for eps, successes in zip(radii, theirs.tolist(), strict=True):
        result = jp.pgd(model, pixels, labels.numpy(), eps=eps)
        assert result.success.sum() >= successes - 1
        assert (
            network(channels_first(result.adversarial)).argmax(1) != labels
        ).tolist() == result.success.tolist()
    assert 0 < theirs[0] < theirs[1]


def test_no_grad_around_a_whole_backbone_is_ignored():
    model = tb.convert(Probe(torch.no_grad()(torch.sin)), SHAPE)
    assert_close(jax.grad(lambda x: model.apply(x).sum())(PIXELS), 2 * np.cos(PIXELS))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


class Rarely(nn.Module):
    def forward(self, x):
        return x.flip(3) if random.random() < 0.3 else x


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return x * float(self.generator.uniform(0.5, 2))


class TensorHook(nn.Module):
    def forward(self, x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient / 2)
        return y * 3


def with_backward_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grad_input, grad_output: (grad_input[0].relu(),))
    return layer


class ThroughNumpy(Function):
    forward = staticmethod(lambda context, x: torch.from_numpy(np.rint(x.detach().numpy())))
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Counting, r"scores.*'1' \(Counting\)"),
        (Rarely, r"scores.*'1' \(Rarely\)"),
        (Noisy, r"scores.*'1' \(Noisy\)"),
        (TensorHook, r"gradient is \d+% away.*'1' \(TensorHook\)"),
        (with_backward_hook, r"gradient.*'1' \(Tanh\)"),
        (lambda: Probe(ThroughNumpy.apply), "autograd Function: ThroughNumpy"),
    ],
)
def test_a_difference_from_the_trace_is_refused_with_its_module(make, message):
    random.seed(0)
    module = nn.Sequential(nn.Conv2d(3, 2, 3), make(), nn.Flatten(), nn.Linear(40, 3))
    with pytest.raises(tb.ConversionError, match=message):
        tb.convert(module, SHAPE)
    assert all(not buffer.any() for buffer in module.buffers())


def test_harmless_draws_and_hooks_convert():
    def layer_drop(x):
        return x if random.random() < 0 else x.sin()

    module = Probe(layer_drop)
    module.register_forward_hook(lambda _, inputs, output: output + 1)
    assert_converts(module, PIXELS)


def test_control_flow_on_constants_is_followed():
    class Calibrated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scales", torch.tensor([0.0, 2.0, 3.0]))

        def forward(self, x):
            for scale in self.scales:
                x = x * scale.item() if scale > 0 else x + 1
            return x.flatten(1)

    assert_converts(Calibrated(), PIXELS)


def test_a_module_from_inference_mode_converts_within_it():
    with torch.inference_mode():
        module = nn.Sequential(nn.Flatten(), nn.Linear(126, 2))
        assert_close(tb.convert(module, SHAPE).apply(PIXELS), module(channels_first(PIXELS)))


def test_only_parameters_have_gradients():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.token = nn.BatchNorm2d(3), nn.Parameter(torch.ones(1))
            self.register_buffer("std", torch.full((3, 1, 1), 0.5))

        def forward(self, x):
            x = nn.functional.interpolate(self.norm(x / self.std), (4, 4), mode="bilinear")
            return x.flatten(1) + self.token.exp()

    model = tb.convert(Net(), SHAPE)
    gradients = jax.grad(lambda m: (m.apply(PIXELS) ** 2).sum(), allow_int=True)(model).weights
    nonzero = {name: g for name, g in gradients.items() if g.dtype == "f" and g.any()}
    assert {"std", "norm.running_mean", "norm.running_var"} <= gradients.keys()
    assert {name.partition("#")[0] for name in nonzero} == {"norm.weight", "norm.bias", "constant"}
    assert sum(gradient.size for gradient in nonzero.values()) == 7
