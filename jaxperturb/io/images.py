"""Reading photographs as they look, and fitting them to a model."""

import os
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from fractions import Fraction
from functools import partial
from importlib.metadata import distribution
from math import floor, prod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from jaxperturb.checks import check_boxes, check_images, is_8_bit
from jaxperturb.io.decoding import FORMATS, decode
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.preprocessing import Fit, Preprocessing
from jaxperturb.runtime.devices import check_memory
from jaxperturb.runtime.threads import map_in_order, usable_cores

# A PNG text chunk. Resizing such a file again would wipe out the attack that it holds.
_FITTED = "jaxperturb", "model input"
# Pillow's own limit, which a program may have lifted.
MAX_PIXELS = 178_956_970
# Decoding takes about 12 bytes a pixel, so threads take turns at files that are larger than this.
_LARGE_PIXELS = 32_000_000
_TURN = threading.Lock()


def visible(pixels: np.ndarray) -> np.ndarray:
    """Grey or RGB. An image with another number of channels shows as their mean."""
    return pixels if pixels.shape[2:] in ((), (1,), (3,)) else pixels.mean(2, keepdims=True)


def fits_png(images: np.ndarray) -> np.ndarray:
    """For each image of a batch, whether a PNG can hold it."""
    return is_8_bit(images) & (images.shape[3] in (1, 3))


