"""An image file as a viewer shows it: upright, on white, and in RGB or grey."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from jaxperturb.io.files import PathLike

# Pillow knows more, but reads EPS by running it in Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# Scanners store 8 to 12 bits in files of 16, which then reach at most this fraction of white.
_NEARLY_BLACK = 1 / 16
_GIVE_RANGE = (
    "Give the values of black and white, as in pixel_range=(0, 4095) (--pixel-range 0,4095)."
)
PixelRange = tuple[float, float] | None


def is_stray(path: PathLike) -> bool:
    """Whether a file's first bytes show that it is no image."""
    try:
        Image.open(path, formats=FORMATS).close()
    except Exception as error:  # any other fault is reported when the image is read
        return isinstance(error, UnidentifiedImageError) and Path(path).suffix.lower() != ".npy"
    return False


def _scaled(values: np.ndarray, white: float, pixel_range: PixelRange) -> np.ndarray:
    """Deep values as floats from 0 to 1. A range that the file does not settle is refused."""
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values.")
    if pixel_range:
        black, white = pixel_range
        return ((values - np.float32(black)) / np.float32(white - black)).clip(0, 1)
    if low < 0 or high > white:
        raise ValueError(
            f"its values span {low:g} to {high:g}, so it is unclear what is white. {_GIVE_RANGE}"
        )
    if white > 1 and 0 < high <= _NEARLY_BLACK * white:
        raise ValueError(
            f"its brightest value is {high:g} of {white:g}, so it is nearly black, or has fewer "
            f"bits than its format. {_GIVE_RANGE}"
        )
    return values / np.float32(white)


def _deep_grey(image: Image.Image, tags: dict, pixel_range: PixelRange) -> Image.Image:
    """Grey of over 8 bits as floats from 0 to 255. Pillow's own conversion would clip it."""
    values = np.asarray(image)
    stored = tags.get(ExifTags.Base.BitsPerSample)
    bits = 12 if stored == (12,) else 16
    if stored == (32,) and values.max() <= 255:
        bits = 8  # no camera has 32 bits: that is how NumPy's plain integers get saved
    levels = _scaled(values, 1 if image.mode == "F" else 2**bits - 1, pixel_range)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        levels = 1 - levels  # "white is zero", which Pillow follows only up to 8 bits
    if "transparency" in image.info:
        levels = np.where(values == image.info["transparency"], 1, levels)
    return Image.fromarray(np.float32(255 * levels))


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the upper 8 bits of such a file."""
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    return image.mode == "RGB" and any(";16" in own or "65535" in own for own in layouts)


def _deep_colour(path: str, pixel_range: PixelRange) -> Image.Image:
    import cv2

    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if values is None:
        raise ValueError("its 16-bit colours cannot be decoded.")
    return Image.fromarray(np.uint8(np.rint(255 * _scaled(values[..., ::-1], 65535, pixel_range))))


def decode(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """An open file's first frame, upright and on white, in mode RGB or F."""
    tags = dict(getattr(image, "tag_v2", {}))
    if _is_deep_colour(image) and (pixel_range or np.asarray(image).max() < 256 * _NEARLY_BLACK):
        return _deep_colour(image.filename, pixel_range)  # type: ignore[attr-defined]
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        return _deep_grey(image, tags, pixel_range)
    # Ink means little without its profile. RGB profiles are ignored, as they were in training.
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        to_screen = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB"
        )
        return to_screen.apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
