"""Resizing and cropping a picture, and boxes on it, to a model's input, as `Preprocessing` says.

Sizes in this module are (width, height), as in Pillow.
"""

from fractions import Fraction
from math import floor

import numpy as np
from PIL import Image

from jaxperturb.model.classifier import Classifier
from jaxperturb.model.preprocessing import Fit, Preprocessing

Size = tuple[int, int]

# A picture that resizes to more than this many times the input's side is a thin strip.
_STRIP_RATIO = 16


def input_shape_of(model: Classifier) -> tuple[int, ...]:
    """Return the model's (H, W, C), or raise if it has none."""
    if model.input_shape is None:
        raise ValueError("To fit images to it, the Classifier needs an input_shape.")
    return model.input_shape


def input_size_of(model: Classifier) -> Size:
    """Return the model's (width, height), or raise if it has none."""
    height, width, _ = input_shape_of(model)
    return width, height


def photograph_shape(model: Classifier) -> tuple[int, ...]:
    """Return the model's (H, W, C), or raise if it takes neither grey nor RGB."""
    shape = input_shape_of(model)
    if shape[2] not in (1, 3):
        raise ValueError(
            f"Photographs have 1 or 3 channels, not the model's {shape[2]}. Give it .npy files or "
            "an .npz."
        )
    return shape


def _resized_size(size: Size, goal: Size, fit: Fit) -> Size:
    """Return the size at which a picture covers `goal` ("crop"), or lies within it ("pad")."""
    if fit == "squash":
        return goal
    scales = Fraction(goal[0], size[0]), Fraction(goal[1], size[1])
    scale = max(scales) if fit == "crop" else min(scales)
    # torchvision truncates when it fits the short side; timm's other transforms round.
    to_integer = int if fit == "crop" and goal[0] == goal[1] else round
    return max(1, to_integer(size[0] * scale)), max(1, to_integer(size[1] * scale))


def _geometry(original: Size, size: Size, how: Preprocessing) -> tuple[Size, tuple[int, int]]:
    """Return the size to resize to, and the (left, top) of the crop. Negative values pad."""
    resized = _resized_size(original, how.size[::-1] if how.size else size, how.fit)

    def crop_start(length: int, wanted: int) -> int:
        if length < wanted:
            return -((wanted - length) // 2)
        margin = (length - wanted) / 2
        return floor(margin) if how.crop_rounding == "down" else round(margin)

    return resized, (crop_start(resized[0], size[0]), crop_start(resized[1], size[1]))


def _resize_and_crop(
    picture: Image.Image, size: Size, how: Preprocessing, border: tuple[int, ...]
) -> Image.Image:
    """Resize, and cut `size` out of the centre. Any padding has the colour `border`."""
    resized, (left, top) = _geometry(picture.size, size, how)
    resample = Image.Resampling[how.interpolation.upper()]
    is_strip = max(resized) > _STRIP_RATIO * max(size)
    if how.fit == "crop" and is_strip and min(left, top) >= 0:
        # The whole strip could take gigabytes, so only the part that is kept is resized.
        x_scale = picture.width / resized[0]
        y_scale = picture.height / resized[1]
        right = min((left + size[0]) * x_scale, picture.width)
        bottom = min((top + size[1]) * y_scale, picture.height)
        return picture.resize(size, resample, (left * x_scale, top * y_scale, right, bottom))
    canvas = Image.new(picture.mode, size, border)
    canvas.paste(picture.resize(resized, resample), (-left, -top))
    return canvas


def fit_picture(picture: Image.Image, model: Classifier, *, may_be_fitted: bool) -> np.ndarray:
    """Turn a Pillow image of mode RGB, L or F into the model's (H, W, C) input.

    That is uint8, or for mode F floats in [0, 1]. With `may_be_fitted`, a picture that already has
    the model's size is not resized or cropped.
    """
    height, width, channels = photograph_shape(model)
    if channels == 1 and picture.mode == "RGB":
        picture = picture.convert("L")
    is_fitted = may_be_fitted and picture.size == (width, height)
    if not is_fitted:
        # The model's mean colour is zero after its normalisation.
        means = np.resize(model.mean, len(picture.getbands()))
        border = tuple(round(255 * mean) for mean in means)
        picture = _resize_and_crop(picture, (width, height), model.preprocessing, border)
    levels = np.asarray(picture)
    if picture.mode == "F":
        levels = levels.clip(0, 255) / np.float32(255)  # bicubic and Lanczos filters overshoot
    return np.broadcast_to(np.atleast_3d(levels), (height, width, channels))


def place_boxes(
    image_name: str, boxes: np.ndarray, original: Size, model: Classifier, *, is_fitted: bool
) -> np.ndarray:
    """Move (K, 4) boxes of (x0, y0, x1, y1) along with a picture of the size `original`.

    Returns their (top, left, bottom, right) on the model's input. A picture that `is_fitted` is
    the model's input already. `image_name` is for the error message.
    """
    corners = boxes.reshape(-1, 2, 2)
    is_outside = ((corners[:, 0] >= original) | (corners[:, 1] < 0)).any(1)
    if is_outside.any():
        raise ValueError(
            f"The box {boxes[is_outside][0].tolist()} of {image_name} lies outside that image "
            f"of {original[0]} × {original[1]} pixels. Is it for another size or rotation?"
        )
    size = input_size_of(model)
    if is_fitted:
        resized, origin = original, (0, 0)
    else:
        resized, origin = _geometry(original, size, model.preprocessing)
    points = corners * np.divide(resized, original) - origin
    return points.clip(0, size)[..., ::-1].reshape(-1, 4)
