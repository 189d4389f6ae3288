"""What all results share: a short repr, a length, indexing, and a figure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Self, TypedDict

import numpy as np

from jaxperturb.checks import is_traced, to_numpy
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.pytrees import HasShortRepr, pytree, static
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import AnyArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A figure shows at most this many images, unless it is asked for others.
SHOWN_IMAGES = 8


class Origin(TypedDict):
    """The fields that every result has, as keywords."""

    images: AnyArray | None
    head: Head
    class_names: tuple[str, ...] | None


def origin(model: Classifier, images: AnyArray) -> Origin:
    """What a result needs to know of its model and its (N, H, W, C) images to draw itself."""
    head = model.head(images.shape[1:])
    return {"images": images, "head": head, "class_names": model.class_names}


class Drawable(HasShortRepr):
    """Something with a figure, which a notebook shows inline."""

    def plot(self, images: Sequence[int] | None = None) -> Figure:
        """Draw the figure that the command saves for this result.

        Args:
            images: The indices of the images to show. By default the first 8, or all for a figure
                of curves.

        Returns:
            A Matplotlib figure. Its `savefig` writes PDF, SVG or PNG.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> images = np.random.default_rng(0).random((2, 8, 8, 3))
            >>> jp.Explanation.from_maps(model, images, images[..., 0]).plot().savefig("maps.pdf")
        """
        from jaxperturb.viz.figures import figure_of  # Matplotlib takes half a second to import

        return figure_of(self, images)

    def _repr_png_(self) -> bytes | None:
        try:
            return self.plot()._repr_png_()  # type: ignore[attr-defined]
        except ValueError:
            return None  # there is nothing to draw, so the notebook shows the repr alone


@pytree
class Result(Drawable):
    """The base of results that have a row for each image.

    `result[3]` is one image's result, whose arrays have no leading axis. A slice, a list of
    indices or a mask of booleans gives a smaller batch.

    Attributes:
        images: (N, H, W, C) the images as they came: floats, or uint8.
        head: What the model's outputs mean.
        class_names: The model's class names, if it has any.
    """

    images: AnyArray | None = field(default=None, kw_only=True)
    head: Head = static(default=Head(), kw_only=True)
    class_names: tuple[str, ...] | None = static(default=None, kw_only=True)

    def _row_shape(self) -> tuple[int, ...]:
        """(N,) for a batch, and () for one image's result."""
        raise NotImplementedError

    def _summary(self) -> str:
        """The main finding, in a few words."""
        raise NotImplementedError

    def _take(self, rows: int | slice | np.ndarray) -> Self:
        return take_rows(self, rows)

    @property
    def is_batch(self) -> bool:
        """False for the result of one image, as `result[0]` is."""
        return bool(self._row_shape())

    def as_jax(self) -> Self:
        """Turn the NumPy arrays, apart from the images, into JAX arrays in the host's memory."""
        images = None if self.images is None else np.asarray(self.images)
        return replace(as_jax(replace(self, images=None)), images=images)

    def __len__(self) -> int:
        if not self.is_batch:
            raise TypeError(f"This {type(self).__name__} is a single one, so it has no rows.")
        return self._row_shape()[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | slice | Sequence[int] | AnyArray) -> Self:
        # NumPy raises IndexError for an index out of range, where JAX would clamp it.
        every_row = np.arange(len(self))
        if isinstance(index, slice):
            return self._take(index)
        selection = to_numpy(index)
        rows = every_row[selection if selection.size else []]
        return self._take(rows if rows.ndim else int(rows))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            shape = self._row_shape()
            if is_traced(self) or len(shape) > 1 or 0 in shape:
                return f"{name}(shape {shape})"
            count = shape[0] if shape else 1
            return f"{name}({count:,} {'image' if count == 1 else 'images'}: {self._summary()})"
        except (AttributeError, TypeError, ValueError):
            return f"{name}(...)"  # `jax.tree.map` has replaced the arrays by something else
