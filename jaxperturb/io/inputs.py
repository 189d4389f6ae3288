"""From the files and folders that a user names to a list of images."""

import mimetypes
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from jaxperturb.io.decoding import FORMATS, is_stray
from jaxperturb.io.layout import ADVERSARIAL, RESTORED, is_output_folder


class Input(NamedTuple):
    """One image of a run.

    Attributes:
        path: As the user reaches it. For an image of a data set, the set's name and its index.
        name: Unique within the run, and safe as a file name.
        id: Seeds the image's noise. It follows from the path below the folder that was named, or
            from the file's own name, so it does not change with the other inputs.
        folder: The first folder below the one that was named, or else the file's own.
        label: Its true class, or another head's label. None if that is not known.
        label_source: Where the label is from, in words.
        pixels: Returns the image, if it is from a data set and has no file.
        origin: For an image that an earlier run saved, the input that it was made from.
    """

    path: Path
    name: str
    id: int
    folder: str = ""
    label: Any = None
    label_source: str = ""
    pixels: Callable[[], Any] | None = None
    origin: Path | None = None


def _is_meant_as_image(path: Path) -> bool:
    """Formats that cannot be read count too, so that they are reported and not passed over."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return path.absolute().parent.name in (ADVERSARIAL, RESTORED)
    if not suffix:
        return not is_stray(path)  # such as a README or a LICENSE
    kind, _ = mimetypes.guess_type(path.name)
    return Image.registered_extensions().get(suffix) in FORMATS or str(kind).startswith("image/")


def _raise(error: OSError) -> None:
    raise error


def _walk(folder: Path) -> Iterator[Path]:
    """Files in a fixed order, without hidden ones and without earlier runs' pictures."""
    visited = set()
    for directory, subfolders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(directory)
        if here.resolve() in visited or (here != folder and is_output_folder(here)):
            subfolders.clear()
            continue
        visited.add(here.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (here / name for name in sorted(files) if not name.startswith("."))


def find_inputs(arguments: Sequence[Path]) -> tuple[list[Input], list[Path]]:
    """The images, each once, and the files in folders that were passed over as not images."""
    relative_paths: dict[str, tuple[Path, Path]] = {}
    skipped = []
    for argument in arguments:
        root = argument if argument.is_dir() else argument.parent
        for path in _walk(argument) if argument.is_dir() else [argument]:
            if path == argument or _is_meant_as_image(path):
                relative_paths.setdefault(os.path.abspath(path), (path, path.relative_to(root)))
            else:
                skipped.append(path)
    if not relative_paths:
        raise ValueError(f"There are no images in {', '.join(map(str, arguments))}.")
    digits = len(str(len(relative_paths)))
    inputs = [
        Input(
            path,
            f"{number:0{digits}}-" + re.sub(r"[^\w-]+", "_", path.stem)[:48],
            zlib.crc32(os.fsencode(relative.as_posix())),
            relative.parts[0] if relative.parent.parts else Path(os.path.abspath(path)).parent.name,
        )
        for number, (path, relative) in enumerate(relative_paths.values(), 1)
    ]
    return inputs, skipped
