"""A plain JAX function and a Flax module give what the converted module gives, in every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxperturb as jp
from tests.helpers import assert_close

pytestmark = pytest.mark.float32

PADDING = ((1, 1), (1, 1))


@jax.jit
def function(weights, x):
    for layer in ("0", "2"):
        x = lax.conv_general_dilated(
            x,
            weights[f"{layer}.weight"],
            (2, 2),
            PADDING,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        x = jax.nn.silu(
            checkpoint_name(x + weights[f"{layer}.bias"][None, None, None], f"conv{layer}")
        )
    return x.mean((1, 2)) @ weights["6.weight"] + weights["6.bias"][None]


def flax_network(weights):
    class Network(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.conv0 = nnx.Conv(3, 8, (3, 3), 2, padding=PADDING, rngs=rngs)
            self.conv2 = nnx.Conv(8, 16, (3, 3), 2, padding=PADDING, rngs=rngs)
            self.norm = nnx.BatchNorm(16, epsilon=0, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.head = nnx.Linear(16, 10, rngs=rngs)
            for name, layer in (("0", self.conv0), ("2", self.conv2), ("6", self.head)):
                layer.kernel[...] = weights[f"{name}.weight"]
                layer.bias[...] = weights[f"{name}.bias"]

        def __call__(self, x):
            x = nnx.silu(self.norm(self.conv2(nnx.silu(self.conv0(x)))))
            return self.head(self.dropout(x.mean((1, 2))))

    return Network()


@pytest.fixture(scope="module", params=["function", "flax"])
def native(request, model):
    """The converted model again, written in JAX or in Flax."""
    if request.param == "function":
        return jp.Classifier(function, model.weights, mean=model.mean, std=model.std)
    return jp.Classifier(flax_network(model.weights), mean=model.mean, std=model.std)


@pytest.mark.parametrize("explain", [jp.pixel_mask, jp.meaningful_perturbation])
@pytest.mark.slow
def test_mask_methods(native, model, images, explain):
    ours, expected = (explain(m, images, steps=3, mask_init=0.8) for m in (native, model))
    assert_close(ours.history["loss"], expected.history["loss"], 1e-4)


@pytest.mark.parametrize(("layer", "converted"), [(None, None), ("conv0", "0")])
def test_grad_cam(native, model, images, layer, converted):
    expected = jp.grad_cam(model, images, layer=converted).saliency
    assert_close(jp.grad_cam(native, images, layer=layer).saliency, expected, 1e-4)


def test_named_layers(native, model, images):
    assert_close(native.activations(images, "conv2"), model.activations(images, "2"))


def test_a_flax_module_is_copied_and_left_in_its_mode(model, images):
    network = flax_network(model.weights)
    native = jp.Classifier(network)
    before = np.asarray(native(images))
    network.head.bias[...] = jnp.ones(10)
    assert_close(native(images), before)
    assert not network.dropout.deterministic
    assert type(network.conv0).__module__.startswith("flax")
