"""What `jaxperturb sweep` computes and saves."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.attack.result import Attack
from jaxperturb.checks import as_floats
from jaxperturb.defend.certificate import Certificate
from jaxperturb.defend.removal import Defence
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io.files import replacing
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import PICTURES, SWEEP_SHEET, SWEEP_TABLE
from jaxperturb.io.tables import write_table
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import (
    Job,
    Outcome,
    Row,
    Summary,
    ids_of,
)
from jaxperturb.runs.jobs.attack import check_aim
from jaxperturb.runs.jobs.format_1_changes import defence_changed, explainer_changed
from jaxperturb.runs.method_record import method_record
from jaxperturb.sweeps import sweep
from jaxperturb.types import Labels, Progress
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import as_typed, mean_cell, rate_cell


class SweepJob(Job):
    """Runs `sweep` over the settings in `values` that have several, and fixes the others."""

    columns = ("runs",)
    verdicts = ("swept",)
    legend = "Each image, and its first run."

    def __init__(
        self,
        model: Classifier,
        method: Callable[..., object],
        result_type: type,
        values: Mapping[str, Sequence[object]],
        seeds: int,
        target: Labels | None,
        scores: bool,
        boxes: BoxFile | None,
    ) -> None:
        super().__init__(model)
        self.method = declaration_of(method)
        self.result_type = result_type
        self.boxes = boxes
        self.scores = {}
        self.shows_heat_maps = result_type is Explanation
        self.grid = {name: choices for name, choices in values.items() if len(choices) > 1}
        self.options = {name: choices[0] for name, choices in values.items() if len(choices) == 1}
        if (scores or boxes) and result_type is not Explanation:
            raise ValueError("`scores` and `boxes` are for explanations.")
        if result_type in (Defence, Certificate) and target is not None:
            raise ValueError(f"`target` is not a setting of {self.method.name}.")
        if result_type is Attack:
            check_aim(self.method, target is not None)
            if target is not None and not self.method.always_targeted:
                self.options["targeted"] = True
        self.settings = {
            "command": "sweep",
            "method": self.method.name,
            **method_record(self.method, {"set": values}),
            "seeds": seeds,
            "target": target,
            "scores": scores or boxes is not None,
            "boxes": boxes.fingerprint if boxes else None,
        }

    def headline(self) -> str:
        lists = "; ".join(
            f"{name} {', '.join(map(as_typed, values))}"
            for name, values in self.settings["set"].items()
        )
        return f"A sweep of {self.method.name} over {lists}, with {self.settings['seeds']} seed(s)."

    def changed_since_format_1(self) -> str | None:
        if self.result_type is Attack:
            return "a sweep of attacks now marks the images that needed none"
        if self.result_type is Defence:
            return defence_changed(self.options)
        return explainer_changed(self.model, self.method, self.options, bool(self.boxes))

    def _classes(self, images: np.ndarray, inputs: Sequence[Input]) -> np.ndarray | None:
        """The method's third argument, if it has one."""
        if self.result_type is Defence:
            return None
        if self.result_type is Certificate:
            return self.labels(inputs)
        is_attack = self.result_type is Attack
        target, labels = self.settings["target"], self.labels(inputs)
        if target is not None:
            check = self.model.check_labels if is_attack else self.model.check_targets
            return check("`target`", target, images.shape)
        if labels is not None:
            return labels if is_attack else self.head.target_of(labels)
        if self.method.is_built_in:
            return None  # it takes the predictions from a pass that it makes anyway
        logits = np.asarray(self.model(images, ids=ids_of(inputs)))
        return self.head.predict(logits) if is_attack else self.head.top(logits)

    def _already_met(self, result: Attack, classes: np.ndarray | None) -> list[bool]:
        """For each image, whether an attack's goal was met before it began."""
        logits = np.asarray(result.input_logits)
        holds = self.head.agrees(logits, self.head.predict(logits) if classes is None else classes)
        is_targeted = self.settings["target"] is not None
        return (holds == is_targeted).tolist()

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        images = as_floats(images)
        classes = self._classes(images, inputs)
        score = partial(score_maps, boxes=self.boxes.fitted(inputs) if self.boxes else None)
        swept = sweep(
            partial(self.method.function, **self.method.bound | self.options),
            self.model,
            images,
            classes,
            grid=self.grid,
            seeds=range(self.settings["seeds"]),
            score=score if self.settings["scores"] else None,
            ids=ids_of(inputs),
            progress=progress,
        )
        table = swept.table()
        if self.result_type is Attack:
            flags = [flag for run in swept for flag in self._already_met(run.result, classes)]
            table = [line | {"already": flag} for line, flag in zip(table, flags, strict=True)]
        details = defaultdict(list)
        for line in table:
            details[line.pop("image")].append(line)

        def outcome(row: int) -> Outcome:
            def figures() -> Mapping[str, Image.Image]:
                drawn = {"sweep": panels.contact_sheet(swept, [row])}
                return drawn if row else drawn | {"batch": panels.contact_sheet(swept)}

            first_run = panels.run_panel(swept[0], images[row], row)
            preview = pictures.small(images[row]), pictures.small(first_run.pixels)
            return Outcome({"runs": len(swept)}, preview, figures, details=details[row])

        return outcome

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        table = [
            {"file": row["file"], "name": row["name"], **line}
            for row in rows
            for line in row["details"]
        ]
        columns = list(dict.fromkeys(name for row in table for name in row))
        write_table(folder / SWEEP_TABLE, columns, table)
        first = folder / PICTURES / table[0]["name"] / "batch.png"
        if has_sheet := first.exists():
            with replacing(folder / SWEEP_SHEET) as path:
                shutil.copyfile(first, path)
        by_point = defaultdict(list)
        for row in table:
            by_point[tuple(row[name] for name in self.grid)].append(row)
        cells = [self._point_cells(point, lines) for point, lines in by_point.items()]
        shown = [list(cells[0]), *([line.get(name, "") for name in cells[0]] for line in cells)]
        lines = [f"{SWEEP_TABLE} has {len(table):,} rows, one for each image and run."]
        if self.settings["seeds"] > 1:
            lines.append("The table below is of seed 0, since other seeds add no images.")
        return Summary(lines, {"rows": len(table)}, [SWEEP_SHEET] if has_sheet else [], shown)

    def _point_cells(self, point: tuple, rows: Sequence[Row]) -> dict[str, str]:
        """One line of the summary's table, by its headings."""
        rows = [row for row in rows if row["seed"] == 0]
        cells = {}
        for (name, typed), value in zip(self.grid.items(), point, strict=True):
            # The journal has the plain number, and the grid still has it as it was typed.
            cells[name] = as_typed(typed[typed.index(value)] if value in typed else value)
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
        elif "certified" in rows[0]:
            cells["certified (95% interval)"] = rate_cell(
                sum(row["certified"] for row in rows), len(rows)
            )
        for name in ("distance", *SCORES, "last_probability", "last_loss", "probability"):
            if values := [row[name] for row in rows if np.isfinite(row.get(name, np.nan))]:
                cells[f"mean {name} ± 95% interval"] = mean_cell(values)
        return cells
