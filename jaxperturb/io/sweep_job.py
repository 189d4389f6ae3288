"""A sweep's contact sheet, and what `jaxperturb sweep` computes and saves."""

import inspect
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.attack.search import Attack
from jaxperturb.batching import Progress
from jaxperturb.classifier import Classifier
from jaxperturb.defend.removal import remove_patch
from jaxperturb.explain.scores import score_maps
from jaxperturb.io import pictures
from jaxperturb.io.attack_job import ATTACKERS
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.explain_job import EXPLAINERS
from jaxperturb.io.inputs import NO_LABEL, Input
from jaxperturb.io.job import Job, Outcome, Row, Summary
from jaxperturb.io.run_folder import PICTURES, SWEEP_SHEET, SWEEP_TABLE
from jaxperturb.io.tables import write_table
from jaxperturb.sweeps import Run, Sweep, sweep

SWEPT: dict[str, Callable[..., Any]] = {
    **{name: explainer.function for name, explainer in EXPLAINERS.items()},
    **ATTACKERS,
    "defend": remove_patch,
}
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


class SweepJob(Job):
    """Runs `sweep` over the settings in `values` that have several, and fixes the others."""

    columns = ("runs",)
    verdicts = ("swept",)
    scores = ()
    legend = "Each image, and its first run."

    def __init__(
        self,
        model: Classifier,
        method: str,
        values: Mapping[str, Sequence[Any]],
        seeds: int,
        target: int | str | None,
        scores: bool,
        boxes: BoxFile | None,
    ) -> None:
        self.model, self.function, self.boxes = model, SWEPT[method], boxes
        self.options = {
            "grid": {name: own for name, own in values.items() if len(own) > 1},
            "seeds": range(seeds),
            **{name: own[0] for name, own in values.items() if len(own) == 1},
        }
        if target is not None and "targeted" in inspect.signature(self.function).parameters:
            self.options["targeted"] = True
        self.settings = {
            "command": "sweep",
            "method": method,
            "set": values,
            "seeds": seeds,
            "target": target,
            "scores": scores or boxes is not None,
            "boxes": boxes and boxes.fingerprint,
        }

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        labels = [item.label for item in inputs]
        score = partial(
            score_maps, boxes=self.boxes.fitted(inputs, self.model) if self.boxes else None
        )
        found = sweep(
            self.function,
            self.model,
            images,
            self.settings["target"] if NO_LABEL in labels else labels,
            score=score if self.settings["scores"] else None,
            ids=[item.id for item in inputs],
            progress=progress,
            **self.options,
        )
        details = defaultdict(list)
        for line in found.table():
            details[line.pop("image")].append(line)

        def outcome(row: int) -> Outcome:
            def figures() -> Mapping[str, Image.Image]:
                drawn = {"sweep": contact_sheet(found, [row])}
                return drawn if row else drawn | {"batch": contact_sheet(found)}

            panels = images[row], _panel(found.runs[0], images[row], row)[0]
            preview = list(map(pictures.small, panels))
            return Outcome({"runs": len(found.runs)}, preview, figures, details=details[row])

        return outcome

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        table = [
            {"file": row["file"], "name": row["name"], **line}
            for row in rows
            for line in row["details"]
        ]
        write_table(folder / SWEEP_TABLE, list({name: 0 for row in table for name in row}), table)
        sheets = sorted((folder / PICTURES).glob("*/batch.png"))[:1]
        for sheet in sheets:
            shutil.copyfile(sheet, folder / SWEEP_SHEET)
        lines = [f"{SWEEP_TABLE} has {len(table)} rows, one for each image and run."]
        return Summary(lines, {"rows": len(table)}, [SWEEP_SHEET] * len(sheets))
