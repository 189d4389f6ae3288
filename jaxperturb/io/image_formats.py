"""Which files are read as images."""

from pathlib import Path

from PIL import Image, UnidentifiedImageError

from jaxperturb.io.files import PathLike

# Pillow knows more formats, but it reads EPS by running the file in Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")


def is_npy(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npy"


def is_other_file(path: PathLike) -> bool:
    """Whether a file's first bytes show that it is not an image."""
    try:
        Image.open(path, formats=FORMATS).close()
    except Exception as error:  # any other fault is reported when the image is read
        return isinstance(error, UnidentifiedImageError)
    return False
