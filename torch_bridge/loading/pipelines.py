"""A published model's own image pipeline: reading it, and checking our preprocessing against it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb import Classifier, Preprocessing, load_images
from jaxperturb.io.images import sample_photograph
from torch_bridge.errors import ConversionError

# From a picture to the (C, H, W) array that the module takes.
Pipeline = Callable[[Image.Image], Any]
# Resizing libraries round differently, by a fraction of an 8-bit level. A crop that is off by one
# pixel makes several levels.
_MEAN_LEVELS = 1.0


def _pixels(pipeline: Pipeline, picture: Image.Image) -> np.ndarray:
    return np.moveaxis(np.asarray(pipeline(picture), np.float64), 0, 2)


def colour_transform(pipeline: Pipeline) -> tuple[np.ndarray, np.ndarray, bool]:
    """The mean and std for RGB pixels in [0, 1], and whether the channels are then reversed.

    They are measured on plain colours, since processors spell them in many ways.
    """

    def centre(colour: str) -> np.ndarray:
        pixels = _pixels(pipeline, Image.new("RGB", (64, 64), colour))
        return pixels[len(pixels) // 2, pixels.shape[1] // 2]

    black, white, red = map(centre, ("black", "white", "red"))
    is_reversed = bool(len(red) == 3 and red[0] == black[0])
    order = slice(None, None, -1 if is_reversed else 1)
    std = 1 / (white - black)
    return (-black * std)[order], std[order], is_reversed


def _likely_fits(declared: Preprocessing, crop_fraction: float | None) -> Iterator[Preprocessing]:
    """Processors with the same settings resize differently: each has its own rule in its code."""
    yield declared
    if declared.size:
        for fraction in filter(None, (crop_fraction, 224 / 256)):
            height, width = (int(side / fraction) for side in declared.size)
            yield replace(declared, size=(height, width))
        yield replace(declared, fit="squash")


def matching_fit(
    pipeline: Pipeline,
    input_shape: Sequence[int],
    mean: Any,
    std: Any,
    declared: Preprocessing,
    crop_fraction: float | None = None,
) -> Preprocessing:
    """The preprocessing that gives what `pipeline` does on a photograph. Without one, an error."""
    with Image.open(sample_photograph()) as photograph:
        theirs = _pixels(pipeline, photograph.convert("RGB")) * std + mean
    errors = {}
    for fit in _likely_fits(declared, crop_fraction) if theirs.shape == tuple(input_shape) else ():
        sized = Classifier(lambda x: x, input_shape=input_shape, mean=mean, preprocessing=fit)
        errors[fit] = 255 * np.abs(load_images(sample_photograph(), sized)[0] - theirs).mean()
        if errors[fit] <= _MEAN_LEVELS:
            return fit
    cause = f"it gives the shape {theirs.shape}, not {tuple(input_shape)}"
    if errors:
        cause = f"on a photograph, its pixels are {min(errors.values()):.1f} levels of 255 away"
    raise ConversionError(
        "The model's own preprocessing is more than a resize, a crop and a normalisation: "
        f"{cause}. Load the module yourself, and give `convert` its mean, std and preprocessing."
    )
