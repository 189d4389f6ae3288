"""A data set of labelled images, and samples of it."""

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from jaxperturb.checks import check_images
from jaxperturb.types import AnyArray

# A selection of a data set's images: a slice, or their indices.
Rows: TypeAlias = slice | Sequence[int] | np.ndarray


class LazyImages(Protocol):
    """Stands in for an (N, H, W, C) array. Only `np.asarray` reads the pixels, not indexing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Rows, /) -> Self: ...

    def __array__(self) -> np.ndarray: ...


ImagesT = TypeVar("ImagesT", bound=AnyArray | LazyImages)


def sample_over_classes(classes: Sequence[Hashable], count: int, seed: int) -> np.ndarray:
    """Draw a stratified sample of `count` images, given each one's class. Returns sorted indices.

    Each class has the same fraction of the sample as of the whole, to within an image. A larger
    sample with the same seed contains the smaller one.
    """
    random = np.random.default_rng(seed)
    rows_of_class: dict[Hashable, list[int]] = {}
    for row, name in enumerate(classes):
        rows_of_class.setdefault(name, []).append(row)
    # Each class is spread evenly over [0, 1), from a random start. The lowest positions are taken.
    positions = np.empty(len(classes))
    for rows in rows_of_class.values():
        positions[random.permutation(rows)] = (np.arange(len(rows)) + random.random()) / len(rows)
    return np.sort(np.argsort(positions)[:count])


class Dataset(NamedTuple, Generic[ImagesT]):
    """Images with their labels, for `train` and `run_files`.

    It is a named tuple, so `images, labels, class_names = data` unpacks it.

    Attributes:
        images: (N, H, W, C) pixels, as uint8 or as floats in [0, 1]. Images that do not fit in
            memory can be any object that has a `shape` and a `dtype`, can be indexed by rows, and
            reads its pixels in `np.asarray`.
        labels: (N,) class indices. To train a multi-label model, (N, labels) rows of 1 and 0.
        class_names: One name for each class. The default, None, leaves them unnamed.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> jp.Dataset(np.zeros((10, 8, 8, 3), np.uint8), np.arange(10) % 2, ["cat", "dog"])
        Dataset(10 images of (8, 8, 3), 2 classes)
    """

    images: ImagesT
    labels: np.ndarray
    class_names: Sequence[str] | None = None

    def __repr__(self) -> str:
        count, *image_shape = np.shape(self.images)
        classes = "" if self.class_names is None else f", {len(self.class_names):,} classes"
        return f"Dataset({count:,} images of {tuple(image_shape)}{classes})"

    def take(self, rows: Rows) -> "Dataset":
        """Return the images and labels at a slice or a list of indices."""
        return Dataset(self.images[rows], self.labels[rows], self.class_names)

    def loaded(self) -> "Dataset[np.ndarray]":
        """Return the data set as NumPy arrays. Images that are in files are read now."""
        return Dataset(np.asarray(self.images), np.asarray(self.labels, np.int32), self.class_names)

    def sample(self, count: int | None, seed: int = 0) -> "Dataset":
        """Draw at most `count` images, with each class in proportion. None keeps them all."""
        if count is None:
            return self
        return self.take(sample_over_classes(self.labels.tolist(), count, seed))

    def split(self, count: int) -> tuple["Dataset", "Dataset"]:
        """Hold out some images, for validation. The choice is random, but the same every time.

        Args:
            count: The number of images to hold out.

        Returns:
            The remaining images, and the held-out ones. Both keep their order.

        Example:
            >>> import numpy as np
            >>> import jaxperturb as jp
            >>> jp.Dataset(np.zeros((10, 8, 8, 3), np.uint8), np.arange(10) % 2).split(3)
            (Dataset(7 images of (8, 8, 3)), Dataset(3 images of (8, 8, 3)))
        """
        if not 0 < count < len(self.labels):
            raise ValueError(f"Cannot hold out {count} of {len(self.labels)} images.")
        order = np.random.default_rng(0).permutation(len(self.labels))
        return self.take(np.sort(order[count:])), self.take(np.sort(order[:count]))

    def check(self, name: str, *, rows: bool = False) -> None:
        """Check the pixels, and the labels, which are class indices or else `rows` of 1 and 0.

        `name`, such as "training", is for the error messages.
        """
        one_each = self.labels.shape[:1] if rows else self.labels.shape
        if one_each != self.images.shape[:1] or not len(self.labels):
            raise ValueError(
                f"The {name} set has {self.images.shape[0]} images, and labels of shape "
                f"{self.labels.shape}."
            )
        if rows and not np.isin(self.labels, (0, 1)).all():
            raise ValueError(f"The {name} labels must have 1 for on and 0 for off.")
        if not rows and (self.labels.dtype.kind not in "iu" or self.labels.min() < 0):
            raise ValueError(f"The {name} labels must be class indices from 0.")
        if self.images.dtype != np.uint8:
            check_images(self.images, None)
