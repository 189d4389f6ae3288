import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.images import sample_images, sample_photograph
from tests.helpers import assert_close, channels_first, channels_last, random_array
from torch_bridge import reference
from torch_bridge.validation.parity import pixel_module


def peer_maps(module, model, layer, pixels, targets=None, **options):
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    classes = targets and [ClassifierOutputTarget(target) for target in targets]
    with GradCAM(pixel_module(module, model), [module.get_submodule(layer)], **options) as peer:
        return peer(channels_first(pixels), classes)


@pytest.mark.slow
def test_resnet50_equals_pytorch_grad_cam():
    source = tb.load_source("resnet50.a1_in1k")
    model, pixels = source.classifier(), sample_images((224, 224, 3), 2)
    # Behind an inner layer, a ReLU that rounds to the other side of 0 moves the gradient.
    for layer, targets, tolerance in [(None, None, 1e-3), ("layer3", [457, 652], 1e-2)]:
        expected = peer_maps(source.module, model, layer or "layer4", pixels, targets)
        assert_close(jp.grad_cam(model, pixels, targets, layer=layer).saliency, expected, tolerance)


@pytest.mark.slow
def test_hugging_face_vit_converts_and_equals_pytorch_grad_cam():
    from transformers import AutoImageProcessor

    name = "google/vit-base-patch16-224"
    source = tb.load_source(name)
    model = source.classifier()
    pixels = jp.load_images(sample_photograph(), model)
    processed = AutoImageProcessor.from_pretrained(name)(
        Image.open(sample_photograph()), return_tensors="pt"
    )
    assert_close((pixels - 0.5) / 0.5, channels_last(processed.pixel_values), 0.02)

    found = jp.grad_cam(model, pixels)
    probabilities = source.module(channels_first(pixels) * 2 - 1).logits.softmax(1).detach()
    assert_close(found.probability, probabilities.max(1).values, 1e-4)
    assert model.class_names[int(found.targets[0])] == "military uniform"
    last_norm = [n for n, _ in source.module.named_modules() if n.endswith("layernorm_before")][-1]
    expected = peer_maps(
        source.module,
        model,
        last_norm,
        pixels,
        reshape_transform=lambda t: t[:, 1:].mT.unflatten(2, (14, 14)),
    )
    assert found.mask.shape == (1, 14, 14)
    assert_close(found.saliency, expected, 1e-3)


@pytest.mark.parametrize("layer", ["0", "2", "3"])
def test_any_layer_and_target_equals_the_reference(model, module, images, layer):
    targets = [0, 3, 5, 7, 9]
    expected = reference.grad_cam(
        pixel_module(module, model),
        channels_first(images),
        torch.tensor(targets),
        layer=module.get_submodule(layer),
    )
    assert_close(jp.grad_cam(model, images, targets, layer=layer).saliency, expected, 1e-4)


@pytest.mark.float32
def test_named_layers_equal_torchs_even_before_an_in_place_relu(images):
    relu = nn.ReLU(inplace=True)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), relu, nn.Conv2d(4, 1, 3), relu, nn.Flatten()
    ).requires_grad_(False)
    model, x = tb.convert(module, (20, 24, 3)), channels_first(images)
    found = jax.jit(lambda m, x: m.activations(x, ["0", "1", "2", "1@1"]))(model, images)
    for depth, name in enumerate(["0", "1", "2", "1@1"], 1):
        assert_close(found[name], channels_last(module[:depth](x)))
    assert found["0"].min() < 0
    assert_close(model.activations(images, "4"), module(x))


@pytest.mark.cpu
def test_layers_that_freezing_would_lose_are_kept_on_request(images):
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    )
    nn.init.normal_(module[1].running_mean)
    model = tb.convert(module, (20, 24, 3))
    assert [layer.name for layer in model.frozen().layers()] == ["3", "4"]
    assert model.frozen(layers=["3"]).weights is model.frozen().weights
    for name in "0123":
        assert_close(
            model.frozen(layers=[name]).activations(images, name), model.activations(images, name)
        )


def test_the_backward_pass_covers_only_the_head(model, images):
    program = jax.make_jaxpr(lambda x: jp.grad_cam(model, x).saliency)(images)
    assert str(program).count("conv_general_dilated") == 2


def test_it_is_differentiable_with_respect_to_the_image(model, module, images):
    weights = random_array(2, 20, 24)
    ours = jax.jit(jax.grad(lambda x: (jp.grad_cam(model, x, layer="1").saliency * weights).sum()))(
        images[:2]
    )

    x = channels_first(images[:2]).requires_grad_()
    activation = pixel_module(module[:2], model)(x).view(2, 8, 10, 12)
    (slope,) = torch.autograd.grad(
        module[2:](activation).amax(1).sum(), activation, create_graph=True
    )
    evidence = (slope.mean((2, 3), keepdim=True) * activation).sum(1, keepdim=True).relu()
    large = nn.functional.interpolate(evidence, (20, 24), mode="bilinear")[:, 0]
    large = large - large.amin((1, 2), keepdim=True)
    (large / large.amax((1, 2), keepdim=True) * torch.tensor(weights)).sum().backward()
    assert_close(ours, channels_last(x.grad), 1e-3)


def test_a_flat_map_is_zeros_with_a_finite_gradient():
    model = jp.Classifier(lambda x: jnp.tanh(x).mean((1, 2)))
    grey = np.full((1, 6, 6, 3), 0.5, np.float32)
    assert not jp.grad_cam(model, grey).saliency.any()
    assert np.isfinite(jax.grad(lambda x: jp.grad_cam(model, x).saliency.sum())(grey)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "33"}, "no layer '33'. Close: 3"),
        ({"layer": "6"}, "no grid"),
        ({"targets": 10}, "out of range"),
    ],
)
def test_bad_arguments_are_named(model, images, options, message):
    with pytest.raises(ValueError, match=message):
        jp.grad_cam(model, images, **options)
