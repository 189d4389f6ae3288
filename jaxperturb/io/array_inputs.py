"""Images that are no files: an .npz, a `Dataset`, or a PyTorch Dataset or DataLoader."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.checks import check_images
from jaxperturb.io.datasets import Dataset
from jaxperturb.io.decoding import PixelRange
from jaxperturb.io.inputs import Input
from jaxperturb.io.labels import TEST_SPLITS, TRAIN_SPLITS, Classes

_IMAGE_KEYS, _LABEL_KEYS = ("x", "images", "image", "data"), ("y", "labels", "label", "targets")
# An .npz with a single set of images has no split in its keys.
SPLITS = {"train": (*TRAIN_SPLITS, ""), "test": TEST_SPLITS}


def _channels_last(images: np.ndarray) -> np.ndarray:
    images = images[..., None] if images.ndim == 3 else images
    is_channels_first = images.ndim == 4 and images.shape[1] <= 4 < images.shape[3]
    return np.moveaxis(images, 1, 3) if is_channels_first else images


def _as_pixels(images: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    if pixel_range and images.dtype != np.uint8:
        black, white = map(np.float32, pixel_range)
        return ((images.astype(np.float32) - black) / (white - black)).clip(0, 1)
    if images.dtype.kind in "iu" and images.min() >= 0 and 1 < images.max() <= 255:
        return images.astype(np.uint8, copy=False)
    return (
        images
        if images.dtype == np.uint8
        else check_images(images.astype(np.float32), images.shape[1:])
    )


def read_npz(path: Path, split: str, pixel_range: PixelRange = None) -> Dataset | None:
    """The "train" or "test" images of a file, as under `x_test` or `test_images`, if it has any.

    The labels are None where it has none, and `classes` holds the names.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is missing, damaged, or not an .npz file.")
    with np.load(path, allow_pickle=False) as file:
        keys = {key.lower(): key for key in file}

        def find(kinds: Sequence[str], splits: Sequence[str]) -> np.ndarray | None:
            names = (
                f"{a}_{b}".strip("_") for k in kinds for s in splits for a, b in ((k, s), (s, k))
            )
            return next((file[keys[name]] for name in names if name in keys), None)

        try:
            for name in SPLITS[split]:
                if (images := find(_IMAGE_KEYS, [name])) is not None:
                    break
            else:
                return None
            labels, names = find(_LABEL_KEYS, [name]), find(("classes", "class_names"), [""])
            images = _as_pixels(_channels_last(images), pixel_range)
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"Cannot read {path}: {error}") from error
    if images.ndim != 4 or (labels is not None and labels.shape[:1] != images.shape[:1]):
        raise ValueError(f"{path} has images of shape {images.shape}, which need one label each.")
    if labels is not None and labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return Dataset(images, labels, None if names is None else names.astype(str).tolist())  # type: ignore[arg-type]


def class_indices(labels: np.ndarray) -> np.ndarray:
    """From indices, whole floats or one-hot rows. Anything else comes back as it is."""
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    is_whole = labels.dtype.kind in "fb" and (labels == np.rint(labels)).all()
    return labels.astype(int) if is_whole else labels


def _in_model_order(
    name: str, labels: Any, names: Sequence[str] | None, classes: Classes
) -> list[Any]:
    labels = np.asarray(labels)
    if labels.dtype.kind in "SU":
        return [classes.label([text]) for text in labels.astype(str).tolist()]
    if classes.task == "regression" or (classes.task == "multilabel" and labels.ndim == 2):
        return list(map(tuple, labels.reshape(len(labels), -1).tolist()))
    indices = class_indices(labels)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"The labels of {name} are {labels.dtype} {labels.shape}, not class indices."
        )
    numbers = Classes(
        len(names or ()) or classes.size, None, classes.wordnet_ids, offset=classes.offset
    )
    order = {index: numbers.index(str(index)) for index in np.unique(indices).tolist()}
    if names and classes.names and set(names) <= set(classes.names):
        order = {given: classes.index(names[index]) for given, index in order.items()}
    elif numbers.size != classes.size:
        raise ValueError(f"{name} has {numbers.size} classes, and the model {classes.size}.")
    return [order[index] for index in indices.tolist()]


def _inputs(
    name: str, read: Callable[[int], Any], indices: Sequence[int], labels: Any
) -> list[Input]:
    """Each image's id is its position in the data set."""
    if not len(indices):
        raise ValueError(f"There are no images in {name}.")
    digits = len(str(max(indices) + 1))
    return [
        Input(
            Path(name, str(index)),
            f"{index:0{digits}}",
            index,
            "",
            label,
            name,
            partial(read, index),
        )
        for index, label in zip(indices, labels or [None] * len(indices), strict=True)
    ]


def dataset_inputs(name: str, dataset: Dataset, classes: Classes | None) -> list[Input]:
    """With `classes`, the labels are in the model's order. Without, they are left out."""
    images, labels = np.asarray(dataset.images), None
    if classes and dataset.labels is not None:
        if len(dataset.labels) != len(images):
            raise ValueError(f"{name} has {len(images)} images, and {len(dataset.labels)} labels.")
        labels = _in_model_order(name, dataset.labels, dataset.class_names, classes)
    return _inputs(name, partial(getitem, images), range(len(images)), labels)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (
            next((item[k] for k in keys if k in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
    else:
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
    if not isinstance(image, Image.Image) and getattr(image, "ndim", 0) not in (2, 3):
        raise ValueError("A Dataset's items are images, or pairs of an image and a label.")
    return image, label


def torch_inputs(data: Any, classes: Classes | None) -> list[Input]:
    """From a PyTorch Dataset, or the images that a DataLoader draws, once each and in order."""
    dataset = data.dataset if hasattr(data, "batch_sampler") else data
    if not hasattr(dataset, "__len__") or hasattr(dataset, "__iter__"):
        dataset = data = list(dataset)  # an IterableDataset can be read only from start to end
    indices: Sequence[int] = range(len(dataset))
    if dataset is not data:
        drawn = data.batch_sampler or [data.sampler]
        indices = sorted({int(index) for batch in drawn for index in batch})

    def read(index: int) -> Any:
        image, _ = _image_and_label(dataset[index])
        return (
            image if isinstance(image, Image.Image) else _channels_last(np.asarray(image)[None])[0]
        )

    labels = None
    if classes and len(indices) and _image_and_label(dataset[indices[0]])[1] is not None:
        # torchvision's data sets list their labels, which saves decoding every image for them.
        is_listed = hasattr(dataset, "targets") and getattr(dataset, "target_transform", 1) is None
        given = [
            dataset.targets[i] if is_listed else _image_and_label(dataset[i])[1] for i in indices
        ]
        names = getattr(dataset, "classes", None)
        labels = _in_model_order("the Dataset", [np.asarray(own) for own in given], names, classes)
    return _inputs("dataset", read, indices, labels)
