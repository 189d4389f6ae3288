"""A JSON file of object boxes, for the pointing game."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxperturb.checks import check_boxes, some
from jaxperturb.classifier import Classifier
from jaxperturb.io.fingerprints import fingerprint
from jaxperturb.io.images import fit_boxes
from jaxperturb.io.inputs import Input
from jaxperturb.preprocessing import Fit


class BoxFile:
    """An object from file names, or the ends of paths, to lists of [x0, y0, x1, y1]."""

    def __init__(self, path: Path, inputs: Sequence[Input], fit: Fit | None) -> None:
        try:
            entries = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(entries, dict):
            raise ValueError(f"{path} must map each file's name to its list of boxes.")
        self.fingerprint = fingerprint(entries)
        self._fit, self._entries = fit, {_parts(name): own for name, own in entries.items()}
        names = [name for item in inputs if (name := self._entry_name(item))]
        if not names:
            raise ValueError(f"{path} names none of the images. It has {some(list(entries))}.")
        if len(set(names)) < len(names):
            shared = "/".join(Counter(names).most_common(1)[0][0])
            raise ValueError(f"In {path}, {shared} fits several images. Put its folder before it.")
        for name in names:
            check_boxes(f"{'/'.join(name)} in {path}", self._entries[name])

    def _entry_name(self, item: Input) -> tuple[str, ...]:
        parts = _parts(str(item.path.absolute()))
        return next((parts[i:] for i in range(len(parts)) if parts[i:] in self._entries), ())

    def fitted(self, inputs: Sequence[Input], model: Classifier) -> list[np.ndarray]:
        """An image that the file does not name has no boxes."""
        return [
            fit_boxes(
                self._entries.get(self._entry_name(item), []), item.path, model, fit=self._fit
            )
            for item in inputs
        ]


def _parts(name: str) -> tuple[str, ...]:
    return Path(name.replace("\\", "/").casefold()).parts
