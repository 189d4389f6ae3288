"""Labelled images."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxperturb.checks import check_images


def sample_over_classes(classes: Sequence[Hashable], count: int, seed: int) -> np.ndarray:
    """The sorted rows of a random sample in which each class has its share, to within an image.

    A larger sample with the same seed holds the smaller one.
    """
    random, members = np.random.default_rng(seed), dict[Hashable, list[int]]()
    for row, name in enumerate(classes):
        members.setdefault(name, []).append(row)
    # Each class is spread evenly over [0, 1), from a random start. The sample is the lowest places.
    places = np.empty(len(classes))
    for rows in members.values():
        places[random.permutation(rows)] = (np.arange(len(rows)) + random.random()) / len(rows)
    return np.sort(np.argsort(places)[:count])


class Dataset(NamedTuple):
    """(N, H, W, C) `images`, as uint8 or as floats in [0, 1], and (N,) class indices.

    `images` may be anything that has a shape and a dtype, can be indexed by rows, and reads
    them in `np.asarray`.
    """

    images: Any
    labels: np.ndarray
    class_names: Sequence[str] | None = None

    def take(self, rows: Any) -> "Dataset":
        return self._replace(images=self.images[rows], labels=self.labels[rows])

    def loaded(self) -> "Dataset":
        return self._replace(
            images=np.asarray(self.images), labels=np.asarray(self.labels, np.int32)
        )

    def sample(self, count: int | None, seed: int = 0) -> "Dataset":
        """At most `count` images, drawn over all classes."""
        return (
            self
            if count is None
            else self.take(sample_over_classes(self.labels.tolist(), count, seed))
        )

    def split(self, count: int) -> tuple["Dataset", "Dataset"]:
        """The rest, and `count` images drawn at random, which are the same for every run."""
        if not 0 < count < len(self.labels):
            raise ValueError(f"Cannot hold out {count} of {len(self.labels)} images.")
        order = np.random.default_rng(0).permutation(len(self.labels))
        return self.take(np.sort(order[count:])), self.take(np.sort(order[:count]))

    def check(self, name: str) -> None:
        if self.labels.shape != self.images.shape[:1] or not len(self.labels):
            raise ValueError(
                f"The {name} set has {self.images.shape[0]} images, and labels of shape "
                f"{self.labels.shape}."
            )
        if self.labels.dtype.kind not in "iu" or self.labels.min() < 0:
            raise ValueError(f"The {name} labels must be class indices from 0.")
        if self.images.dtype != np.uint8:
            check_images(self.images, None)
