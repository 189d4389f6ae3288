"""Tensors and batches of images, copied between PyTorch and JAX."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchvision.transforms import Normalize, ToTensor

import torch_bridge as tb
from tests.helpers import assert_close, channels_first

pytestmark = pytest.mark.float32

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
NORMALIZATIONS = [
    IMAGENET,
    {"mean": 0.5, "std": 0.5},
    {"mean": 0.0, "std": 1.0},
    {"mean": (0.1307, 0.9, 0.0), "std": 1 / 255},
]
# Two 8-bit images, each with all 256 levels in every channel.
LEVELS = np.random.default_rng(0).permuted(
    np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (2, 256, 3)), axis=1
)
BYTES = LEVELS.reshape(2, 8, 32, 3)
PIXELS = torch.stack([ToTensor()(image) for image in BYTES])
BATCH = Normalize(**IMAGENET)(PIXELS)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(1, 3),
        lambda t: t[1:, ::2, 1:4],
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t[0, :, :1].expand(2, 3, 4, 5),
        lambda t: t[0, 1, 2, 3],
        lambda t: t > 50,
        lambda t: t.requires_grad_() * 1,
    ],
)
def test_strided_tensors_cross_over_intact(view):
    tensor = view(torch.arange(120.0).reshape(2, 3, 4, 5))
    assert tb.to_jax(tensor).tolist() == tensor.tolist()
    assert tb.to_tensor(tb.to_jax(tensor)).tolist() == tensor.tolist()


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("images", [BYTES, BYTES / np.float32(255), jnp.asarray(BYTES)])
def test_to_batch_gives_the_bits_of_torchvision(images, normalization):
    batch = tb.to_batch(images, **normalization)
    assert batch.dtype == torch.float32
    assert batch.is_contiguous()
    assert torch.equal(batch, Normalize(**normalization)(PIXELS))


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_8_bit_images_come_back_exactly(dtype, normalization):
    normalize = Normalize(**normalization)
    for batch in (normalize(PIXELS).to(dtype), normalize(PIXELS.to(dtype))):
        images = tb.to_images(batch, **normalization)
        assert images.dtype == np.float32
        np.testing.assert_array_equal(images, BYTES / np.float32(255))


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
def test_bfloat16_comes_back_within_its_precision(normalization):
    images = tb.to_images(Normalize(**normalization)(PIXELS.bfloat16()), **normalization)
    assert 0 <= images.min() < images.max() <= 1
    assert_close(images, BYTES / 255, 2.01 / 255)


@pytest.mark.parametrize(
    ("dtype", "perturbation", "tolerance"), [(torch.float32, 1e-5, 3e-7), (torch.half, 1e-3, 3e-4)]
)
def test_a_perturbed_image_is_not_rounded_but_its_neighbour_is(dtype, perturbation, tolerance):
    pixels = BYTES / np.float32(255)
    pixels[1] = (pixels[1] + perturbation).clip(0, 1)
    images = tb.to_images(Normalize(**IMAGENET)(channels_first(pixels)).to(dtype), **IMAGENET)
    np.testing.assert_array_equal(images[0], pixels[0])
    assert_close(images[1], pixels[1], tolerance)


def test_rounding_outside_the_range_is_clipped():
    images = tb.to_images(BATCH * 1.001, **IMAGENET)
    assert (images.min(), images.max()) == (0, 1)


def test_a_classifier_stands_for_its_mean_and_std(model, module, images):
    batch = tb.to_batch(images, model)
    assert_close(module(batch), model(images))
    assert_close(tb.to_images(batch, model), images)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch.clone().requires_grad_() * 1,
        lambda batch: batch.contiguous(memory_format=torch.channels_last),
        pytest.param(
            lambda batch: batch.cuda().half(),
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
)
def test_any_tensor_is_taken_and_left_alone(change):
    batch = change(BATCH)
    before = batch.clone()
    statistics = {name: batch.new_tensor(v).view(3, 1, 1) for name, v in IMAGENET.items()}
    np.testing.assert_array_equal(tb.to_images(batch, **statistics), BYTES / np.float32(255))
    assert torch.equal(batch, before)


def test_results_are_copies():
    pixels = BYTES[..., :1] / np.float32(255)
    batch = tb.to_batch(pixels)
    images = tb.to_images(batch)
    batch.zero_()
    assert pixels.any()
    np.testing.assert_array_equal(images, pixels)


def test_a_batch_of_zeros_is_the_mean_colour():
    assert_close(tb.to_images(torch.zeros(1, 3, 8, 8), **IMAGENET)[0, 0, 0], IMAGENET["mean"])


@pytest.mark.parametrize(
    ("batch", "arguments", "error", "message"),
    [
        (BATCH, {}, ValueError, r"span \[-2.12, 2.64\].*mean and std"),
        (BATCH, {"mean": 0.5, "std": 0.5}, ValueError, "mean and std that the batch was"),
        (PIXELS, IMAGENET, ValueError, "was not normalised"),
        (BATCH, {"mean": (0.5, 0.5)}, ValueError, "mean has 2 values"),
        (BATCH, {"std": 0}, ValueError, "std cannot be"),
        (BATCH, {"model": IMAGENET["mean"]}, TypeError, "mean=... and std="),
        (BATCH.movedim(1, -1), IMAGENET, ValueError, "channels-last"),
        (PIXELS.movedim(1, -1), {}, ValueError, "channels-last"),
        (BATCH[0], IMAGENET, ValueError, r"batch\[None\]"),
        (BATCH[:0], IMAGENET, ValueError, "empty"),
        (BATCH * torch.nan, IMAGENET, ValueError, "NaN"),
        (PIXELS.byte(), {}, TypeError, "255"),
        ([BATCH, torch.zeros(2)], IMAGENET, TypeError, "tensor, not a list"),
    ],
)
def test_to_images_names_a_mistake(batch, arguments, error, message):
    with pytest.raises(error, match=message):
        tb.to_images(batch, **arguments)


def test_to_batch_names_a_mistake(model):
    with pytest.raises(ValueError, match="channels-first"):
        tb.to_batch(PIXELS, model)
    with pytest.raises(ValueError, match="already normalised"):
        tb.to_batch(BATCH.movedim(1, -1), model)
    with pytest.raises(ValueError, match="mean has 3 values"):
        tb.to_batch(BYTES[..., :1], model)
    with pytest.raises(TypeError, match="either a model"):
        tb.to_batch(BYTES, model, mean=0.5)
