"""A JSON file of object boxes, for the pointing game."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.checks import check_boxes, some
from jaxperturb.io.fingerprints import fingerprint
from jaxperturb.io.images import input_shape_of, original_size, place_boxes
from jaxperturb.io.inputs import Input
from jaxperturb.io.label_tables import path_key
from jaxperturb.model.classifier import Classifier


def _parts(name: str) -> tuple[str, ...]:
    return tuple(path_key(name).split("/"))


class BoxFile:
    """An object from file names, or the ends of paths, to lists of [x0, y0, x1, y1].

    An image of a data set goes by its index.
    """

    def __init__(self, path: Path, inputs: Sequence[Input], model: Classifier) -> None:
        try:
            entries = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(entries, dict):
            raise ValueError(f"{path} must map each file's name to its list of boxes.")
        self.fingerprint, self._path, self._model = fingerprint(entries), path, model
        self._entries = {_parts(name): own for name, own in entries.items()}
        named = {item.name: name for item in inputs if (name := self._entry_name(item))}
        if not named:
            raise ValueError(f"{path} names none of the images. It has {some(list(entries))}.")
        shared, count = Counter(named.values()).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"In {path}, {'/'.join(shared)} fits several images. Put its folder before it."
            )
        self.unnamed = [str(item.path) for item in inputs if item.name not in named]
        for item in (item for item in inputs if item.name in named):
            check_boxes(self._owner(item), self._entries[named[item.name]])
            with suppress(OSError, Image.DecompressionBombError):  # such a file gets its own row
                self._fitted(item)

    def _entry_name(self, item: Input) -> tuple[str, ...]:
        parts = _parts(str(item.path.absolute()))
        return next((parts[i:] for i in range(len(parts)) if parts[i:] in self._entries), ())

    def _owner(self, item: Input) -> str:
        return f"{'/'.join(self._entry_name(item))} in {self._path}"

    def _fitted(self, item: Input) -> np.ndarray:
        if item.pixels is None:
            size, is_fitted = original_size(item.path, self._model)
        else:
            height, width = np.shape(item.pixels())[:2]
            size, is_fitted = (width, height), (height, width) == input_shape_of(self._model)[:2]
        boxes = self._entries.get(self._entry_name(item), [])
        return place_boxes(self._owner(item), boxes, size, is_fitted, self._model)

    def fitted(self, inputs: Sequence[Input]) -> list[np.ndarray]:
        """An image that the file does not name has no boxes."""
        return list(map(self._fitted, inputs))
