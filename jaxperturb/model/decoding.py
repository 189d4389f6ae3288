"""Decoding a Pillow image as a viewer shows it: upright, on white, and in RGB or grey."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

# The values of black and white in files of more than 8 bits. None is the format's whole range.
PixelRange = tuple[float, float] | None

# Scanners store 8 to 12 bits in 16-bit files, which then reach at most this fraction of white.
_NEARLY_BLACK = 1 / 16
_WHITE_IN_16_BITS = 2**16 - 1
# The value of TIFF's PhotometricInterpretation for inverted grey.
_WHITE_IS_ZERO = 0
_GIVE_RANGE = "Give the values of black and white, as in `pixel_range=(0, 4095)`."


def _to_unit_range(values: np.ndarray, white: float, pixel_range: PixelRange) -> np.ndarray:
    """Scale values of more than 8 bits to [0, 1]. Raise if it is unclear which value is white."""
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


def _decode_high_depth_grey(
    image: Image.Image, tiff_tags: Mapping[int, object], pixel_range: PixelRange
) -> Image.Image:
    """Convert grey of more than 8 bits to floats from 0 to 255. Pillow would clip it."""
    values = np.asarray(image)
    stored_bits = tiff_tags.get(ExifTags.Base.BitsPerSample)
    if image.mode == "F":
        white = 1
    elif stored_bits == (12,):
        white = 2**12 - 1
    elif stored_bits == (32,) and values.max() <= 255:
        white = 255  # no camera has 32 bits: that is how NumPy's plain integers get saved
    else:
        white = _WHITE_IN_16_BITS
    levels = _to_unit_range(values, white, pixel_range)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 1 - levels  # Pillow does this only for files of up to 8 bits
    if "transparency" in image.info:
        levels = np.where(values == image.info["transparency"], 1, levels)
    return Image.fromarray(np.float32(255 * levels))


def _is_16_bit_colour(image: Image.Image) -> bool:
    """Whether the file has 16-bit colours, of which Pillow keeps only the upper 8 bits."""
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    return image.mode == "RGB" and any(";16" in layout or "65535" in layout for layout in layouts)


def _decode_16_bit_colour(path: str, pixel_range: PixelRange) -> Image.Image:
    """Read all 16 bits with OpenCV, scale them, and only then round to 8."""
    import cv2

    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if bgr is None:
        raise ValueError("its 16-bit colours cannot be decoded.")
    levels = _to_unit_range(bgr[..., ::-1], _WHITE_IN_16_BITS, pixel_range)
    return Image.fromarray(np.uint8(np.rint(255 * levels)))


def decode(
    image: Image.Image, pixel_range: PixelRange = None, *, may_change: bool = True
) -> Image.Image:
    """Return an open file's first frame, upright and on white.

    The result has Pillow's mode RGB, or F (floats from 0 to 255) for grey of more than 8 bits.
    With `may_change` the image is turned in place, which saves a copy.
    """
    tiff_tags = dict(getattr(image, "tag_v2", {}))
    if _is_16_bit_colour(image):
        needs_lower_bits = pixel_range or np.asarray(image).max() < 256 * _NEARLY_BLACK
        if needs_lower_bits:
            return _decode_16_bit_colour(image.filename, pixel_range)  # type: ignore[attr-defined]
    if may_change:
        ImageOps.exif_transpose(image, in_place=True)
    else:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return _decode_high_depth_grey(image, tiff_tags, pixel_range)
    # CMYK values mean little without their profile. RGB profiles are ignored, as in training.
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        to_screen = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB"
        )
        return to_screen.apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
