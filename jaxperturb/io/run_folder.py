"""The folder that every command writes: settings, a row for each image, arrays and pictures."""

import csv
import json
import platform
import shutil
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.io.files import replacing
from jaxperturb.io.images import save_image

RUN_FORMAT = 1
SETTINGS, RESULTS, ARRAYS, PICTURES = "settings.json", "results.csv", "arrays", "pictures"
ADVERSARIAL, SUMMARY = "adversarial", "summary.json"
RESTORED, PATCH = "restored", "patch.png"
SWEEP_TABLE, SWEEP_SHEET = "sweep.csv", "sweep.png"
CURVE_TABLE, CURVE_PLOT = "attack_results.csv", "curves.png"
_SUBFOLDERS = ARRAYS, PICTURES, ADVERSARIAL, RESTORED
_FORMAT_KEY = "jaxperturb_run_format"


def is_run_folder(path: Path) -> bool:
    try:
        return _FORMAT_KEY in json.loads((path / SETTINGS).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def save_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    with replacing(folder / SUMMARY) as path:
        path.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")


def spreadsheet_cell(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return f"'{value}"
    return value


def write_rows(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], *, header: bool
) -> None:
    """Start a table anew under its `header`, or add to it."""
    mode = "w" if header else "a"
    with open(path, mode, newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, columns)
        if header:
            writer.writeheader()
        writer.writerows({k: spreadsheet_cell(value) for k, value in row.items()} for row in rows)


class RunFolder:
    """Nothing on disk changes until `start`, so a run that cannot start destroys nothing."""

    def __init__(self, path: Path, *, overwrite: bool = False, inputs: Sequence[Path] = ()) -> None:
        self.path = path
        self._replaces = is_run_folder(path)
        self._columns: Sequence[str] = ()
        if self._replaces and not overwrite:
            raise ValueError(
                f"{path} holds an earlier run. Choose another --out, or add --overwrite."
            )
        if not self._replaces and path.exists() and (path.is_file() or any(path.iterdir())):
            raise ValueError(f"{path} exists and is not a run folder. Choose a new or empty --out.")
        doomed = {(path / name).resolve() for name in _SUBFOLDERS}
        if self._replaces and any(doomed.intersection(file.resolve().parents) for file in inputs):
            raise ValueError(f"Overwriting {path} would delete inputs. Choose another --out.")

    def start(self, settings: Mapping[str, Any], columns: Sequence[str]) -> None:
        if self._replaces:
            for name in _SUBFOLDERS:
                if (self.path / name).exists():
                    shutil.rmtree(self.path / name)
            for name in (SUMMARY, PATCH, CURVE_TABLE, CURVE_PLOT, SWEEP_TABLE, SWEEP_SHEET):
                (self.path / name).unlink(missing_ok=True)
        self.path.mkdir(parents=True, exist_ok=True)
        versions = {
            name: version(name) for name in ("jaxperturb", "jax", "optax", "numpy", "pillow")
        }
        record = {
            _FORMAT_KEY: RUN_FORMAT,
            **settings,
            "versions": versions | {"python": platform.python_version()},
        }
        # "x" fails if another run has taken the folder since it was checked.
        with open(self.path / SETTINGS, "w" if self._replaces else "x", encoding="utf-8") as file:
            file.write(json.dumps(record, indent=2) + "\n")
        self._columns = columns
        write_rows(self.path / RESULTS, columns, [], header=True)

    def add(
        self,
        row: Mapping[str, Any],
        arrays: Mapping[str, Any] | None = None,
        pictures: Mapping[str, Image.Image] | None = None,
        files: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """Write one image's files and then its row, so that a row always has its files."""
        if arrays:
            (self.path / ARRAYS).mkdir(exist_ok=True)
            with replacing(self.path / ARRAYS / f"{row['name']}.npz") as temporary:
                np.savez(temporary, **arrays)
        for name, picture in (pictures or {}).items():
            folder = self.path / PICTURES / row["name"]
            folder.mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"{name}.png", compress_level=1)
        for name, pixels in (files or {}).items():
            (self.path / name).parent.mkdir(exist_ok=True)
            save_image(pixels, self.path / name)
        write_rows(self.path / RESULTS, self._columns, [row], header=False)
