"""The way in for the model and the images of every public function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from jaxperturb.checks import as_floats, check_compact_images
from jaxperturb.types import Images

if TYPE_CHECKING:
    from PIL.Image import Image

    from jaxperturb.model.classifier import Classifier


def refuse_torch_module(model: object) -> None:
    """Tell the user who passes a PyTorch module which line to write."""
    if hasattr(model, "state_dict"):
        raise TypeError(
            f"{type(model).__name__} is a PyTorch module, so convert it first:\n\n"
            "    model = torch_bridge.convert(module, (H, W, C), mean, std)\n\n"
            "mean and std are those of your Normalize transform. Leave them out if you have none."
        )


def check_model(model: object) -> None:
    """Say how to make a Classifier of a model that is not one."""
    from jaxperturb.model.classifier import Classifier  # which imports this module

    refuse_torch_module(model)
    if not isinstance(model, Classifier):
        raise TypeError(
            f"model is a jaxperturb.Classifier, not {type(model).__name__}. Wrap a JAX function or "
            "a Flax module in jaxperturb.Classifier, or load a network with torch_bridge.load."
        )


def _is_picture(value: object) -> TypeGuard[Image]:
    """Whether this is a PIL image. Pillow need not be imported to tell."""
    return hasattr(value, "getbands")


def _fit_pictures(model: Classifier, pictures: Sequence[Image]) -> np.ndarray:
    """Read PIL images as `load_images` reads files. One of the model's size is not resized."""
    from jaxperturb.model.decoding import decode
    from jaxperturb.model.fitting import fit_picture

    decoded = (decode(p, model.preprocessing.pixel_range, may_change=False) for p in pictures)
    fitted = (fit_picture(picture, model, may_be_fitted=True) for picture in decoded)
    return np.stack([as_floats(pixels) for pixels in fitted])


def pixels_for(model: Classifier, images: Images) -> np.ndarray:
    """Check the model, and return the images as the float32 (N, H, W, C) array that it takes."""
    return as_floats(compact_pixels_for(model, images))


def compact_pixels_for(model: Classifier, images: Images) -> np.ndarray:
    """Like `pixels_for`, but uint8 stays so until it reaches the device. See `transfers.upload`."""
    check_model(model)
    if _is_picture(images):
        images = [images]
    if model.input_shape and isinstance(images, list | tuple):
        pictures = list(filter(_is_picture, images))
        # A model of 2 or 4 channels takes a picture's own, such as its alpha channel.
        if pictures and len(pictures) == len(images) and model.input_shape[2] in (1, 3):
            return _fit_pictures(model, pictures)
    return check_compact_images(images, model.input_shape)
