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

    def first(self, count: int | None) -> "Photographs":
        return Photographs(self.paths[:count], self.images[:count], self.labels[:count])


def halves(folder: Path, model: jp.Classifier) -> tuple[Photographs, Photographs]:
    """Load a folder with a `labels.csv`, and split it in two, in the order of the file names."""
    classes = Classes(model.class_count(), model.class_names, wordnet_ids)
    inputs = labelled(find_inputs([folder])[0], classes, folder / "labels.csv", None)
    paths = [item.path for item in inputs]
    labels = np.array([item.label for item in inputs])
    images = jp.load_images(paths, model)
    middle = len(paths) // 2
    return (
        Photographs(paths[:middle], images[:middle], labels[:middle]),
        Photographs(paths[middle:], images[middle:], labels[middle:]),
    )
