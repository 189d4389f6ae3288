"""A sweep's contact sheet, and what `jaxperturb sweep` computes and saves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.attack.search import Attack
from jaxperturb.batching import Progress
from jaxperturb.classifier import Classifier
from jaxperturb.io import pictures
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import SWEEP_SHEET, SWEEP_TABLE, write_rows
from jaxperturb.io.runner import Job, Outcome
from jaxperturb.sweeps import Run, Sweep, sweep

# A larger sheet is too big to look at. The table always has everything.
SHEET_IMAGES, SHEET_RUNS = 8, 48


def _panel(run: Run, image: np.ndarray, row: int) -> tuple[np.ndarray, str]:
    """What the run made of one image, and a caption."""
    found = run.result
    if isinstance(found, Attack):
        verdict = "fooled" if found.success[row] else "not fooled"
        return pictures.amplified(np.asarray(found.adversarial[row]) - image)[0], verdict
    if hasattr(found, "restored"):
        return found.restored[row], f"score {found.score[row]:.2f}"
    if not hasattr(found, "saliency"):
        raise ValueError(f"A contact sheet cannot show a {type(found).__name__}.")
    scores = run.scores
    caption = f"ins {scores.insertion[row]:.2f}  del {scores.deletion[row]:.2f}" if scores else ""
    return pictures.overlay(image, found.saliency[row]), caption


def _title(run: Run, with_seed: bool) -> str:
    settings = run.settings | {"seed": run.seed} if with_seed else run.settings
    return "\n".join(
        f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in settings.items()
    )


def contact_sheet(found: Sweep, rows: Sequence[int] = range(SHEET_IMAGES)) -> Image.Image:
    """A row for each of the first 48 runs, and a column for each image in `rows`."""
    runs, rows = found.runs[:SHEET_RUNS], [row for row in rows if row < len(found.images)]
    with_seed = len({run.seed for run in found.runs}) > 1
    lines = [("image", [(found.images[row], "") for row in rows])]
    for run in runs:
        lines.append((_title(run, with_seed), [_panel(run, found.images[r], r) for r in rows]))
    return pictures.grid_of(lines)


@dataclass
class SweepJob(Job):
    """Runs `sweep(method, ...)`. `arguments` gives the classes and keywords for a batch."""

    model: Classifier
    settings: Mapping[str, Any]
    method: Callable[..., Any]
    arguments: Callable[[Sequence[Input]], dict[str, Any]]
    rows: list[dict[str, Any]] = field(default_factory=list)
    sheets: list[Image.Image] = field(default_factory=list)

    columns = ("runs",)

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        ids = [item.id for item in inputs]
        found = sweep(
            self.method, self.model, images, ids=ids, progress=progress, **self.arguments(inputs)
        )
        for row in sorted(found.table(), key=lambda row: row["image"]):
            item = inputs[row.pop("image")]
            self.rows.append({"file": str(item.path), "name": item.name, **row})
        self.sheets = self.sheets or [contact_sheet(found)]
        return (
            Outcome({"runs": len(found.runs)}, {}, {"sweep": contact_sheet(found, [row])}, {})
            for row in range(len(inputs))
        )

    def finish(self, folder: Path) -> list[str]:
        columns = list({name: None for row in self.rows for name in row})
        write_rows(folder / SWEEP_TABLE, columns, self.rows, header=True)
        self.sheets[0].save(folder / SWEEP_SHEET)
        return [f"Table: {folder / SWEEP_TABLE}", f"Contact sheet: {folder / SWEEP_SHEET}"]