def to_picture(pixels: np.ndarray) -> Image.Image:
    """(H, W) or (H, W, C) in [0, 1], rounded to 8 bits."""
    levels = np.rint(np.clip(visible(np.asarray(pixels)), 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels.reshape(levels.shape[:2]) if levels.shape[2:] == (1,) else levels)


class UnreadableImageError(ValueError):
    """A file is missing, damaged, too large or not an image."""

    def __init__(self, path: PathLike, reason: str) -> None:
        super().__init__(f"Cannot read {os.fspath(path)}: {reason}")
        self.reason = reason


def _check_size(file: Image.Image) -> int:
    if (size := file.width * file.height) > MAX_PIXELS:
        raise ValueError(f"it has {size:,} pixels, over the limit of {MAX_PIXELS:,}.")
    return size


def is_unreadable(path: PathLike) -> bool:
    """Whether a file is damaged, too large or no image."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            _check_size(file)
            file.load()
    except Exception:  # Pillow's decoders raise many kinds on damaged files
        return Path(path).suffix.lower() != ".npy"
    return False


def _resized_size(size: tuple[int, int], goal: tuple[int, int], fit: Fit) -> tuple[int, int]:
    if fit == "squash":
        return goal
    scale = (max if fit == "crop" else min)(map(Fraction, goal, size))
    # torchvision truncates when it fits the short side; timm's other transforms round.
    whole = int if fit == "crop" and goal[0] == goal[1] else round
    return max(1, whole(size[0] * scale)), max(1, whole(size[1] * scale))


def _geometry(
    original: tuple[int, int], size: tuple[int, int], how: Preprocessing
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size to resize to, and the (left, top) of what is then cut out. Widths come first."""
    resized = _resized_size(original, how.size[::-1] if how.size else size, how.fit)
    rounded = floor if how.crop_rounding == "down" else round
    left, top = (
        rounded((have - want) / 2) if have >= want else -((want - have) // 2)
        for have, want in zip(resized, size, strict=True)
    )
    return resized, (left, top)


def _fit(
    image: Image.Image, size: tuple[int, int], how: Preprocessing, border: tuple
) -> Image.Image:
    """Resize and cut `size`, as (width, height), out of the centre."""
    resized, (left, top) = _geometry(image.size, size, how)
    resample = Image.Resampling[how.interpolation.upper()]
    if how.fit == "crop" and max(resized) > 16 * max(size) and min(left, top) >= 0:
        # A thin strip would be blown up to gigabytes, only to be cropped.
        x, y = image.width / resized[0], image.height / resized[1]
        right, bottom = (
            min((left + size[0]) * x, image.width),
            min((top + size[1]) * y, image.height),
        )
        return image.resize(size, resample, (left * x, top * y, right, bottom))
    canvas = Image.new(image.mode, size, border)
    canvas.paste(image.resize(resized, resample), (-left, -top))
    return canvas


def input_shape_of(model: Classifier) -> tuple[int, ...]:
    if model.input_shape is None:
        raise ValueError("To fit images to it, the Classifier needs an input_shape.")
    return model.input_shape


def photograph_shape(model: Classifier) -> tuple[int, ...]:
    if (shape := input_shape_of(model))[2] not in (1, 3):
        raise ValueError(
            f"Photographs have 1 or 3 channels, not the model's {shape[2]}. Give it .npy files or "
            "an .npz."
        )
    return shape


def _to_pixels(image: Image.Image, model: Classifier, is_fitted: bool) -> np.ndarray:
    height, width, channels = photograph_shape(model)
    if channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if not (is_fitted and image.size == (width, height)):
        border = tuple(round(255 * m) for m in np.resize(model.mean, len(image.getbands())))
        image = _fit(image, (width, height), model.preprocessing, border)
    levels = np.asarray(image).clip(0, 255) if image.mode == "F" else np.asarray(image)
    return np.broadcast_to(np.atleast_3d(levels), (height, width, channels)) / np.float32(255)


def fit_pixels(pixels: Any, model: Classifier) -> np.ndarray:
    """A data set's array, or Pillow image, resized only if it lacks the model's size."""
    if isinstance(pixels, Image.Image):
        picture = decode(pixels.copy(), model.preprocessing.pixel_range)
        return _to_pixels(picture, model, is_fitted=True)
    (image,) = check_images(pixels[None], pixels.shape)
    if image.shape == model.input_shape:
        return image
    if image.shape[2] not in (1, 3):
        raise ValueError(f"The model takes images of {model.input_shape}, not {image.shape}.")
    return _to_pixels(to_picture(image), model, is_fitted=True)


def load_image(path: PathLike, model: Classifier) -> np.ndarray:
    """One file as (H, W, C). See `load_images`."""
    is_array = Path(path).suffix.lower() == ".npy"
    shape = input_shape_of(model) if is_array else photograph_shape(model)
    try:
        if is_array:
            return check_images(np.load(path, mmap_mode="r")[None], shape)[0].copy()
        with (
            Image.open(path, formats=FORMATS) as file,
            _TURN if _check_size(file) > _LARGE_PIXELS else nullcontext(),
        ):
            image = decode(file, model.preprocessing.pixel_range)
            return _to_pixels(image, model, _FITTED in image.info.items())
    except UnidentifiedImageError:
        raise UnreadableImageError(path, f"it is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise UnreadableImageError(path, getattr(error, "strerror", None) or str(error)) from error


def original_size(path: PathLike, model: Classifier) -> tuple[tuple[int, int], bool]:
    """A file's upright (width, height), and whether it is taken as it is, without fitting."""
    height, width, _ = input_shape_of(model)
    if Path(path).suffix.lower() == ".npy":
        return (width, height), True
    with Image.open(path, formats=FORMATS) as file:
        is_sideways = file.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        size = (file.height, file.width) if is_sideways else file.size
        return size, _FITTED in file.info.items() and size == (width, height)


def place_boxes(
    owner: str, boxes: Any, original: tuple[int, int], is_fitted: bool, model: Classifier
) -> np.ndarray:
    """`fit_boxes` for an image whose `original_size` is known."""
    corners = check_boxes(owner, boxes).reshape(-1, 2, 2)
    is_outside = ((corners[:, 0] >= original) | (corners[:, 1] < 0)).any(1)
    if is_outside.any():
        raise ValueError(
            f"The box {corners[is_outside][0].ravel().tolist()} of {owner} lies outside that image "
            f"of {original[0]} × {original[1]} pixels. Is it for another size or rotation?"
        )
    size = input_shape_of(model)[1], input_shape_of(model)[0]
    resized, origin = (
        (original, (0, 0)) if is_fitted else _geometry(original, size, model.preprocessing)
    )
    points = corners * np.divide(resized, original) - origin
    return points.clip(0, size)[..., ::-1].reshape(-1, 4)


def fit_boxes(
    boxes: Any, path: PathLike, model: Classifier, *, fit: Fit | None = None
) -> np.ndarray:
    """A photograph's (x0, y0, x1, y1) boxes as (K, 4) top, left, bottom and right on its image.

    The boxes are in the pixels of the upright photograph, and follow the resize and the crop of
    `load_images`. One that the crop removes becomes empty.
    """
    return place_boxes(os.fspath(path), boxes, *original_size(path, model), model.with_fit(fit))


def save_image(pixels: Any, path: PathLike) -> None:
    """Write one (H, W, C) image so that `load_images` gives it back without resizing it.

    A .png must hold it exactly, so it must have 8-bit values. A .npy takes any floats.
    """
    (image,), suffix = check_images(np.asarray(pixels)[None], None), Path(path).suffix.lower()
    if suffix not in (".png", ".npy"):
        raise ValueError(f"Only .png and .npy keep an image exactly, not {os.fspath(path)}.")
    if suffix == ".png" and image.shape[2] not in (1, 3):
        raise ValueError(f"A PNG holds 1 or 3 channels, not {image.shape[2]}. Save a .npy.")
    if suffix == ".png" and not is_8_bit(image[None])[0]:
        raise ValueError("A PNG would round this image. Attack with quantize=True, or save a .npy.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, image)
        else:
            note = PngImagePlugin.PngInfo()
            note.add_text(*_FITTED)
            # Photographs hold few repeats, so a search for them costs much and saves little.
            to_picture(image).save(file, "PNG", pnginfo=note, compress_type=zlib.Z_RLE)


def load_images(
    paths: PathLike | Iterable[PathLike],
    model: Classifier,
    *,
    fit: Fit | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> np.ndarray:
    """Read files as float32 (N, H, W, C) in [0, 1], resized and cropped as the weights expect.

    EXIF rotation is applied, and transparency is laid on white. With `fit="squash"` or `"pad"` the
    whole picture is kept. What `save_image` wrote for this size is not resized again. A file
    that cannot be read raises `UnreadableImageError`. So does a nearly black one of more than 8
    bits, unless `pixel_range` gives its values of black and white.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not paths:
        raise ValueError("There are no images.")
    shape = len(paths), *input_shape_of(model)
    check_memory(f"Loading {len(paths):,} images at once, without `run_files`,", 4 * prod(shape))
    images = np.empty(shape, np.float32)
    read = partial(load_image, model=model.with_fit(fit, pixel_range))
    for index, image in enumerate(map_in_order(read, paths, usable_cores())):
        images[index] = image
    return images


def matplotlib_data(name: str) -> Path:
    """A file that Matplotlib ships, found without the half second that importing it takes."""
    return Path(str(distribution("matplotlib").locate_file(f"matplotlib/mpl-data/{name}")))


def sample_photograph() -> Path:
    """A portrait of Grace Hopper (US Navy, public domain)."""
    return matplotlib_data("sample_data/grace_hopper.jpg")


def sample_images(shape: Sequence[int] | None, count: int) -> np.ndarray:
    """Different crops of the sample photograph, with a little noise so that no pixels tie."""
    if shape is None:
        raise ValueError("Pass images, or give the Classifier an input_shape.")
    (height, width, channels), random = shape, np.random.default_rng(0)
    with Image.open(sample_photograph()) as file:
        photograph = file.convert("RGB")
    crops = [
        photograph.resize((width, height), box=(x, y, x + 300, y + 300))
        for x, y in random.integers(0, (212, 300), (count, 2)).tolist()
    ]
    pixels = np.array(crops)[..., np.arange(channels) % 3] / 255
    return (0.95 * pixels + 0.05 * random.random(pixels.shape)).astype(np.float32)
