"""Matching the entries of a file of object boxes to a run's inputs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.checks import check_boxes, some
from jaxperturb.io.boxes import read_boxes
from jaxperturb.io.images import original_size
from jaxperturb.io.inputs import Input
from jaxperturb.io.label_tables import path_endings, path_key
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.fitting import input_size_of, place_boxes
from jaxperturb.runs.fingerprints import fingerprint


class BoxFile:
    """The object boxes of a run's inputs, for the pointing game.

    The file is a JSON object that maps file names, or the ends of paths, to lists of
    [x0, y0, x1, y1]. An image of a data set is named by its index. Every box is checked at once.

    Attributes:
        fingerprint: A digest of the file's entries.
        unnamed: The paths of the inputs for which the file has no entry.
    """

    def __init__(self, path: Path, inputs: Sequence[Input], model: Classifier) -> None:
        entries = read_boxes(path)
        self._path = path
        self._model = model
        self._entries = {path_key(name): boxes for name, boxes in entries.items()}
        self.fingerprint = fingerprint(entries)

        keys = [self._key_of(item) for item in inputs]
        uses = Counter(key for key in keys if key is not None)
        if not uses:
            raise ValueError(f"{path} names none of the images. It has {some(list(entries))}.")
        commonest, count = uses.most_common(1)[0]
        if count > 1:
            raise ValueError(
                f"In {path}, {commonest} fits several images. Put its folder before it."
            )
        self.unnamed: list[str] = []
        for item, key in zip(inputs, keys, strict=True):
            if key is None:
                self.unnamed.append(str(item.path))
                continue
            # An unreadable image is reported in its own row of the results.
            with suppress(OSError, Image.DecompressionBombError):
                self._boxes_of(item)

    def _key_of(self, item: Input) -> str | None:
        """Return the longest end of the input's path that has an entry, if any has."""
        return next((end for end in path_endings(item.path) if end in self._entries), None)

    def _boxes_of(self, item: Input) -> np.ndarray:
        key = self._key_of(item)
        name = f"{key} in {self._path}"
        boxes = check_boxes(name, [] if key is None else self._entries[key])
        if item.pixels is None:
            size, is_fitted = original_size(item.path, self._model)
        else:
            height, width = np.asarray(item.pixels()).shape[:2]
            size = width, height
            is_fitted = size == input_size_of(self._model)
        return place_boxes(name, boxes, size, self._model, is_fitted=is_fitted)

    def fitted(self, inputs: Sequence[Input]) -> list[np.ndarray]:
        """Return each input's boxes as `fit_boxes` does. An input without an entry has none."""
        return [self._boxes_of(item) for item in inputs]
