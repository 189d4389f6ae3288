"""Reading training data from an .npz file, class folders or a table of labels.

Each reader returns the training set, and the test set or None if the source has none.
"""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from jaxperturb.io.datasets import Dataset, Rows
from jaxperturb.io.images import load_images
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.label_tables import read_label_table
from jaxperturb.io.labels import TEST_SPLITS, TRAIN_SPLITS
from jaxperturb.io.npz import class_indices, read_npz
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.decoding import PixelRange
from jaxperturb.runtime.devices import MEGABYTE

# Files that decode to more bytes than this are read again in every epoch.
MAX_BYTES_IN_MEMORY = 2048 * MEGABYTE
# By default, images with no side over this many pixels keep their size, and others are resized.
_SMALL_SIDE = 64
DEFAULT_SIZE = (224, 224)
# Files are decoded to floats, which are four times as large as uint8, so only this many at once.
_DECODED_AT_ONCE = 256


class _LabelledFiles(NamedTuple):
    """Image files, and the name of each one's class."""

    paths: list[Path]
    classes: list[str]


class ImageFiles:
    """Files that stand in for an (N, H, W, C) uint8 array. `np.asarray` decodes them."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        paths: Sequence[Path] | np.ndarray,
        image_shape: Sequence[int],
        pixel_range: PixelRange = None,
    ) -> None:
        self.pixel_range = pixel_range
        self.paths = np.asarray(paths, object)
        self.shape = (len(paths), *image_shape)

    def __getitem__(self, rows: Rows) -> "ImageFiles":
        return ImageFiles(self.paths[rows], self.shape[1:], self.pixel_range)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        # `load_images` takes the shape that it resizes to from a model.
        model = Classifier(lambda x: x, input_shape=self.shape[1:])
        images = np.empty(self.shape, np.uint8)
        for start in range(0, len(images), _DECODED_AT_ONCE):
            rows = slice(start, start + _DECODED_AT_ONCE)
            pixels = load_images(self.paths[rows], model, pixel_range=self.pixel_range)
            images[rows] = np.rint(255 * pixels)
        return images


def from_npz(path: Path, pixel_range: PixelRange = None) -> tuple[Dataset, Dataset | None]:
    """Read an .npz file. See `read_npz` for its keys."""

    def read_split(split: str) -> Dataset | None:
        data = read_npz(path, split, pixel_range)
        if data is None:
            return None
        if data.labels is None:
            raise ValueError(f"{path} needs y_{split}, the labels of its {split} images.")
        data = data._replace(labels=class_indices(data.labels))
        data.check(split)
        return data

    training = read_split("train")
    if training is None:
        raise ValueError(f"{path} needs x_train and y_train.")
    return training, read_split("test")


def _list_class_folders(folder: Path) -> _LabelledFiles:
    inputs, _ = find_inputs([folder])
    for item in inputs:
        if item.path.parent == folder:
            raise ValueError(
                f"{item.path} is in no class folder. Each class needs a folder in {folder}, or "
                "give `labels` a table."
            )
    return _LabelledFiles([item.path for item in inputs], [item.folder for item in inputs])


def _image_shape(requested: Sequence[int], first_file: Path) -> tuple[int, ...]:
    """Return (H, W, C) from a requested (H, W, C) or (H, W), or else from the first file."""
    if requested:
        return (*requested, 3)[:3]
    with Image.open(first_file) as image:
        is_small = max(image.size) <= _SMALL_SIDE
        size = (image.height, image.width) if is_small else DEFAULT_SIZE
    return (*size, 3)


def _as_datasets(
    training: _LabelledFiles,
    test: _LabelledFiles | None,
    class_names: Sequence[str],
    shape: Sequence[int],
    pixel_range: PixelRange,
) -> tuple[Dataset, Dataset | None]:
    """Turn lists of files into data sets, which are decoded now if they fit in memory."""
    if test and (unknown := set(test.classes) - set(class_names)):
        raise ValueError(
            f"The test images have the class {min(unknown)!r}, and the training images not."
        )
    shape = _image_shape(shape, training.paths[0])
    image_count = len(training.paths) + (len(test.paths) if test else 0)
    fits_in_memory = image_count * prod(shape) <= MAX_BYTES_IN_MEMORY
    index_of = {name: index for index, name in enumerate(class_names)}

    def as_dataset(files: _LabelledFiles) -> Dataset:
        labels = np.array([index_of[name] for name in files.classes])
        data = Dataset(ImageFiles(files.paths, shape, pixel_range), labels, class_names)
        return data.loaded() if fits_in_memory else data

    return as_dataset(training), as_dataset(test) if test else None


def _has_subfolders(folder: Path) -> bool:
    return any(path.is_dir() and not path.name.startswith(".") for path in folder.iterdir())


def _split_folders(root: Path) -> tuple[Path, Path | None]:
    """Return the folder that holds the training classes, and the one for testing if it exists."""
    subfolders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    training = next((subfolders[name] for name in TRAIN_SPLITS if name in subfolders), None)
    test = next((subfolders[name] for name in TEST_SPLITS if name in subfolders), None)
    # "train" can also be a class, of vehicles. A class holds images, and a split holds folders.
    if training and (test or _has_subfolders(training)):
        return training, test
    return root, None


def from_folders(
    root: Path, shape: Sequence[int] = (), pixel_range: PixelRange = None
) -> tuple[Dataset, Dataset | None]:
    """Read class folders that are in `root`, or in its `train` and its `test` or `val`.

    The classes are numbered in sorted order. Without a `shape`, small images get the size of the
    first one, and others become 224×224.
    """
    training_folder, test_folder = _split_folders(root)
    training = _list_class_folders(training_folder)
    test = _list_class_folders(test_folder) if test_folder else None
    class_names = sorted(set(training.classes))
    if all(name.lower() in (*TRAIN_SPLITS, *TEST_SPLITS) for name in class_names):
        raise ValueError(
            f"{root} has splits, but none is named train. Name the folder of the classes."
        )
    return _as_datasets(training, test, class_names, shape, pixel_range)


def from_table(
    table: Path,
    root: Path | None,
    column: str | None,
    shape: Sequence[int],
    pixel_range: PixelRange,
) -> tuple[Dataset, Dataset | None]:
    """Read the images below `root` that a table labels, or without a root all that it names.

    The classes are numbered in sorted order, by value if all of them are numbers.
    """
    folder = root or table.parent
    inputs, _ = find_inputs([folder])
    paths = [item.path for item in inputs]
    cells_of_image, _ = read_label_table(table, paths, column, is_source=root is None)
    files = _LabelledFiles([], [])
    for index, cells in sorted(cells_of_image.items()):
        labels = sorted({cell for cell in cells if cell})
        if len(labels) > 1:
            raise ValueError(f"{table} gives {paths[index]} the labels {' and '.join(labels)}.")
        if labels:
            files.paths.append(paths[index])
            files.classes.append(labels[0])
    if not files.paths:
        raise ValueError(f"{table} labels none of the images in {folder}.")
    are_numbers = all(name.isdecimal() for name in files.classes)
    class_names = sorted(set(files.classes), key=int if are_numbers else str)
    return _as_datasets(files, None, class_names, shape, pixel_range)
