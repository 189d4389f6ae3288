"""What `--dataset` means to `jaxperturb train`, and the paper's settings for each data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxperturb.io.datasets import Dataset
from jaxperturb.io.label_tables import TABLE_SUFFIXES
from jaxperturb.io.labels import FOLDERS
from jaxperturb.io.training_data import from_folders, from_npz, from_table
from jaxperturb.training.step import Augmentation

MOST_HELD_OUT = 5000
COLOUR_EPS = (2 / 255, 8 / 255, 16 / 255, 0.1)


class Conventions(NamedTuple):
    """A `mean` of None is measured on the data. `wide` is the wide ResNet's design."""

    augment: Augmentation = "crop"
    mean: Any = None
    std: Any = None
    eps: Sequence[float] = COLOUR_EPS
    wide: tuple[int, int, float] = (28, 10, 0.3)


CONVENTIONS = {
    "mnist": Conventions("none", 0.1307, 0.3081, (0.1, 0.2, 0.3, 0.4)),
    "cifar10": Conventions("crop-flip", 0.5, 0.2),
    "cifar100": Conventions("crop-flip", 0.5, 0.2),
    "svhn": Conventions("crop", 0.5, 0.5, wide=(16, 4, 0.4)),
    "imagenet": Conventions("crop-flip", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
# What `robustness` is given for each `--attack`.
PROTOCOLS: dict[str, dict[str, Any]] = {
    "auto": {"attack": "auto"},
    "pgd": {"attack": "pgd"},
    "paper": {"attack": "pgd", "steps": 200, "restarts": 10, "step_size": 8 / 255},
}


def known_name(dataset: str) -> str | None:
    name = dataset.lower().replace("-", "")
    return name if name in CONVENTIONS else None


def a_tenth(data: Dataset) -> int:
    return max(1, min(MOST_HELD_OUT, len(data.labels) // 10))


def _read(settings: Mapping[str, Any]) -> tuple[Dataset, Dataset | None]:
    dataset, root, labels = settings["dataset"], settings["data"], settings["labels"]
    name = known_name(dataset)
    path = Path(dataset)
    reading = (settings["input_shape"], settings["pixel_range"])
    if labels not in (None, FOLDERS):
        if not path.is_dir():
            raise ValueError("--labels is for a folder of images.")
        return from_table(Path(labels), path, settings["label_column"], *reading)
    if name == "imagenet":
        if root is None:
            raise ValueError("ImageNet needs --data, the folder that holds train and val.")
        return from_folders(Path(root), reading[0] or (224, 224))
    if name:
        from torch_bridge.loading.datasets import load_dataset  # takes seconds

        folder = Path(root) if root else None
        return load_dataset(name, train=True, root=folder), load_dataset(name, root=folder)
    if path.is_dir():
        return from_folders(path, *reading)
    if path.suffix.lower() == ".npz":
        return from_npz(path, settings["pixel_range"])
    if path.suffix.lower() in TABLE_SUFFIXES:
        return from_table(path, None, settings["label_column"], *reading)
    raise ValueError(
        f"--dataset is one of {', '.join(CONVENTIONS)}, a table, an .npz or a folder, not "
        f"{dataset!r}."
    )


def load_data(settings: Mapping[str, Any]) -> tuple[Dataset, Dataset]:
    """The training set and the test set. Where there is no test set, a tenth is set aside."""
    (data, test), shape = _read(settings), tuple(settings["input_shape"])
    if shape != data.images.shape[1 : 1 + len(shape)]:
        raise ValueError(f"The images are {data.images.shape[1:]}, not {shape}.")
    return data.split(a_tenth(data)) if test is None else (data, test)
