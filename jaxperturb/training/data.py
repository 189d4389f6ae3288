"""Loading the data that the settings name, and the Gabor paper's choices for each data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxperturb.io.datasets import Dataset
from jaxperturb.io.label_tables import TABLE_SUFFIXES
from jaxperturb.io.labels import FOLDERS
from jaxperturb.io.training_data import DEFAULT_SIZE, from_folders, from_npz, from_table
from jaxperturb.training.settings import Augmentation, DataSettings

_MAX_HELD_OUT = 5000
# The mean and standard deviation of a user's own data are measured on about this many images.
_STATISTICS_SAMPLE = 256


class NamedDatasetLoader(Protocol):
    """Loads MNIST, CIFAR or SVHN by name, as `torch_bridge.load_dataset` does."""

    def __call__(self, name: str, *, train: bool, root: Path | None) -> Dataset: ...


class Conventions(NamedTuple):
    """The choices that depend on the data set. The defaults are for a user's own data.

    Attributes:
        augment: The augmentation.
        mean, std: The normalisation. Where they are empty, they are measured on the data.
        eps: The radii at which the best model is attacked.
        wide_resnet: The fields of a `GaborNetwork` that differ from those of WRN-28-10.
    """

    augment: Augmentation = "crop"
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    eps: Sequence[float] = (2 / 255, 8 / 255, 16 / 255, 0.1)
    wide_resnet: Mapping[str, Any] = {}


CONVENTIONS = {
    "mnist": Conventions("none", [0.1307], [0.3081], eps=(0.1, 0.2, 0.3, 0.4)),
    "cifar10": Conventions("crop-flip", [0.5], [0.2]),
    "cifar100": Conventions("crop-flip", [0.5], [0.2]),
    "svhn": Conventions(
        "crop", [0.5], [0.5], wide_resnet={"depth": 16, "widening": 4, "dropout": 0.4}
    ),
    "imagenet": Conventions("crop-flip", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
}


def standard_name(dataset: str) -> str | None:
    """Return the key in `CONVENTIONS` for a name such as "CIFAR-10", or None for a path."""
    name = dataset.lower().replace("-", "")
    return name if name in CONVENTIONS else None


def conventions_for(dataset: str) -> Conventions:
    name = standard_name(dataset)
    return CONVENTIONS[name] if name else Conventions()


def default_holdout(data: Dataset) -> int:
    """Return how many images to hold out: a tenth, but at least 1 and at most 5,000."""
    return max(1, min(_MAX_HELD_OUT, len(data.labels) // 10))


def channel_statistics(data: Dataset) -> tuple[list[float], list[float]]:
    """Measure each channel's mean and standard deviation, on some evenly spaced images."""
    stride = max(1, len(data.labels) // _STATISTICS_SAMPLE)
    images = np.asarray(data.images[::stride])
    white = 255 if images.dtype == np.uint8 else 1
    pixels = images.reshape(-1, images.shape[3]) / white
    # A constant channel must not get a deviation of 0, which the network divides by.
    std = np.maximum(pixels.std(0, np.float64), 1 / 255)
    return pixels.mean(0, np.float64).tolist(), std.tolist()


def _read(settings: DataSettings, load_named: NamedDatasetLoader) -> tuple[Dataset, Dataset | None]:
    name = standard_name(settings.dataset)
    path = Path(settings.dataset)
    root = Path(settings.data) if settings.data else None
    shape, pixel_range = settings.input_shape, settings.pixel_range
    if settings.labels is not None and settings.labels != FOLDERS:
        if not path.is_dir():
            raise ValueError("`labels` is for a folder of images.")
        return from_table(Path(settings.labels), path, settings.label_column, shape, pixel_range)
    if name == "imagenet":
        if root is None:
            raise ValueError("ImageNet needs `data`, the folder that holds train and val.")
        return from_folders(root, shape or DEFAULT_SIZE)
    if name:
        return load_named(name, train=True, root=root), load_named(name, train=False, root=root)
    if path.is_dir():
        return from_folders(path, shape, pixel_range)
    if path.suffix.lower() == ".npz":
        return from_npz(path, pixel_range)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return from_table(path, None, settings.label_column, shape, pixel_range)
    raise ValueError(
        f"`dataset` is one of {', '.join(CONVENTIONS)}, a table, an .npz or a folder, not "
        f"{settings.dataset!r}."
    )


def load_data(settings: DataSettings, load_named: NamedDatasetLoader) -> tuple[Dataset, Dataset]:
    """Load the training set and the test set. Without a test set, a tenth is set aside for it."""
    data, test = _read(settings, load_named)
    requested = tuple(settings.input_shape)  # it may lack the channels, or be empty
    if requested != data.images.shape[1 : 1 + len(requested)]:
        raise ValueError(f"The images are {data.images.shape[1:]}, not {requested}.")
    if test is None:
        return data.split(default_holdout(data))
    return data, test
