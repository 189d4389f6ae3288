"""Training data from an .npz file, class folders or a table of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.io.array_inputs import class_indices, read_npz
from jaxperturb.io.datasets import Dataset
from jaxperturb.io.decoding import PixelRange
from jaxperturb.io.images import load_images
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.label_tables import read_label_table
from jaxperturb.io.labels import TEST_SPLITS, TRAIN_SPLITS
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.devices import MEGABYTE

# Folders that decode to more than this are read again in every epoch.
MOST_IN_MEMORY = 2048 * MEGABYTE
_SMALL_SIDE, _USUAL_SIZE = 64, (224, 224)
# Files, and the name of each one's class.
_Listing = tuple[list[Path], list[str]]


class ImageFiles:
    """Files that stand in for an (N, H, W, C) uint8 array, and are decoded on demand."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self, paths: Any, image_shape: Sequence[int], pixel_range: PixelRange = None
    ) -> None:
        self.pixel_range = pixel_range
        self.paths = np.asarray(paths, object)
        self.shape = (len(paths), *image_shape)

    def __getitem__(self, rows: Any) -> "ImageFiles":
        return ImageFiles(self.paths[rows], self.shape[1:], self.pixel_range)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        sized = Classifier(lambda x: x, input_shape=self.shape[1:])
        images = np.empty(self.shape, np.uint8)
        for first in range(0, len(images), 256):  # as floats they are four times as large
            rows = slice(first, first + 256)
            images[rows] = np.rint(
                255 * load_images(self.paths[rows], sized, pixel_range=self.pixel_range)
            )
        return images


def from_npz(path: Path, pixel_range: PixelRange = None) -> tuple[Dataset, Dataset | None]:
    """The training set, and perhaps a test set. See `read_npz` for the keys."""

    def part(name: str) -> Dataset | None:
        if (data := read_npz(path, name, pixel_range)) is None:
            return None
        if data.labels is None:
            raise ValueError(f"{path} needs y_{name}, the labels of its {name} images.")
        data = data._replace(labels=class_indices(data.labels))
        data.check(name)
        return data

    if (data := part("train")) is None:
        raise ValueError(f"{path} needs x_train and y_train.")
    return data, part("test")


def _listed(folder: Path) -> _Listing:
    inputs, _ = find_inputs([folder])
    if loose := [item.path for item in inputs if item.path.parent == folder]:
        raise ValueError(
            f"{loose[0]} is in no class folder. Each class needs a folder in {folder}, or give "
            "--labels a table."
        )
    return [item.path for item in inputs], [item.folder for item in inputs]


def _own_shape(path: Path) -> tuple[int, ...]:
    with Image.open(path) as image:
        return (*(image.size[::-1] if max(image.size) <= _SMALL_SIDE else _USUAL_SIZE), 3)


def _datasets(
    listings: Sequence[_Listing],
    names: Sequence[str],
    shape: Sequence[int],
    pixel_range: PixelRange,
) -> tuple[Dataset, Dataset | None]:
    """Without a `shape`, small images keep the first one's size, and others become 224²."""
    if unknown := sorted(set(listings[-1][1]) - set(names)):
        raise ValueError(
            f"The test images have the class {unknown[0]!r}, and the training images not."
        )
    shape = (*shape, 3)[:3] if shape else _own_shape(listings[0][0][0])
    index = {name: number for number, name in enumerate(names)}
    sets = [
        Dataset(ImageFiles(paths, shape, pixel_range), np.array([index[c] for c in classes]), names)
        for paths, classes in listings
    ]
    if sum(np.prod(data.images.shape) for data in sets) <= MOST_IN_MEMORY:
        sets = [data.loaded() for data in sets]
    return sets[0], sets[1] if sets[1:] else None


def from_folders(
    root: Path, shape: Sequence[int] = (), pixel_range: PixelRange = None
) -> tuple[Dataset, Dataset | None]:
    """Class folders in `root`, or in its `train` and `test` or `val`. Classes count in order."""
    parts = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    training = next((parts[name] for name in TRAIN_SPLITS if name in parts), None)
    tests = [parts[name] for name in TEST_SPLITS if name in parts]
    # "train" is also a class, of vehicles. That holds images, where a split holds folders.
    if training and (tests or any(p.is_dir() and p.name[0] != "." for p in training.iterdir())):
        listings = [_listed(folder) for folder in (training, *tests[:1])]
    else:
        listings = [_listed(root)]
    if set(map(str.lower, listings[0][1])) <= {*TRAIN_SPLITS, *TEST_SPLITS}:
        raise ValueError(
            f"{root} has splits, but none is named train. Name the folder of the classes."
        )
    return _datasets(listings, sorted(set(listings[0][1])), shape, pixel_range)


def from_table(
    table: Path,
    root: Path | None,
    column: str | None,
    shape: Sequence[int],
    pixel_range: PixelRange,
) -> tuple[Dataset, Dataset | None]:
    """The images below `root` that the table labels, or without a root all that it names.

    Classes count in sorted order, and numbers by value.
    """
    is_source, root = root is None, root or table.parent
    paths = [item.path for item in find_inputs([root])[0]]
    cells, _ = read_label_table(table, paths, column, is_source=is_source)
    labels = {paths[row]: set(filter(None, own)) for row, own in sorted(cells.items()) if any(own)}
    for path, own in labels.items():
        if len(own) > 1:
            raise ValueError(f"{table} gives {path} the labels {' and '.join(sorted(own))}.")
    if not (classes := [own.pop() for own in labels.values()]):
        raise ValueError(f"{table} labels none of the images in {root}.")
    names = sorted(set(classes), key=int if all(map(str.isdecimal, classes)) else str)
    return _datasets([(list(labels), classes)], names, shape, pixel_range)


def channel_statistics(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation, over some hundreds of evenly spaced images."""
    sample = data.take(slice(None, None, max(1, len(data.labels) // 256))).loaded().images
    pixels = sample.reshape(-1, sample.shape[3]) / (255 if sample.dtype == np.uint8 else 1)
    return pixels.mean(0, np.float64), np.maximum(pixels.std(0, np.float64), 1 / 255)
