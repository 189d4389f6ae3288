"""A sweep's contact sheet, and what `jaxperturb sweep` computes and saves."""

import inspect
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxperturb.attack.search import Attack
from jaxperturb.defend.removal import remove_patch
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io.files import replacing
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import PICTURES, SWEEP_SHEET, SWEEP_TABLE
from jaxperturb.io.tables import write_table
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job, Outcome, Row, Summary
from jaxperturb.runs.jobs.attack import ATTACKERS
from jaxperturb.runs.jobs.defend import defence_changed
from jaxperturb.runs.jobs.explain import EXPLAINERS, explainer_changed
from jaxperturb.sweeps import Run, Sweep, sweep
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import as_typed, mean_cell, rate_cell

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
    return "\n".join(f"{name} {as_typed(value)}" for name, value in settings.items())


def contact_sheet(found: Sweep, rows: Sequence[int] = range(SHEET_IMAGES)) -> Image.Image:
    """A row for each of the first 48 runs, and a column for each image in `rows`."""
    runs, rows = found.runs[:SHEET_RUNS], [row for row in rows if row < len(found.images)]
    with_seed = len({run.seed for run in found.runs}) > 1
    lines = [("image", [(found.images[row], "") for row in rows])]
    for run in runs:
        lines.append((_title(run, with_seed), [_panel(run, found.images[r], r) for r in rows]))
    return pictures.grid_of(lines, hasattr(runs[0].result, "saliency"))


class SweepJob(Job):
    """Runs `sweep` over the settings in `values` that have several, and fixes the others."""

    columns = ("runs",)
    verdicts = ("swept",)
    legend = "Each image, and its first run."

    def __init__(
        self,
        model: Classifier,
        method: str,
        values: Mapping[str, Sequence[Any]],
        seeds: int,
        target: Any,
        scores: bool,
        boxes: BoxFile | None,
    ) -> None:
        super().__init__(model)
        self.function, self.boxes, self.scores = SWEPT[method], boxes, {}
        self.shows_heat_maps = method in EXPLAINERS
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

    def headline(self) -> str:
        lists = (
            f"{name} {', '.join(map(as_typed, own))}" for name, own in self.settings["set"].items()
        )
        return (
            f"A sweep of {self.settings['method']} over {'; '.join(lists)}, with "
            f"{self.settings['seeds']} seed(s)."
        )

    def changed_since_format_1(self) -> str | None:
        if self.settings["method"] in ATTACKERS:
            return "a sweep of attacks now marks the images that needed none"
        if self.function is remove_patch:
            return defence_changed(self.model, self.options.get("preset"))
        return explainer_changed(
            self.model, self.settings["method"], self.options, bool(self.boxes)
        )

    def _classes(self, inputs: Sequence[Input]) -> Any:
        """The method's third argument, if it has one."""
        target, labels = self.settings["target"], self.labels(inputs)
        if self.settings["method"] in ATTACKERS:
            return labels if target is None else self.check_labels("--target", target, len(inputs))
        if self.function is remove_patch or target is not None or labels is None:
            return target
        return self.head.target_of(labels)

    def _more_cells(self, found: Sweep, classes: Any) -> Iterator[Row]:
        """For each row of the sweep's table: whether an attack's goal was met before it began."""
        for run in found.runs:
            if not isinstance(run.result, Attack):
                yield from [{}] * len(found.images)
                continue
            logits = run.result.input_logits
            holds = self.head.agrees(
                logits, self.head.predict(logits) if classes is None else classes
            )
            yield from (
                {"already": bool(own)} for own in holds == (self.settings["target"] is not None)
            )

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        classes = self._classes(inputs)
        score = partial(score_maps, boxes=self.boxes.fitted(inputs) if self.boxes else None)
        found = sweep(
            self.function,
            self.model,
            images,
            classes,
            score=score if self.settings["scores"] else None,
            ids=[item.id for item in inputs],
            progress=progress,
            **self.options,
        )
        details = defaultdict(list)
        for line, more in zip(found.table(), self._more_cells(found, classes), strict=True):
            line |= more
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
        first = folder / PICTURES / table[0]["name"] / "batch.png"
        if has_sheet := first.exists():
            with replacing(folder / SWEEP_SHEET) as path:
                shutil.copyfile(first, path)
        by_point = defaultdict(list)
        for row in table:
            by_point[tuple(row[name] for name in self.options["grid"])].append(row)
        cells = [self._point_cells(point, own) for point, own in by_point.items()]
        shown = [list(cells[0]), *([own.get(name, "") for name in cells[0]] for own in cells)]
        lines = [f"{SWEEP_TABLE} has {len(table):,} rows, one for each image and run."]
        if self.settings["seeds"] > 1:
            lines.append("The table below is of seed 0, since other seeds add no images.")
        return Summary(lines, {"rows": len(table)}, [SWEEP_SHEET] if has_sheet else [], shown)

    def _point_cells(self, point: tuple, rows: Sequence[Row]) -> dict[str, str]:
        """One line of the summary's table, by its headings."""
        rows, cells = [row for row in rows if row["seed"] == 0], {}
        for (name, typed), value in zip(self.options["grid"].items(), point, strict=True):
            cells[name] = as_typed(next((own for own in typed if own == value), value))
        if "success" in rows[0]:
            rows = [row for row in rows if not row["already"]]
            successes = sum(row["success"] for row in rows)
            cells["success where an attack was needed (95% interval)"] = rate_cell(
                successes, len(rows)
            )
        elif "found" in rows[0]:
            cells["patch found (95% interval)"] = rate_cell(
                sum(row["found"] for row in rows), len(rows)
            )
        for name in ("distance", *SCORES, "last_probability", "last_loss", "probability"):
            if values := [row[name] for row in rows if np.isfinite(row.get(name, np.nan))]:
                cells[f"mean {name} ± 95% interval"] = mean_cell(values)
        return cells
