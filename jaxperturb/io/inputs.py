"""Finding the image files among the files and folders that a user names."""

import mimetypes
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from jaxperturb.io.image_formats import FORMATS, is_npy, is_other_file
from jaxperturb.io.layout import IMAGE_FOLDERS, is_output_folder

# A class index, or a value for each output of a multi-label model or a regression.
Label: TypeAlias = int | tuple[float, ...]
# An image of a data set: an (H, W, C) array, or a Pillow image.
Pixels: TypeAlias = np.ndarray | Image.Image

# How many characters of a file's name go into the name of its input.
_MAX_STEM = 48


class Input(NamedTuple):
    """One image of a run.

    Attributes:
        path: The file, as the user reaches it. For an image of a data set, the set's name and the
            image's index.
        name: Unique within the run, and safe as a file name.
        id: Selects the image's random numbers. It follows from the path below the folder that was
            named, or from the file's own name, so it does not change with the other inputs.
        folder: The name of the first folder below the one that was named, or else of the file's
            own folder. It may be the image's class.
        label: The true label, or None if that is not known.
        label_source: Where the label is from, in words.
        pixels: Returns the image, if it is from a data set and has no file.
        origin: For an image that an earlier run saved, the input that it was made from.
    """

    path: Path
    name: str
    id: int
    folder: str = ""
    label: Label | None = None
    label_source: str = ""
    pixels: Callable[[], Pixels] | None = None
    origin: Path | None = None


def has_image_type(name: str) -> bool:
    """Whether a file name's suffix is that of an image, in any format."""
    media_type, _ = mimetypes.guess_type(name)
    return media_type is not None and media_type.startswith("image/")


def _is_meant_as_image(path: Path) -> bool:
    """Whether a file in a folder is an input.

    Image formats that cannot be read count too, so that they are reported and not skipped.
    """
    if is_npy(path):
        return path.absolute().parent.name in IMAGE_FOLDERS
    if not path.suffix:
        return not is_other_file(path)  # such as a README or a LICENSE
    has_known_suffix = Image.registered_extensions().get(path.suffix.lower()) in FORMATS
    return has_known_suffix or has_image_type(path.name)


def _raise(error: OSError) -> None:
    raise error


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files in a fixed order, without hidden ones and without earlier runs' outputs."""
    visited = set()  # links can form a loop
    for directory, subfolders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(directory)
        if here.resolve() in visited or (here != folder and is_output_folder(here)):
            subfolders.clear()
            continue
        visited.add(here.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (here / name for name in sorted(files) if not name.startswith("."))


def _file_input(path: Path, relative: Path, number: str) -> Input:
    """Describe a file. `relative` is its path below the folder that the user named."""
    safe_stem = re.sub(r"[^\w-]+", "_", path.stem)[:_MAX_STEM]
    is_in_subfolder = len(relative.parts) > 1
    return Input(
        path,
        name=f"{number}-{safe_stem}",
        id=zlib.crc32(os.fsencode(relative.as_posix())),
        folder=relative.parts[0] if is_in_subfolder else Path(os.path.abspath(path)).parent.name,
    )


def find_inputs(arguments: Sequence[Path]) -> tuple[list[Input], list[Path]]:
    """Return the images, each once, and the files in folders that were skipped as not images.

    A file that is named directly is always an input. Folders are searched with their subfolders.
    """
    # By absolute path: the path as the user reaches it, and its part below the named folder.
    images: dict[str, tuple[Path, Path]] = {}
    skipped = []
    for argument in arguments:
        if not argument.is_dir():
            images.setdefault(os.path.abspath(argument), (argument, Path(argument.name)))
            continue
        for path in _walk(argument):
            if _is_meant_as_image(path):
                images.setdefault(os.path.abspath(path), (path, path.relative_to(argument)))
            else:
                skipped.append(path)
    if not images:
        raise ValueError(f"There are no images in {', '.join(map(str, arguments))}.")
    digits = len(str(len(images)))
    inputs = [
        _file_input(path, relative, f"{number:0{digits}}")
        for number, (path, relative) in enumerate(images.values(), 1)
    ]
    return inputs, skipped
