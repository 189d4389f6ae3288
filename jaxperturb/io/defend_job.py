"""What `jaxperturb defend` computes and saves for each image."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.batching import Progress, take_rows
from jaxperturb.checks import is_8_bit, round_to_8_bit
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.defend.removal import remove_patch
from jaxperturb.io import pictures
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import RESTORED, save_summary
from jaxperturb.io.runner import BOX_COLUMNS, Job, Outcome

_STAGES = {
    "seams": "Seams\nwhite is abrupt",
    "detail": "Texture\nwhite is strong",
    "marked": "Threshold\nwhite is marked",
}


@dataclass
class DefendJob(Job):
    """Runs `remove_patch` with `options`. An 8-bit image stays one, and is judged as saved."""

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    counts: Counter[str] = field(default_factory=Counter)

    batches = 2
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

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        ids = np.array([item.id for item in inputs])
        defence = remove_patch(self.model, images, ids=ids, stages=True, **self.options)
        defence, rounds = jax.tree.map(np.array, defence), is_8_bit(images)
        if len(rows := np.flatnonzero(defence.found & rounds)):
            defence.restored[rows] = round_to_8_bit(defence.restored[rows])
            logits = self.model(defence.restored[rows], key=self.options["key"], ids=ids[rows])
            defence.predictions[rows] = np.asarray(logits).argmax(1)
        return (
            self._outcome(item, images[row], take_rows(defence, row), rounds[row])
            for row, item in enumerate(inputs)
        )

    def _outcome(self, item: Input, image: np.ndarray, defence: Any, is_png: bool) -> Outcome:
        names, before, after = (
            self.model.class_names,
            defence.input_logits.argmax(),
            defence.predictions,
        )
        self.counts.update(images=1, found=int(defence.found))
        if item.label >= 0:
            self.counts.update(
                correct_before=int(before == item.label), correct_after=int(after == item.label)
            )
        saved = f"{RESTORED}/{item.name}.{'png' if is_png else 'npy'}"
        row = {
            "label": item.label if item.label >= 0 else "",
            "prediction": before,
            "prediction_name": class_name(before, names),
            "found": defence.found,
            "score": defence.score,
            **(dict(zip(BOX_COLUMNS, defence.box, strict=True)) if defence.found else {}),
            "restored_prediction": after,
            "restored_prediction_name": class_name(after, names),
            "saved": saved,
        }
        stages, verdict = defence.stages, "a patch" if defence.found else "no patch"
        panels = {
            f"Input\n{short_name(before, names)}": image,
            "Grad-CAM\nred matters": pictures.overlay(image, stages["grad_cam"]),
            **{title: stages[name] for name, title in _STAGES.items() if name in stages},
            f"Candidate\nscore {defence.score:.2f}: {verdict}": pictures.boxed(
                image, defence.candidate
            ),
            f"Result\n{short_name(after, names)}": defence.restored,
        }
        return Outcome(
            row, {}, {"figure": pictures.side_by_side(panels)}, {saved: defence.restored}
        )

    def finish(self, folder: Path) -> list[str]:
        save_summary(folder, dict(self.counts))
        lines = [f"A patch was found in {self.counts['found']} image(s)."]
        if "correct_after" in self.counts:
            before, after = (
                self.counts[f"correct_{t}"] / self.counts["images"] for t in ("before", "after")
            )
            lines.append(f"Accuracy: {before:.1%} without the defence, {after:.1%} with it.")
        return lines
