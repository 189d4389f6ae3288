"""What `--dataset` means to `jaxperturb train`, and the paper's settings for each data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxperturb.datasets import Dataset
from jaxperturb.gabor.step import Augmentation
from jaxperturb.io.training_data import from_folders, from_npz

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


def load_data(dataset: str, root: str | None, shape: Sequence[int]) -> tuple[Dataset, Dataset]:
    """The training set and the test set. Where there is no test set, a tenth is set aside."""
    name, path = known_name(dataset), Path(dataset)
    if name == "imagenet":
        if root is None:
            raise ValueError("ImageNet needs --data, the folder that holds train and val.")
        data, test = from_folders(Path(root), shape or (224, 224))
    elif name:
        from torch_bridge.datasets import load_dataset  # takes seconds

        folder = Path(root) if root else None
        data, test = (load_dataset(name, train=train, root=folder) for train in (True, False))
    elif path.is_dir():
        data, test = from_folders(path, shape)
    elif path.suffix.lower() == ".npz":
        data, test = from_npz(path)
    else:
        raise ValueError(
            f"--dataset is one of {', '.join(CONVENTIONS)}, an .npz or a folder, not {dataset!r}."
        )
    if tuple(shape) != data.images.shape[1 : 1 + len(shape)]:
        raise ValueError(f"The images are {data.images.shape[1:]}, not {tuple(shape)}.")
    return data.split(a_tenth(data)) if test is None else (data, test)
