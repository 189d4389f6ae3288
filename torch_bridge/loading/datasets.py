"""MNIST, CIFAR-10, CIFAR-100 and SVHN through torchvision, and ImageNet's class ids."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from jaxperturb.io.datasets import Dataset

_CLASSES = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100", "svhn": "SVHN"}


def load_dataset(name: str, *, train: bool = False, root: Path | None = None) -> Dataset:
    """The test or training set from `root`, to which torchvision downloads whatever is missing.

    By default that is a folder in PyTorch's cache.
    """
    from torchvision import datasets

    if (kind := _CLASSES.get(name.lower().replace("-", ""))) is None:
        raise ValueError(f"The data set is one of {', '.join(_CLASSES)}, not {name!r}.")
    root = root or Path(torch.hub.get_dir()).parent / "datasets"
    split = {"split": "train" if train else "test"} if kind == "SVHN" else {"train": train}
    try:
        found = getattr(datasets, kind)(root, download=True, **split)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{kind} is not in {root}, and cannot be downloaded ({reason}). Give --data the folder "
            "that torchvision takes as its root."
        ) from error
    images = np.asarray(found.data)
    if kind == "SVHN":
        images = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    labels = np.asarray(found.labels if kind == "SVHN" else found.targets, np.int32)
    names = found.classes if kind.startswith("CIFAR") else [str(digit) for digit in range(10)]
    return Dataset(images.reshape(*images.shape[:3], -1), labels, names)


@cache
def wordnet_ids(class_count: int) -> list[str]:
    """The folder names of the ImageNet subset with this many classes, in index order, if any."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []
