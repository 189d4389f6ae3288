"""Training data from an .npz file or from class folders."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.checks import check_image_shape
from jaxperturb.classifier import Classifier
from jaxperturb.datasets import Dataset
from jaxperturb.io.images import load_images
from jaxperturb.io.inputs import find_inputs
from jaxperturb.ops.devices import MEGABYTE

# Folders that decode to more than this are read again in every epoch.
MOST_IN_MEMORY = 2048 * MEGABYTE
_TEST_FOLDERS = ("test", "val", "valid", "validation")
_SMALL_SIDE, _USUAL_SIZE = 64, (224, 224)


class ImageFiles:
    """Files that stand in for an (N, H, W, C) uint8 array, and are decoded on demand."""

    dtype = np.dtype(np.uint8)

    def __init__(self, paths: Any, image_shape: Sequence[int]) -> None:
        self.paths = np.asarray(paths, object)
        self.shape = (len(paths), *image_shape)

    def __getitem__(self, rows: Any) -> "ImageFiles":
        return ImageFiles(self.paths[rows], self.shape[1:])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        sized = Classifier(lambda x: x, input_shape=self.shape[1:])
        images = np.empty(self.shape, np.uint8)
        for first in range(0, len(images), 256):  # as floats they are four times as large
            rows = slice(first, first + 256)
            images[rows] = np.rint(255 * load_images(self.paths[rows], sized))
        return images


def from_npz(path: Path) -> tuple[Dataset, Dataset | None]:
    """`x_train` and `y_train`, and perhaps `x_test`, `y_test` and the names in `classes`."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is missing, damaged, or not an .npz file.")
    with np.load(path, allow_pickle=False) as file:
        keys = {key.lower(): key for key in file}
        names = file[keys["classes"]].astype(str).tolist() if "classes" in keys else None

        def part(name: str) -> Dataset:
            if not {f"x_{name}", f"y_{name}"} <= keys.keys():
                raise ValueError(f"{path} needs x_{name} and y_{name}, but has {', '.join(file)}.")
            images, labels = file[keys[f"x_{name}"]], file[keys[f"y_{name}"]]
            images = images[..., None] if images.ndim == 3 else images
            check_image_shape(images.shape, None)
            images = images.astype(np.float32, copy=False) if images.dtype.kind == "f" else images
            data = Dataset(images, labels[:, 0] if labels.shape[1:] == (1,) else labels, names)
            data.check(name)
            return data

        return part("train"), part("test") if keys.keys() & {"x_test", "y_test"} else None


def _listed(folder: Path) -> tuple[list[Path], list[str]]:
    inputs, _ = find_inputs([folder])
    if loose := [item.path for item in inputs if item.path.parent == folder]:
        raise ValueError(
            f"{loose[0]} is in no class folder. Each class needs a folder in {folder}."
        )
    return [item.path for item in inputs], [item.folder for item in inputs]


def _own_shape(path: Path) -> tuple[int, ...]:
    with Image.open(path) as image:
        return (*(image.size[::-1] if max(image.size) <= _SMALL_SIDE else _USUAL_SIZE), 3)


def from_folders(root: Path, shape: Sequence[int] = ()) -> tuple[Dataset, Dataset | None]:
    """Class folders in `root`, or in its `train` and its `test` or `val`. Classes count in order.

    Without a `shape`, small images keep the first one's size, and others become 224².
    """
    parts = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    listings = [_listed(parts.get("train", root))]
    if "train" in parts:
        listings += [_listed(parts[name]) for name in _TEST_FOLDERS if name in parts][:1]
    names = sorted(set(listings[0][1]))
    if unknown := sorted(set(listings[-1][1]) - set(names)):
        raise ValueError(
            f"The test images have the class {unknown[0]!r}, and the training images not."
        )
    shape = (*shape, 3)[:3] if shape else _own_shape(listings[0][0][0])
    index = {name: number for number, name in enumerate(names)}
    sets = [
        Dataset(ImageFiles(paths, shape), np.array([index[f] for f in folders]), names)
        for paths, folders in listings
    ]
    if sum(np.prod(data.images.shape) for data in sets) <= MOST_IN_MEMORY:
        sets = [data.loaded() for data in sets]
    return sets[0], sets[1] if sets[1:] else None


def channel_statistics(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation, over some hundreds of evenly spaced images."""
    sample = data.take(slice(None, None, max(1, len(data.labels) // 256))).loaded().images
    pixels = sample.reshape(-1, sample.shape[3]) / (255 if sample.dtype == np.uint8 else 1)
    return pixels.mean(0, np.float64), np.maximum(pixels.std(0, np.float64), 1 / 255)
