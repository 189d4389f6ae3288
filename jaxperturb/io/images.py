"""Reading image files as a model's input, and writing images so that they read back exactly."""

import os
import threading
import zlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.metadata import distribution
from math import prod
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from jaxperturb.checks import as_floats, check_images, is_8_bit
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.io.image_formats import FORMATS, is_npy
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.decoding import decode
from jaxperturb.model.fitting import (
    Size,
    fit_picture,
    input_shape_of,
    input_size_of,
    photograph_shape,
)
from jaxperturb.model.inputs import check_model
from jaxperturb.model.preprocessing import Fit
from jaxperturb.runtime.devices import check_memory
from jaxperturb.runtime.threads import map_in_order, usable_cores
from jaxperturb.types import AnyArray, HasArrayInterface, HasArrayMethod

# The PNG text chunk that marks a file of `save_image`. Resizing it again would wipe out an attack.
_FITTED_MARK = "jaxperturb", "model input"
# Pillow's own limit, which a program may have lifted.
MAX_PIXELS = 178_956_970
# Decoding takes about 12 bytes a pixel, so threads take turns at files that are larger than this.
_LARGE_PIXELS = 32_000_000
_LARGE_FILE_LOCK = threading.Lock()
# The EXIF orientations that swap width and height.
_SIDEWAYS = (5, 6, 7, 8)
_SAMPLE_CROP_SIDE = 300


class UnreadableImageError(ValueError):
    """An image file is missing, damaged, too large or not an image.

    Args:
        path: The file.
        reason: What is wrong with it.

    Attributes:
        reason: The message without the file's name.

    Example:
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> try:
        ...     jp.load_images("missing.png", model)
        ... except jp.UnreadableImageError as error:
        ...     print(error.reason)
        No such file or directory
    """

    def __init__(self, path: PathLike, reason: str) -> None:
        super().__init__(f"Cannot read {os.fspath(path)}: {reason}")
        self.reason = reason


def _checked_pixel_count(file: Image.Image) -> int:
    count = file.width * file.height
    if count > MAX_PIXELS:
        raise ValueError(f"it has {count:,} pixels, over the limit of {MAX_PIXELS:,}.")
    return count


def is_unreadable(path: PathLike) -> bool:
    """Whether a file is damaged, too large or not an image. A .npy file is not checked."""
    if is_npy(path):
        return False
    try:
        with Image.open(path, formats=FORMATS) as file:
            _checked_pixel_count(file)
            file.load()
    except Exception:  # Pillow's decoders raise many kinds of error on damaged files
        return True
    return False


def _has_fitted_mark(picture: Image.Image) -> bool:
    return _FITTED_MARK in picture.info.items()


def original_size(path: PathLike, model: Classifier) -> tuple[Size, bool]:
    """Return a file's upright (width, height), and whether it is the model's input already."""
    input_size = input_size_of(model)
    if is_npy(path):
        return input_size, True
    with Image.open(path, formats=FORMATS) as file:
        is_sideways = file.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        size = (file.height, file.width) if is_sideways else file.size
        return size, _has_fitted_mark(file) and size == input_size


