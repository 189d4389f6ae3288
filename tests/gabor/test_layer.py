"""The filters, the layer's three forms, the NNX module and the Lipschitz constants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from scipy.signal import correlate2d

import jaxperturb as jp
from jaxperturb.ops import gabor
from jaxperturb.ops.windows import Window
from tests.helpers import assert_close, channels_first, channels_last, random_array
from torch_bridge import reference

pytestmark = pytest.mark.float32

NAMES = {
    "lambdas": "Lambdas",
    "psis": "psis",
    "sigmas": "sigmas",
    "gammas": "gammas_y",
    "alphas": "alphas",
    "filter_bias": "bias",
    "mixing": "conv1x1.weight",
    "bias": "conv1x1.bias",
}
# Inputs, outputs, size, stride, padding; families, orientations, extras; both biases.
CASES = {
    "plain": ((3, 6, 5, 1, 1), (2, 8, 0), False),
    "strided": ((2, 4, 4, 2, 2), (3, 5, 1), True),
}


def _ours(array):
    return array[:, :, 0, 0].T if array.ndim == 4 and array.shape[1] > 1 else array.ravel()


def _check_layer(case, parameters, images, output, gradients):
    (*geometry, padding), (families, orientations, extras), biases = CASES[case]
    layer = jp.GaborLayer(
        *geometry,
        padding=padding,
        families=families,
        orientations=orientations,
        extra_kernels=extras,
        filter_bias=biases,
        use_bias=biases,
        rngs=nnx.Rngs(0),
    )
    names = {ours: theirs for ours, theirs in NAMES.items() if theirs in parameters}
    for ours, theirs in names.items():
        getattr(layer, ours)[...] = jnp.asarray(_ours(parameters[theirs]))

    def loss(layer, x):
        y = layer(x)
        return jnp.square(y).sum(), y

    (by_weight, by_input), y = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(layer, images)
    assert_close(y, output, 1e-5)
    assert_close(by_input, gradients["input"], 1e-4)
    for ours, theirs in names.items():
        assert_close(by_weight[ours][...], _ours(gradients[theirs]), 1e-4)
    return layer


@pytest.mark.parametrize("case", CASES)
def test_the_recorded_layer(shared, case):
    recorded = np.load(shared / "golden/gabor_layer.npz")

    def under(prefix):
        return {k.removeprefix(prefix): recorded[k] for k in recorded if k.startswith(prefix)}

    data = under(f"{case}/")
    layer = _check_layer(
        case, under(f"{case}/param/"), data["input"], data["output"], under(f"{case}/grad/")
    )
    assert_close(layer.filters(), data["filters"], 1e-5)


def test_the_reference_layer():
    geometry, (families, orientations, extras), _ = CASES["strided"]
    module = reference.GaborLayer(
        *geometry,
        families=families,
        orientations=orientations,
        extra_kernels=extras,
        bias1=True,
        bias2=True,
    )
    torch.nn.init.normal_(module.bias)
    images = random_array(2, 11, 13, 2)
    output = module(x := channels_first(images).requires_grad_())
    output.square().sum().backward()
    parameters = {name: p.detach().numpy() for name, p in module.named_parameters()}
    gradients = {name: p.grad.numpy() for name, p in module.named_parameters()}
    _check_layer(
        "strided",
        parameters,
        images,
        channels_last(output),
        gradients | {"input": channels_last(x.grad)},
    )


def test_the_cpu_form_is_the_plain_one_in_groups_too():
    window = Window((3, 2), (1, 2), ((1, 0), (2, 1)))
    arrays = random_array(16, 7, 9, 2), random_array(5, 3, 2), random_array(10, 3), random_array(5)

    def run(form):
        return jax.jit(jax.value_and_grad(lambda a: jnp.square(form(*a, window)).sum()))(arrays)

    jax.tree.map(assert_close, run(gabor.grouped_layer), run(gabor.plain_layer))


@pytest.mark.parametrize("options", [{}, {"padding": "VALID"}, {"padding": ((0, 1), (2, 0))}])
def test_it_has_the_shape_of_the_convolution_that_it_replaces(options):
    x = jnp.zeros((2, 1, 9, 12, 3))
    ours, theirs = (
        nnx.eval_shape(lambda kind=kind: kind(3, 4, (4, 3), (2, 3), **options, rngs=nnx.Rngs(0))(x))
        for kind in (jp.GaborLayer, nnx.Conv)
    )
    assert ours.shape == theirs.shape


def test_a_network_with_the_layer_is_a_classifier():
    def network(**options):
        layer = jp.GaborLayer(3, 4, 3, **options, rngs=nnx.Rngs(0))
        return jp.Classifier(nnx.Sequential(layer, lambda y: y.mean((1, 2))), input_shape=(6, 7, 3))

    images = np.random.default_rng(0).random((2, 6, 7, 3), np.float32)
    fast, plain = network(), network(plain=True)
    assert_close(jp.grad_cam(fast, images).saliency, jp.grad_cam(plain, images).saliency, 1e-4)
    slope = jax.jit(lambda x: jax.jvp(plain.apply, (x,), (x,))[1])(images)
    assert_close(slope, fast(images))  # without biases, the network is homogeneous


def test_filters_under_vmap_and_grad():
    def centre(wave, phase, sigma, gamma):
        return jp.gabor_filters(wave, phase, sigma, gamma, size=3)[2, 1, 1]

    phases = jnp.array([0.3, 1.0])
    slopes = jax.jit(jax.vmap(jax.grad(centre, 1), (None, 0, None, None)))(1.0, phases, 2.0, 0.5)
    assert_close(slopes, -np.sin(phases))


def test_the_lipschitz_constant_is_the_operators_norm():
    parameters, layout = (
        list(random_array(4, 3)),
        {"size": 3, "orientations": 3, "extra_kernels": 1},
    )
    parameters.append(random_array(7, seed=1))
    bank = np.asarray(jp.gabor_filters(*parameters, **layout))
    basis = np.eye(30).reshape(30, 5, 6)
    norms = [
        np.linalg.norm([correlate2d(e, f, "same", "wrap").ravel() for e in basis], 2) for f in bank
    ]
    exact = jp.gabor_lipschitz(*parameters, **layout, image_size=(5, 6))
    assert_close(exact, norms)
    assert_close(jp.gabor_lipschitz(*parameters, **layout, bound="l1"), np.abs(bank).sum((1, 2)))

    paper = jp.gabor_lipschitz(*parameters, **layout, bound="paper")
    sigma, gamma = parameters[2][2], parameters[3][2]
    formula = (1 + 2 * np.exp(-(sigma**2))) * (1 + 2 * np.exp(-((sigma * gamma) ** 2)))
    assert_close(paper[6], abs(parameters[4][6]) * formula)
    assert (paper[::3] >= exact[::3] - 1e-6).all()


def test_the_regulariser_is_a_mean_over_all_families():
    assert float(jp.sigma_regularizer([np.array([1.0, 2.0]), np.array([4.0])])) == -7
