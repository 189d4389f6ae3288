"""`load_run`: a run folder, read back."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.io.files import PathLike
from jaxperturb.io.layout import ARRAYS, JOURNAL, SUMMARY, read_settings, run_mark
from jaxperturb.runs.journal import Journal
from jaxperturb.runs.replacement import Replacement


@dataclass(frozen=True)
class SavedRun:
    """A run as far as it has come.

    Attributes:
        rows: Those of results.csv, with numbers as numbers and None for an empty cell, as
            `pandas.DataFrame` takes them.
        summary: None until every input has its row.
    """

    path: Path
    settings: dict[str, Any] = field(repr=False)
    rows: list[dict[str, Any]] = field(repr=False)
    summary: dict[str, Any] | None

    def arrays(self, row: int) -> dict[str, np.ndarray]:
        """What was saved for the image of that row, such as "saliency" or "adversarial"."""
        name, saved = self.rows[row]["name"], self.rows[row].get("saved")
        if (archive := self.path / ARRAYS / f"{name}.npz").exists():
            with np.load(archive) as arrays:
                return dict(arrays)
        if not saved:
            return {}
        if (file := self.path / saved).suffix == ".npy":
            return {file.parent.name: np.load(file)}
        with Image.open(file, formats=["PNG"]) as picture:
            return {file.parent.name: np.atleast_3d(np.asarray(picture)) / np.float32(255)}


def load_run(path: PathLike) -> SavedRun:
    """Read a run folder, finished or not. Arrays stay on disk until they are asked for."""
    path = Path(path)
    Replacement(path).finish()  # in case a crash has cut one short
    settings = read_settings(path)
    rows = list(Journal(path, run_mark(settings)).rows())
    summary = json.loads((path / SUMMARY).read_bytes()) if (path / SUMMARY).exists() else None
    if summary and len(rows) < settings["inputs"]:
        raise ValueError(f"{path} lacks rows in its folder {JOURNAL}, from which they are read.")
    return SavedRun(path, settings, rows, summary)
