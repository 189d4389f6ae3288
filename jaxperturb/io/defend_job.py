"""What `jaxperturb defend` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxperturb.batching import Progress, take_rows
from jaxperturb.checks import is_8_bit, round_to_8_bit
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.defend.guard import PRESETS
from jaxperturb.defend.removal import remove_patch
from jaxperturb.io import pictures
from jaxperturb.io.fingerprints import model_fingerprint
from jaxperturb.io.images import photograph_shape
from jaxperturb.io.inputs import NO_LABEL, Input
from jaxperturb.io.job import BOX_COLUMNS, Job, Outcome, Row, Summary, all_settings
from jaxperturb.io.run_folder import RESTORED
from jaxperturb.presets import resolve

_STAGES = {
    "seams": "Seams\nwhite is abrupt",
    "detail": "Texture\nwhite is strong",
    "marked": "Threshold\nwhite is marked",
}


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
    )
    verdicts = ("wrong, no patch found", "wrong, patch removed", "patch removed", "no patch found")
    scores = ("score",)
    legend = "Each image, and what the defence makes of it."

    def __init__(self, model: Classifier, seed: int = 0, **given: Any) -> None:
        self.model, options = model, all_settings(remove_patch, given, ["stages"])
        options |= resolve(PRESETS, **options)
        self.options, inpainter = options | {"key": seed}, options["inpainter"]
        painter = inpainter and model_fingerprint(inpainter.network(photograph_shape(model)))
        self.settings = {"command": "defend", **options, "inpainter": painter, "seed": seed}

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids = np.array([item.id for item in inputs])
        defence: Any = jax.device_get(
            remove_patch(
                self.model, images, ids=ids, stages=True, progress=progress, **self.options
            )
        )
        filled = np.flatnonzero(defence.found)
        rows = filled[is_8_bit(images[filled])] if len(filled) else filled
        rounded, predictions = round_to_8_bit(defence.restored[rows]), defence.predictions.copy()
        if len(rows):
            logits = self.model(rounded, key=self.options["key"], ids=ids[rows])
            predictions[rows] = np.asarray(logits).argmax(1)
        restored = dict(zip(rows.tolist(), rounded, strict=True))

        def outcome(row: int) -> Outcome:
            own = take_rows(defence, row)
            own = replace(
                own, restored=restored.get(row, own.restored), predictions=predictions[row]
            )
            return self._outcome(inputs[row], images[row], own)

        return outcome

    def _outcome(self, item: Input, image: np.ndarray, defence: Any) -> Outcome:
        names, before = self.model.class_names, defence.input_logits.argmax()
        saved = f"{RESTORED}/{item.name}.{'png' if is_8_bit(image[None])[0] else 'npy'}"
        row = {
            "label": None if item.label == NO_LABEL else item.label,
            "prediction": before,
            "prediction_name": class_name(before, names),
            "found": defence.found,
            "score": defence.score,
            **(dict(zip(BOX_COLUMNS, defence.box, strict=True)) if defence.found else {}),
            "restored_prediction": defence.predictions,
            "restored_prediction_name": class_name(defence.predictions, names),
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            stages, verdict = defence.stages, "a patch" if defence.found else "no patch"
            candidate = pictures.boxed(image, defence.candidate)
            panels = {
                f"Input\n{short_name(before, names)}": image,
                "Grad-CAM\nred matters": pictures.overlay(image, stages["grad_cam"]),
                **{title: stages[name] for name, title in _STAGES.items() if name in stages},
                f"Candidate\nscore {defence.score:.2f}: {verdict}": candidate,
                f"Result\n{short_name(defence.predictions, names)}": defence.restored,
            }
            return {"figure": pictures.side_by_side(panels)}

        preview = pictures.small(image), pictures.small(defence.restored)
        return Outcome(row, preview, figures, files={saved: defence.restored})

    def verdict(self, row: Row) -> str:
        if row["label"] not in (None, row["restored_prediction"]):
            return self.verdicts[row["found"]]
        return self.verdicts[2 if row["found"] else 3]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        counts = Counter[str]()
        for row in rows:
            counts.update(images=1, found=int(row["found"]))
            if row["label"] is not None:
                counts.update(
                    correct_before=int(row["prediction"] == row["label"]),
                    correct_after=int(row["restored_prediction"] == row["label"]),
                )
        lines = [f"A patch was found in {counts['found']} image(s)."]
        if "correct_after" in counts:
            before, after = (counts[f"correct_{t}"] / counts["images"] for t in ("before", "after"))
            lines.append(f"Accuracy: {before:.1%} without the defence, {after:.1%} with it.")
        return Summary(lines, counts)