def load_image(path: PathLike, model: Classifier) -> np.ndarray:
    """Read one file as (H, W, C): uint8 if it has 8 bits, or else floats. See `load_images`."""
    # A model that cannot take the file is not the file's fault, so this is outside the `try`.
    shape = input_shape_of(model) if is_npy(path) else photograph_shape(model)
    try:
        if is_npy(path):
            return check_images(np.load(path, mmap_mode="r")[None], shape)[0].copy()
        with Image.open(path, formats=FORMATS) as file:
            is_large = _checked_pixel_count(file) > _LARGE_PIXELS
            with _LARGE_FILE_LOCK if is_large else nullcontext():
                picture = decode(file, model.preprocessing.pixel_range)
                return fit_picture(picture, model, may_be_fitted=_has_fitted_mark(picture))
    except UnidentifiedImageError:
        raise UnreadableImageError(path, f"it is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        raise UnreadableImageError(path, getattr(error, "strerror", None) or str(error)) from error


def load_images(
    paths: PathLike | Iterable[PathLike],
    model: Classifier,
    *,
    fit: Fit | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> np.ndarray:
    """Read image files, resized and cropped as the model's weights expect.

    EXIF rotation is applied, and transparency is laid on white. A file that `save_image` wrote
    for this size is not resized again.

    Args:
        paths: One file or N of them: JPEG, PNG, WebP, TIFF, BMP, GIF, PPM, AVIF or JPEG 2000. A
            .npy file must hold one image of the model's own shape.
        model: Gives the `input_shape` and the `preprocessing`.
        fit: "crop" cuts out the centre. "squash" and "pad" keep the whole picture. None, the
            default, follows the model's preprocessing.
        pixel_range: The values of black and white in files of more than 8 bits, such as
            (0, 4095). None, the default, follows the model's preprocessing, which usually takes
            the format's whole range.

    Returns:
        Float32 images of shape (N, H, W, C) in [0, 1].

    Raises:
        UnreadableImageError: If a file cannot be read. Also if it has more than 8 bits and is
            nearly black, unless `pixel_range` is given.

    Example:
        >>> from PIL import Image
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> Image.new("RGB", (64, 48), "red").save("red.png")
        >>> images = jp.load_images(["red.png"], model)
        >>> images.shape, images[0, 0, 0].tolist()
        ((1, 8, 8, 3), [1.0, 0.0, 0.0])
    """
    check_model(model)
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not paths:
        raise ValueError("There are no images.")
    shape = len(paths), *input_shape_of(model)
    check_memory(f"Loading {len(paths):,} images at once, without `run_files`,", 4 * prod(shape))
    images = np.empty(shape, np.float32)
    read = partial(load_image, model=model.with_fit(fit, pixel_range))
    for index, image in enumerate(map_in_order(read, paths, usable_cores())):
        images[index] = as_floats(image)
    return images


def visible(pixels: np.ndarray) -> np.ndarray:
    """Return a grey or RGB image as it is, and any other as the mean of its channels."""
    is_grey_or_rgb = pixels.shape[2:] in ((), (1,), (3,))
    return pixels if is_grey_or_rgb else pixels.mean(2, keepdims=True)


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Round (H, W) or (H, W, C) values in [0, 1] to an 8-bit Pillow image."""
    levels = np.rint(np.clip(visible(np.asarray(pixels)), 0, 1) * 255).astype(np.uint8)
    if levels.shape[2:] == (1,):
        levels = levels[..., 0]
    return Image.fromarray(levels)


def fits_png(images: np.ndarray) -> np.ndarray:
    """For each image of a batch, whether a PNG can hold it exactly."""
    return is_8_bit(images) & (images.shape[3] in (1, 3))


def save_image(pixels: AnyArray | HasArrayMethod | HasArrayInterface, path: PathLike) -> None:
    """Write one image so that `load_images` gives it back exactly, without resizing it.

    Args:
        pixels: One (H, W, C) image, as floats in [0, 1] or as uint8.
        path: A .png or .npy file. A PNG needs 1 or 3 channels and values that are multiples of
            1/255, as attacks give with `quantize=True`. A .npy takes any floats.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> image = np.random.default_rng(0).random((8, 8, 3), np.float32)
        >>> jp.save_image(image, "image.npy")
        >>> np.array_equal(jp.load_images("image.npy", model)[0], image)
        True
    """
    (image,) = check_images(np.asarray(pixels)[None], None)
    suffix = Path(path).suffix.lower()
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
            metadata = PngImagePlugin.PngInfo()
            metadata.add_text(*_FITTED_MARK)
            # Photographs hold few repeats, so zlib's search for them costs much and saves little.
            to_picture(image).save(file, "PNG", pnginfo=metadata, compress_type=zlib.Z_RLE)


def matplotlib_data(name: str) -> Path:
    """Find a file that Matplotlib ships, without the half second that importing it takes."""
    return Path(str(distribution("matplotlib").locate_file(f"matplotlib/mpl-data/{name}")))


def sample_photograph() -> Path:
    """Find a photograph to try things on: Grace Hopper (US Navy, public domain).

    Returns:
        The path of a JPEG file that ships with Matplotlib.

    Example:
        >>> import jaxperturb as jp
        >>> jp.sample_photograph().name
        'grace_hopper.jpg'
    """
    return matplotlib_data("sample_data/grace_hopper.jpg")


def sample_images(shape: Sequence[int] | None, count: int) -> np.ndarray:
    """Return `count` different crops of the sample photograph, each of `shape` (H, W, C).

    A little noise is added, so that no two pixels tie in a max-pool.
    """
    if shape is None:
        raise ValueError("Pass images, or give the Classifier an input_shape.")
    height, width, channels = shape
    random = np.random.default_rng(0)
    with Image.open(sample_photograph()) as file:
        photograph = file.convert("RGB")
    side = _SAMPLE_CROP_SIDE
    corners = random.integers(0, (photograph.width - side, photograph.height - side), (count, 2))
    crops = [
        photograph.resize((width, height), box=(x, y, x + side, y + side))
        for x, y in corners.tolist()
    ]
    pixels = np.array(crops)[..., np.arange(channels) % 3] / 255
    return (0.95 * pixels + 0.05 * random.random(pixels.shape)).astype(np.float32)
