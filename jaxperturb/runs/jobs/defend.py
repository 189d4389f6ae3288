"""What `jaxperturb defend` computes and saves for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.checks import as_floats, round_to_8_bit
from jaxperturb.defend.removal import Defence, remove_patch
from jaxperturb.engine.declaration import DEFAULT_PRESET, declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.io.images import fits_png
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import RESTORED
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.fingerprints import model_fingerprint
from jaxperturb.runs.job import (
    BOX_COLUMNS,
    QUICK_WAVES,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    ids_of,
)
from jaxperturb.runs.jobs.format_1_changes import defence_changed
from jaxperturb.runs.method_record import method_record
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import as_typed, rate


class DefendJob(Job):
    """Runs a defence such as `remove_patch`. An 8-bit image stays one, and is judged as saved."""

    waves = QUICK_WAVES
    columns = (
        "label",
        "prediction",
        "prediction_name",
        "found",
        "score",
        *BOX_COLUMNS,
        "more_boxes",
        "restored_prediction",
        "restored_prediction_name",
        "saved",
        "correct",
        "restored_correct",
    )
    verdicts = ("wrong, no patch found", "wrong, patch removed", "patch removed", "no patch found")
    legend = "Each image, and what the defence makes of it."

    def __init__(
        self,
        model: Classifier,
        method: Callable[..., object],
        seed: int = 0,
        settings: Settings | None = None,
    ) -> None:
        super().__init__(model)
        self.method = declaration_of(method)
        self.scores = {
            "score": (
                "How much the candidate box looks like a patch. From the threshold up it is one."
            )
        }
        options = all_settings(self.method, self.image_shape, settings or {}, ["stages"])
        self.options = options | {"key": seed}
        if "stages" in self.method.settings:
            self.options["stages"] = True
        if options.get("inpainter"):
            options["inpainter"] = model_fingerprint(options["inpainter"].network(self.image_shape))
        self.settings = {"command": "defend", **method_record(self.method, options), "seed": seed}
        if self.method.function is not remove_patch:
            self.settings["method"] = self.method.name

    def headline(self) -> str:
        if self.method.function is not remove_patch:
            return f"Defence by {self.method.name}."
        fill = "an inpainter" if self.options["inpainter"] else "the default fill"
        preset = self.options["preset"] or DEFAULT_PRESET
        threshold = as_typed(self.options["threshold"])
        return f"Patch removal with preset {preset}, threshold {threshold} and {fill}."

    def changed_since_format_1(self) -> str | None:
        return defence_changed(self.options)

    def completed(self, row: Row) -> Row:
        row = {"more_boxes": None, **row}
        if row["label"] is None:
            return row
        return {
            "correct": row["prediction"] == row["label"],
            "restored_correct": row["restored_prediction"] == row["label"],
            **row,
        }

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, labels = ids_of(inputs), self.labels(inputs)
        returned = self.method.call(
            self.model, images, None, ids=ids, progress=progress, **self.options
        )
        defence = replace(self.method.check_result(returned, Defence, len(images)), images=images)
        # A PNG rounds the fill, so those images are classified again as they will be saved.
        filled = np.flatnonzero(defence.found)
        rows = filled[fits_png(images[filled])] if len(filled) else filled
        rounded = round_to_8_bit(np.asarray(defence.restored[rows]))
        predictions = np.array(defence.predictions)
        if len(rows):
            logits = self.model(rounded, key=self.options["key"], ids=ids[rows])
            predictions[rows] = self.head.predict(np.asarray(logits))
        as_saved = dict(zip(rows.tolist(), rounded, strict=True))

        def outcome(row: int) -> Outcome:
            restored = as_saved.get(row, defence.restored[row])
            result = replace(defence[row], restored=restored, predictions=predictions[row])
            return self._outcome(inputs[row], take_rows(labels, row), result)

        return outcome

    def _outcome(self, item: Input, label: np.ndarray | None, defence: Defence) -> Outcome:
        image = as_floats(defence.images)
        before = self.head.predict(np.asarray(defence.input_logits))
        saved = f"{RESTORED}/{item.name}.{'png' if fits_png(image[None])[0] else 'npy'}"
        more_boxes = [" ".join(map(str, box)) for box in defence.patch_boxes()[1:].tolist()]
        row = {
            **self.truth(label, before),
            **self.named("prediction", before),
            "found": defence.found,
            "score": defence.score,
            **(dict(zip(BOX_COLUMNS, defence.box, strict=True)) if defence.found else {}),
            "more_boxes": "; ".join(more_boxes) or None,
            **self.named("restored_prediction", defence.predictions),
            "restored_correct": self.truth(label, defence.predictions).get("correct"),
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            return {"figure": pictures.side_by_side(panels.defence_panels(defence))}

        preview = pictures.small(image), pictures.small(defence.restored)
        return Outcome(row, preview, figures, files={saved: defence.restored})

    def verdict(self, row: Row) -> str:
        wrong_and_untouched, wrong_after_removal, removed, untouched = self.verdicts
        if row["restored_correct"] is False:
            return wrong_after_removal if row["found"] else wrong_and_untouched
        return removed if row["found"] else untouched

    def caption(self, row: Row) -> str:
        before = self.words(row["prediction"])
        return f"{before} → {self.words(row['restored_prediction'])}" if row["found"] else before

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        cells = [(row["found"], row["correct"], row["restored_correct"]) for row in rows]
        found, before, after = zip(*cells, strict=True)
        numbers = {"found": sum(found)}
        if None not in after:
            numbers |= {"correct_before": sum(before), "correct_after": sum(after)}
        lines = [
            f"A patch was found in {rate(sum(found), len(found), 'images')}.",
            *accuracy_lines(before, "Accuracy without the defence"),
            *accuracy_lines(after, "Accuracy with it"),
        ]
        return Summary(lines, numbers)
