"""What `jaxperturb defend` computes and saves for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxperturb.checks import round_to_8_bit
from jaxperturb.defend.guard import PRESETS
from jaxperturb.defend.removal import remove_patch
from jaxperturb.engine.presets import resolve
from jaxperturb.io.images import fits_png, input_shape_of
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import RESTORED
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.fingerprints import model_fingerprint
from jaxperturb.runs.job import (
    BOX_COLUMNS,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
)
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import as_typed, rate

_GRAD_CAM = "Grad-CAM\nyellow matters"
_STAGES = {
    "seams": "Seams\nwhite is abrupt",
    "detail": "Texture\nwhite is strong",
    "marked": "Threshold\nwhite is marked",
}


def defence_changed(model: Classifier, preset: str | None = None) -> str | None:
    """Why the defence finds something else than in format 1, if it does."""
    height, width, channels = input_shape_of(model)
    is_same = preset == "published" or (min(height, width) >= 224 and channels > 1)
    return None if is_same else "the patch defence has changed for small and for grey images"


class DefendJob(Job):
    """Runs `remove_patch`. An 8-bit image stays one, and is judged as saved."""

    waves = 8
    columns = (
        "label",
        "prediction",
        "prediction_name",
        "found",
        "score",
        *BOX_COLUMNS,
        "restored_prediction",
        "restored_prediction_name",
        "saved",
        "correct",
        "restored_correct",
    )
    verdicts = ("wrong, no patch found", "wrong, patch removed", "patch removed", "no patch found")
    legend = "Each image, and what the defence makes of it."

    def __init__(self, model: Classifier, seed: int = 0, **given: Any) -> None:
        super().__init__(model)
        self.scores = {
            "score": (
                "How much the candidate box looks like a patch. From the threshold up it is one."
            )
        }
        options = all_settings(remove_patch, given, ["stages"])
        options |= resolve(PRESETS, **options)
        self.options, inpainter = options | {"key": seed}, options["inpainter"]
        painter = inpainter and model_fingerprint(inpainter.network(input_shape_of(model)))
        self.settings = {"command": "defend", **options, "inpainter": painter, "seed": seed}

    def headline(self) -> str:
        fill = "an inpainter" if self.options["inpainter"] else "the default fill"
        preset, threshold = self.options["preset"] or "default", as_typed(self.options["threshold"])
        return f"Patch removal with preset {preset}, threshold {threshold} and {fill}."

    def changed_since_format_1(self) -> str | None:
        return defence_changed(self.model, self.options["preset"])

    def completed(self, row: Row) -> Row:
        if row["label"] is None:
            return row
        correct, restored = (
            row[name] == row["label"] for name in ("prediction", "restored_prediction")
        )
        return {"correct": correct, "restored_correct": restored, **row}

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, labels = np.array([item.id for item in inputs]), self.labels(inputs)
        defence: Any = jax.device_get(
            remove_patch(
                self.model, images, ids=ids, stages=True, progress=progress, **self.options
            )
        )
        filled = np.flatnonzero(defence.found)
        rows = filled[fits_png(images[filled])] if len(filled) else filled
        rounded, predictions = round_to_8_bit(defence.restored[rows]), defence.predictions.copy()
        if len(rows):
            logits = self.model(rounded, key=self.options["key"], ids=ids[rows])
            predictions[rows] = self.head.predict(np.asarray(logits))
        restored = dict(zip(rows.tolist(), rounded, strict=True))

        def outcome(row: int) -> Outcome:
            own = take_rows(defence, row)
            own = replace(
                own, restored=restored.get(row, own.restored), predictions=predictions[row]
            )
            return self._outcome(inputs[row], images[row], take_rows(labels, row), own)

        return outcome

    def _outcome(self, item: Input, image: np.ndarray, label: Any, defence: Any) -> Outcome:
        before = self.head.predict(defence.input_logits)
        saved = f"{RESTORED}/{item.name}.{'png' if fits_png(image[None])[0] else 'npy'}"
        row = {
            **self.truth(label, before),
            **self.named("prediction", before),
            "found": defence.found,
            "score": defence.score,
            **(dict(zip(BOX_COLUMNS, defence.box, strict=True)) if defence.found else {}),
            **self.named("restored_prediction", defence.predictions),
            "restored_correct": self.truth(label, defence.predictions).get("correct"),
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            stages, verdict = defence.stages, "a patch" if defence.found else "no patch"
            candidate = pictures.boxed(image, defence.candidate)
            panels = {
                f"Input\n{self.describe(defence.input_logits)}": image,
                _GRAD_CAM: pictures.overlay(image, stages["grad_cam"]),
                **{title: stages[name] for name, title in _STAGES.items() if name in stages},
                f"Candidate\nscore {defence.score:.2f}: {verdict}": candidate,
                f"Result\n{self.words(row['restored_prediction'])}": defence.restored,
            }
            return {"figure": pictures.side_by_side(panels, [_GRAD_CAM])}

        preview = pictures.small(image), pictures.small(defence.restored)
        return Outcome(row, preview, figures, files={saved: defence.restored})

    def verdict(self, row: Row) -> str:
        if row["restored_correct"] is False:
            return self.verdicts[row["found"]]
        return self.verdicts[2 if row["found"] else 3]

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
