"""Expressing a published model's own image pipeline as our normalisation and preprocessing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from jaxperturb import Classifier, Preprocessing, load_images
from jaxperturb.io.images import sample_photograph
from torch_bridge.errors import ConversionError

# A function from a picture to the (C, H, W) array that the module takes.
Pipeline = Callable[[Image.Image], ArrayLike]
# ImageNet's convention: resize to 256 pixels, and crop the central 224.
USUAL_CROP_FRACTION = 224 / 256
# The largest mean difference from the pipeline's pixels that counts as a match, in 8-bit levels.
# Resizing libraries round differently, by a fraction of a level. A crop that is off by one pixel
# makes a difference of several levels.
_TOLERANCE_IN_LEVELS = 1.0


def size_before_crop(shape: Sequence[int], crop_fraction: float) -> tuple[int, int]:
    """Return the (height, width) to resize to, so that a crop of `shape` keeps that fraction."""
    return int(shape[0] / crop_fraction), int(shape[1] / crop_fraction)


def for_channels(statistics: Sequence[float], channels: int) -> Sequence[float]:
    """Adapt a mean or std to a channel count. As in timm, another count gets their average."""
    if len(statistics) == channels:
        return statistics
    return [sum(statistics) / len(statistics)]


def _run_pipeline(pipeline: Pipeline, picture: Image.Image) -> np.ndarray:
    """Return the pipeline's output as (H, W, C)."""
    return np.moveaxis(np.asarray(pipeline(picture), np.float64), 0, 2)


def colour_transform(pipeline: Pipeline) -> tuple[np.ndarray, np.ndarray, bool]:
    """Measure a pipeline's normalisation, by running it on pictures of one colour.

    That is more reliable than reading its settings, which processors spell in many ways.

    Returns:
        The mean and std for RGB pixels in [0, 1], and whether the channels are then put in the
        order BGR.
    """

    def centre_pixel(colour: str) -> np.ndarray:
        pixels = _run_pipeline(pipeline, Image.new("RGB", (64, 64), colour))
        return pixels[pixels.shape[0] // 2, pixels.shape[1] // 2]

    black, white, red = map(centre_pixel, ("black", "white", "red"))
    std = 1 / (white - black)
    mean = -black * std
    is_bgr = bool(len(red) == 3 and red[0] == black[0])
    if is_bgr:
        return mean[::-1], std[::-1], True
    return mean, std, False


def _candidates(declared: Preprocessing, crop_fraction: float | None) -> Iterator[Preprocessing]:
    """Yield what a pipeline's settings may mean, the most literal reading first.

    Processors with the same settings resize differently: each has its own rule in its code.
    """
    yield declared
    if not declared.size:
        return
    if crop_fraction:
        yield replace(declared, size=size_before_crop(declared.size, crop_fraction))
    yield replace(declared, size=size_before_crop(declared.size, USUAL_CROP_FRACTION))
    yield replace(declared, fit="squash")


def matching_preprocessing(
    pipeline: Pipeline,
    input_shape: Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    declared: Preprocessing,
    crop_fraction: float | None = None,
) -> Preprocessing:
    """Return the Preprocessing that gives the same pixels as `pipeline` on a sample photograph.

    Args:
        pipeline: The model's own, including its normalisation.
        input_shape: The model's (H, W, C).
        mean, std: The pipeline's normalisation.
        declared: What the pipeline's settings say. It is tried first.
        crop_fraction: The fraction that the crop keeps, if the settings name one.

    Raises:
        ConversionError: If no reading of the settings matches.
    """
    with Image.open(sample_photograph()) as photograph:
        expected = _run_pipeline(pipeline, photograph.convert("RGB")) * std + mean
    if expected.shape != tuple(input_shape):
        raise _mismatch(f"it gives the shape {expected.shape}, not {tuple(input_shape)}")
    errors = []
    for candidate in _candidates(declared, crop_fraction):
        # `load_images` takes its settings from a model, which it never runs.
        reader = Classifier(
            lambda x: x, input_shape=input_shape, mean=mean, preprocessing=candidate
        )
        error = 255 * np.abs(load_images(sample_photograph(), reader)[0] - expected).mean()
        if error <= _TOLERANCE_IN_LEVELS:
            return candidate
        errors.append(error)
    raise _mismatch(f"on a photograph, its pixels are {min(errors):.1f} levels of 255 away")


def _mismatch(cause: str) -> ConversionError:
    return ConversionError(
        "The model's own preprocessing is more than a resize, a crop and a normalisation: "
        f"{cause}. Load the module yourself, and give `convert` its mean, std and preprocessing."
    )
