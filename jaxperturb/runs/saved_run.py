"""`load_run`: reading a run folder back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image

from jaxperturb.io.files import PathLike
from jaxperturb.io.layout import ARRAYS, JOURNAL, SUMMARY
from jaxperturb.runs.journal import Journal
from jaxperturb.runs.replacement import Replacement
from jaxperturb.runs.settings import identity_digest, read_settings, run_title
from jaxperturb.types import Json


@dataclass(frozen=True, repr=False)
class SavedRun:
    """The contents of a run folder, finished or not. `len`, indexing and iteration go by its rows.

    Attributes:
        path: The run folder.
        settings: The contents of settings.json.
        rows: The rows of results.csv as dicts, which `pandas.DataFrame` takes. Numbers are
            numbers, and an empty cell is None.
        summary: The contents of summary.json, or None until every input has its row.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> data = jp.Dataset(np.full((2, 8, 8, 3), [0.6, 0.5, 0.4]), np.array([0, 0]))
        >>> run = jp.run_files(jp.pgd, model, data, "attack", eps=0.2, steps=5, figures=0)
        >>> run
        SavedRun('attack', attack pgd, 2 of 2 rows)
        >>> len(run), run[0]["success"]
        (2, True)
    """

    path: Path
    settings: dict[str, Json]
    rows: list[dict[str, Json]]
    summary: dict[str, Json] | None

    def __repr__(self) -> str:
        if not self.settings:
            return f"SavedRun({str(self.path)!r}, not started)"
        progress = f"{len(self):,} of {self.settings['inputs']:,} rows"
        return f"SavedRun({str(self.path)!r}, {run_title(self.settings)}, {progress})"

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Json]]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, Json]: ...

    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Json]]: ...

    def __getitem__(self, index: int | slice) -> dict[str, Json] | list[dict[str, Json]]:
        return self.rows[index]

    def arrays(self, row: int) -> dict[str, np.ndarray]:
        """Read the arrays that were saved for one image.

        Args:
            row: The index of the image's row.

        Returns:
            The arrays by name, such as "saliency" (H, W) or "adversarial" (H, W, C). The dict is
            empty if nothing was saved.

        Example:
            >>> import numpy as np
            >>> import jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> data = jp.Dataset(np.full((2, 8, 8, 3), [0.6, 0.5, 0.4]), np.array([0, 0]))
            >>> run = jp.run_files(jp.pgd, model, data, "attack", eps=0.2, steps=5, figures=0)
            >>> run.arrays(0)["adversarial"].shape
            (8, 8, 3)
        """
        archive = self.path / ARRAYS / f"{self.rows[row]['name']}.npz"
        if archive.exists():
            with np.load(archive) as arrays:
                return dict(arrays)
        saved_image = self.rows[row].get("saved")
        if not saved_image:
            return {}
        file = self.path / saved_image
        name = file.parent.name  # "adversarial" or "restored"
        if file.suffix == ".npy":
            return {name: np.load(file)}
        with Image.open(file, formats=["PNG"]) as picture:
            return {name: np.atleast_3d(np.asarray(picture)) / np.float32(255)}


def load_run(path: PathLike) -> SavedRun:
    """Read a run folder that a command or `run_files` wrote, finished or not.

    Args:
        path: The run folder.

    Returns:
        Its settings, rows and summary. Arrays stay on disk until `SavedRun.arrays` reads them.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> data = jp.Dataset(np.full((2, 8, 8, 3), [0.6, 0.5, 0.4]), np.array([0, 0]))
        >>> _ = jp.run_files(jp.pgd, model, data, "attack", eps=0.2, steps=5, figures=0)
        >>> run = jp.load_run("attack")
        >>> run.settings["eps"], run.summary["successes"]
        (0.2, 2)
    """
    path = Path(path)
    Replacement(path).finish()  # in case a crash has interrupted an overwrite
    settings = read_settings(path)
    rows = list(Journal(path, identity_digest(settings)).rows())
    summary = json.loads((path / SUMMARY).read_bytes()) if (path / SUMMARY).exists() else None
    if summary and len(rows) < settings["inputs"]:
        raise ValueError(f"{path} lacks rows in its folder {JOURNAL}, from which they are read.")
    return SavedRun(path, settings, rows, summary)
