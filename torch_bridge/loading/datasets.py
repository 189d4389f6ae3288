"""MNIST, CIFAR-10, CIFAR-100 and SVHN through torchvision, and ImageNet's class ids."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from jaxperturb.io.datasets import Dataset
from jaxperturb.io.files import PathLike

# Each data set's class in `torchvision.datasets`.
_TORCHVISION_NAMES = {
    "mnist": "MNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}


def load_dataset(name: str, *, train: bool = False, root: PathLike | None = None) -> Dataset:
    """Load one of the small standard data sets into memory, and download it if it is missing.

    Args:
        name: "mnist", "cifar10", "cifar100" or "svhn". Case and hyphens do not matter.
        train: Load the training set. By default, the test set.
        root: The folder that torchvision takes as its `root`. None is the folder `datasets` in
            PyTorch's cache.

    Returns:
        A Dataset with (N, H, W, C) uint8 `images`, (N,) `labels`, and `class_names`.

    Example:
        To need no download, this first writes two black images in MNIST's file format.

        >>> import pathlib, struct, torch_bridge as tb
        >>> raw = pathlib.Path("data/MNIST/raw")
        >>> raw.mkdir(parents=True)
        >>> images = struct.pack(">4i", 2051, 2, 28, 28) + bytes(2 * 28 * 28)
        >>> labels = struct.pack(">2i", 2049, 2) + bytes([7, 2])
        >>> for split in ("train", "t10k"):
        ...     _ = (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        ...     _ = (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)
        >>> mnist = tb.load_dataset("mnist", root="data")
        >>> mnist.images.shape, mnist.labels.tolist()
        ((2, 28, 28, 1), [7, 2])
    """
    from torchvision import datasets

    title = _TORCHVISION_NAMES.get(name.lower().replace("-", ""))
    if title is None:
        raise ValueError(f"The data set is one of {', '.join(_TORCHVISION_NAMES)}, not {name!r}.")
    root = root or Path(torch.hub.get_dir()).parent / "datasets"
    try:
        if title == "SVHN":
            dataset = datasets.SVHN(root, split="train" if train else "test", download=True)
        else:
            dataset = getattr(datasets, title)(root, train=train, download=True)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{title} is not in {root}, and cannot be downloaded ({reason}). Give --data the "
            "folder that torchvision takes as its root."
        ) from error

    images = np.asarray(dataset.data)
    digits = [str(digit) for digit in range(10)]
    if title == "SVHN":
        channels_last = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        return Dataset(channels_last, np.asarray(dataset.labels, np.int32), digits)
    labels = np.asarray(dataset.targets, np.int32)
    if title == "MNIST":
        return Dataset(images[..., None], labels, digits)
    return Dataset(images, labels, dataset.classes)


@cache
def wordnet_ids(class_count: int) -> list[str]:
    """Return the WordNet id of each ImageNet class. ImageNet's folders have these names.

    Args:
        class_count: The number of classes, which selects the subset of ImageNet: 1000 for
            ImageNet-1k, or that of a larger subset that timm knows, such as 21841.

    Returns:
        The ids in the order of the class indices. The list is empty if no subset has that size.

    Example:
        >>> import torch_bridge as tb
        >>> tb.wordnet_ids(1000)[281]  # the tabby cat
        'n02123045'
        >>> tb.wordnet_ids(10)
        []
    """
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    return ImageNetInfo(subset).label_names() if subset else []
