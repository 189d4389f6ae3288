"""A run's inputs from a `Dataset`, or from a PyTorch Dataset or DataLoader."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from jaxperturb.io.datasets import Dataset
from jaxperturb.io.inputs import Input, Label, Pixels
from jaxperturb.io.labels import Classes
from jaxperturb.io.npz import IMAGE_KEYS, LABEL_KEYS, channels_last, class_indices

# A PyTorch Dataset or DataLoader. Their types cannot be named without importing torch.
TorchData: TypeAlias = Any


def _model_labels(
    name: str, labels: np.ndarray, class_names: Sequence[str] | None, classes: Classes
) -> list[Label | None]:
    """Translate the labels of the data set `name` into labels for the model's outputs.

    If the model knows all of the data set's `class_names`, classes are matched by name.
    """
    if labels.dtype.kind in "SU":
        return [classes.label([text]) for text in labels.astype(str).tolist()]
    if classes.task == "regression" or (classes.task == "multilabel" and labels.ndim == 2):
        return [tuple(row) for row in labels.reshape(len(labels), -1).tolist()]
    indices = class_indices(labels)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"The labels of {name} are {labels.dtype} {labels.shape}, not class indices."
        )
    count = len(class_names) if class_names else classes.size
    # Reading each index as text adds the offset and checks the range.
    numbered = Classes(count, None, classes.wordnet_ids, offset=classes.offset)
    to_model = {stored: numbered.index(str(stored)) for stored in np.unique(indices).tolist()}
    if class_names and classes.names and set(class_names) <= set(classes.names):
        to_model = {stored: classes.index(class_names[i]) for stored, i in to_model.items()}
    elif count != classes.size:
        raise ValueError(f"{name} has {count} classes, and the model {classes.size}.")
    return [to_model[stored] for stored in indices.tolist()]


def _indexed_inputs(
    name: str,
    read: Callable[[int], Pixels],
    indices: Sequence[int],
    labels: Sequence[Label | None] | None,
) -> list[Input]:
    """Make an input for each index of a data set. The index is also the image's id."""
    if not len(indices):
        raise ValueError(f"There are no images in {name}.")
    digits = len(str(max(indices) + 1))
    return [
        Input(
            Path(name, str(index)),
            name=f"{index:0{digits}}",
            id=index,
            label=label,
            label_source=name,
            pixels=partial(read, index),
        )
        for index, label in zip(indices, labels or [None] * len(indices), strict=True)
    ]


def dataset_inputs(name: str, dataset: Dataset, classes: Classes | None) -> list[Input]:
    """Make inputs from a `Dataset`, with labels for `classes`. Without those, they get none."""
    images = np.asarray(dataset.images)
    labels = None
    if classes and dataset.labels is not None:
        if len(dataset.labels) != len(images):
            raise ValueError(f"{name} has {len(images)} images, and {len(dataset.labels)} labels.")
        labels = _model_labels(name, np.asarray(dataset.labels), dataset.class_names, classes)
    return _indexed_inputs(name, lambda index: images[index], range(len(images)), labels)


def _is_loader(data: object) -> bool:
    return hasattr(data, "batch_sampler")


def is_torch_data(data: object) -> bool:
    """Whether this is a PyTorch Dataset or DataLoader."""
    return _is_loader(data) or any(
        base.__module__.startswith("torch.") for base in type(data).__mro__
    )


def _image_and_label(item: object) -> tuple[object, object]:
    """Take apart an item of a PyTorch Dataset: a dict, a tuple, or an image without a label."""
    if isinstance(item, Mapping):
        image = next((item[key] for key in IMAGE_KEYS if key in item), None)
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
    elif isinstance(item, tuple | list):
        image = item[0]
        label = item[1] if len(item) > 1 else None
    else:
        image, label = item, None
    if not isinstance(image, Image.Image) and getattr(image, "ndim", 0) not in (2, 3):
        raise ValueError("A Dataset's items are images, or pairs of an image and a label.")
    return image, label


def _torch_labels(dataset: TorchData, indices: Sequence[int]) -> np.ndarray | None:
    """Return the labels of these items, or None if the items have none."""
    if not len(indices) or _image_and_label(dataset[indices[0]])[1] is None:
        return None
    # torchvision's data sets list their labels, which saves decoding every image for them.
    lists_labels = hasattr(dataset, "targets") and hasattr(dataset, "target_transform")
    if lists_labels and dataset.target_transform is None:
        labels = [dataset.targets[index] for index in indices]
    else:
        labels = [_image_and_label(dataset[index])[1] for index in indices]
    return np.asarray([np.asarray(label) for label in labels])


def torch_inputs(data: TorchData, classes: Classes | None) -> list[Input]:
    """Make inputs from a PyTorch Dataset, or from the images that a DataLoader draws.

    Each image is taken once, in the Dataset's order. Without `classes`, they get no labels.
    """
    dataset = data.dataset if _is_loader(data) else data
    indices: Sequence[int]
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__"):
        dataset = list(dataset)  # an IterableDataset can be read only from start to end
        indices = range(len(dataset))
    elif _is_loader(data):
        batches = data.batch_sampler or [data.sampler]
        indices = sorted({int(index) for batch in batches for index in batch})
    else:
        indices = range(len(dataset))

    def read(index: int) -> Pixels:
        image, _ = _image_and_label(dataset[index])
        if isinstance(image, Image.Image):
            return image
        return channels_last(np.asarray(image)[None])[0]

    labels = None
    if classes and (stored := _torch_labels(dataset, indices)) is not None:
        labels = _model_labels("the Dataset", stored, getattr(dataset, "classes", None), classes)
    return _indexed_inputs("dataset", read, indices, labels)
