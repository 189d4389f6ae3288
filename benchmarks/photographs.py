"""A folder of labelled photographs, split into a half to tune on and a half to report on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxperturb as jp
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.labels import Classes, labelled
from torch_bridge import wordnet_ids


class Photographs(NamedTuple):
    paths: list[Path]
    images: np.ndarray
    labels: np.ndarray


def halves(folder: Path, model: jp.Classifier) -> tuple[Photographs, Photographs]:
    """In the order of the file names. The labels are in the folder's `labels.csv`."""
    classes = Classes(model.class_count(), model.class_names, wordnet_ids)
    inputs = labelled(find_inputs([folder])[0], classes, folder / "labels.csv", None)
    paths, labels = [item.path for item in inputs], np.array([item.label for item in inputs])
    images, middle = jp.load_images(paths, model), len(paths) // 2
    first, second = (
        Photographs(paths[part], images[part], labels[part])
        for part in (slice(middle), slice(middle, None))
    )
    return first, second
