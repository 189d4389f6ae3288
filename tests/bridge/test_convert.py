"""`convert`: which modules and outputs it takes, and how it refuses the others."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch
from torch import nn

import torch_bridge as tb
from tests.helpers import Probe, assert_close, channels_first

pytestmark = pytest.mark.float32

SHAPE = (20, 24, 3)


class Then(nn.Module):
    """A module, and then a function of its output."""

    def __init__(self, module, function):
        super().__init__()
        self.body, self.function = module, function

    def forward(self, x):
        return self.function(self.body(x))


def test_neither_side_sees_the_others_later_changes(module, images):
    module = copy.deepcopy(module)
    expected = module(channels_first(images))
    model = tb.convert(module, SHAPE)
    for parameter in module.parameters():
        parameter.zero_()
    tb.to_tensor(model.weights["6.bias"]).zero_()
    assert_close(model(images), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_weights_on_a_gpu_stay_there(module, images):
    model = tb.convert(copy.deepcopy(module).cuda(), SHAPE)
    assert {d.platform for weight in model.weights.values() for d in weight.devices()} == {"gpu"}
    assert_close(model(images), module(channels_first(images)))


def test_a_module_in_train_mode_converts_as_in_eval_mode_and_is_left_as_it_was(images):
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval(), nn.Flatten(), nn.Dropout()
    )
    module(torch.rand(4, 3, 20, 24))
    before = copy.deepcopy(module)
    model = tb.convert(module, SHAPE)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_close(model(images), before.eval()(channels_first(images)).detach())


def test_a_buffer_that_forward_changes_is_left_alone(module):
    counting = Then(module, lambda logits: logits + 0 * counting.calls.add_(1))
    counting.register_buffer("calls", torch.zeros(()))
    tb.convert(counting, SHAPE)
    assert counting.calls == 0


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda m: torch.compile(m, backend="eager"),
        lambda m: m.double(),
        lambda m: m.to(memory_format=torch.channels_last),
    ],
)
def test_wrapped_and_recast_modules(module, images, wrap):
    model = tb.convert(wrap(copy.deepcopy(module)), SHAPE)
    assert_close(model(images), module(channels_first(images)))


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


Pair = namedtuple("Pair", "aux logits")


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        (lambda z: z.softmax(1), None),
        (lambda z: z[..., None, None].softmax(1).flatten(1), None),
        (lambda z: z.sigmoid(), None),
        (lambda z: z[..., None, None], None),
        (lambda z: z.squeeze(), None),
        (lambda z: (z,), None),
        (lambda z: (z[..., None, None] * 2, z, None), None),
        (lambda z: {"features": z * 2, "logits": z}, None),
        (lambda z: {"out": z}, None),
        (lambda z: Output(z * 2, z), None),
        (lambda z: Pair(z * 2, z), None),
        (lambda z: (z * 2, z), 1),
        (lambda z: {"a": z * 2, "b": z}, "b"),
    ],
)
def test_the_logits_are_found_in_any_output(module, images, ending, output):
    model = tb.convert(Then(module, ending), SHAPE, output=output)
    assert_close(model.apply(images), module(channels_first(images)))


@pytest.mark.parametrize("ending", [lambda z: z[:, :1], lambda z: z[:, 0].sigmoid()])
def test_one_output_becomes_two_classes(module, images, ending):
    model = tb.convert(Then(module, ending), SHAPE)
    assert_close(
        jax.nn.softmax(model(images))[:, 1], module(channels_first(images))[:, 0].sigmoid()
    )


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda z: (z, z * 2), "several tensors.*`output`"),
        (lambda z: z.view(-1, 2, 5), r"shape \(1, 2, 5\)"),
        (lambda z: torch.ones_like(z), "does not depend on the image"),
        (lambda z: z if z.sum() > 0 else -z, "control flow"),
        (lambda z: z + torch.poisson(z.abs()), "is random, in a way"),
        (lambda z: z + torch.randint(3, (10,)), "is random, in a way"),
        (lambda z: -z if torch.rand(()) < 0.2 else z, "branch on a draw|control flow"),
    ],
)
def test_what_is_not_a_classifier_is_refused_by_cause(module, ending, message):
    with pytest.raises(tb.ConversionError, match=message):
        tb.convert(Then(module, ending), SHAPE)


def test_an_unsupported_operator_is_named_with_its_module(module):
    network = nn.Sequential(module, nn.Sequential(nn.ReLU(), Probe(torch.special.bessel_j0)))
    with pytest.raises(tb.UnsupportedOperatorError, match=r"bessel_j0.*'1\.1' \(Probe\)"):
        tb.convert(network, SHAPE)


def test_batch_statistics_are_refused():
    network = Probe(nn.BatchNorm2d(3, track_running_stats=False))
    with pytest.raises(tb.UnsupportedOperatorError, match=r"BatchNorm2d.*batch statistics"):
        tb.convert(network, SHAPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": (3, 224, 224)}, "height, width, channels"),
        ({"input_shape": (3, 20, 24)}, r"\(H, W, C\) = \(3, 20, 24\)"),
        ({"mean": (0.5, 0.5)}, "mean has 2 values"),
        ({"std": 0}, "std cannot be"),
        ({"class_names": ["a", "b"]}, "2 class names for 10 classes"),
    ],
)
def test_bad_arguments_are_named(module, arguments, message):
    with pytest.raises(ValueError, match=message):
        tb.convert(module, **{"input_shape": SHAPE} | arguments)


def test_equal_architectures_share_a_compilation(module, images, compilations):
    tb.convert(module, SHAPE, class_names=list("abcdefghij"))(images)
    compilations.clear()
    other = copy.deepcopy(module)
    other[6].bias += 1
    logits = np.asarray(tb.convert(other, SHAPE)(images))
    assert compilations == []
    assert_close(logits, other(channels_first(images)))
