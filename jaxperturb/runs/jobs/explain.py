"""What `jaxperturb explain` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from jaxperturb.checks import some
from jaxperturb.engine.presets import Presets, resolve
from jaxperturb.explain import extremal, grad_cam, meaningful, pixel_mask
from jaxperturb.explain.explanation import Explanation, note_on
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io.images import input_shape_of, to_picture
from jaxperturb.io.inputs import Input
from jaxperturb.model.classes import check_classes, class_name
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job, Outcome, Row, Summary, accuracy_lines, all_settings
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import as_typed, mean_cell


class Explainer(NamedTuple):
    """`waves` is that of `Job`: one of Grad-CAM is over too soon to keep the lanes busy."""

    function: Callable[..., Explanation]
    presets: Callable[[Sequence[int]], Presets]
    waves: int = 1


EXPLAINERS = {
    "pixel-mask": Explainer(pixel_mask.pixel_mask, pixel_mask.presets),
    "meaningful": Explainer(meaningful.meaningful_perturbation, meaningful.presets),
    "extremal": Explainer(extremal.extremal_perturbation, extremal.presets),
    "grad-cam": Explainer(grad_cam.grad_cam, grad_cam.presets, 8),
}


SCORE_MEANINGS = {
    "insertion": (
        "How soon the target returns as the most salient pixels are restored. Higher is better."
    ),
    "deletion": (
        "How much of the target stays as the most salient pixels are removed. Lower is better."
    ),
    "pointing": "Whether the map's maximum lies at a box of the object. Higher is better.",
    "conciseness": (
        "How much of the target the map keeps, for the pixels that it keeps. Higher is better."
    ),
    "hallucination": "Edges that the map adds to the image's own. Lower is better.",
}


def explainer_changed(model: Classifier, method: str, options: Row, has_boxes: bool) -> str | None:
    """Why an explainer with these keywords computes something else than in format 1, if it does."""
    shape = input_shape_of(model)
    if has_boxes and min(shape[:2]) != 224:
        return "the pointing game's tolerance now follows the image's size"
    if method == "grad-cam":
        chosen = grad_cam.GradCam.for_model(
            model, shape, options.get("layer"), options.get("preset")
        )
        return "Grad-CAM now takes another layer of this network" if chosen.by_position else None
    is_default = options.get("preset", "default") in ("default", "fine")
    return f"the defaults of {method} have changed" if is_default else None


class ExplainJob(Job):
    """Explains `target`, or else each input's label, or else the prediction."""

    verdicts = ("empty map", "not the predicted class", "the predicted class")
    legend = "Each image, and its map."
    shows_heat_maps = True

    def __init__(
        self,
        model: Classifier,
        method: str,
        seed: int = 0,
        *,
        preset: str = "default",
        target: int | str | None = None,
        scores: bool = False,
        boxes: BoxFile | None = None,
        **given: Any,
    ) -> None:
        super().__init__(model)
        self.boxes, self.given = boxes, {k: v for k, v in given.items() if v is not None}
        self.function, presets, self.waves = EXPLAINERS[method]
        all_settings(self.function, given)
        options = resolve(presets(input_shape_of(model)), preset, **given)
        # A setting that is None, such as a blur's size, must still follow the preset.
        self.options = options | {"key": seed, "preset": preset}
        if target is not None:
            check_classes("--target", target, 1, model.class_count(), model.class_names)
        self.settings = {
            "command": "explain",
            "method": method,
            "preset": preset,
            "target": target,
            "seed": seed,
            "scores": scores or boxes is not None,
            "boxes": boxes and boxes.fingerprint,
            **options,
        }
        self.value, self.masked_value = self.head.quantity, f"perturbed_{self.head.quantity}"
        self.scores = SCORE_MEANINGS | {
            self.value: f"The target's {self.value} on the untouched image.",
            self.masked_value: f"The target's {self.value} under the final mask.",
            "mean_saliency": "How much of the image the map marks, from 0 to 1.",
            "last_loss": "The method's loss at its last step. Lower is better.",
        }
        classes = "prediction", "prediction_name", "target", "target_name"
        own = self.value, self.masked_value, "mean_saliency", "last_loss"
        self.columns = *classes, *own, *SCORES, "label", "correct", "is_predicted", "note"

    def headline(self) -> str:
        changes = (f"{k} {as_typed(v)}" for k, v in self.given.items() if np.size(v) <= 8)
        parts = [f"preset {self.settings['preset']}", *changes]
        if self.settings["target"] is not None:
            parts.append(f"target {self.settings['target']}")
        return f"Explanations by {self.settings['method']} ({', '.join(parts)})."

    def changed_since_format_1(self) -> str | None:
        return explainer_changed(
            self.model, self.settings["method"], self.options, bool(self.boxes)
        )

    def completed(self, row: Row) -> Row:
        return {"is_predicted": row["prediction"] == row["target"], **row}

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        noise: Any = {"key": self.options["key"], "ids": [item.id for item in inputs]}
        labels, targets = self.labels(inputs), self.settings["target"]
        if targets is None and labels is not None:
            targets = self.head.target_of(labels)
        found: Any = jax.device_get(
            self.function(self.model, images, targets, progress=progress, **self.options | noise)
        )
        # Grad-CAM claims nothing of its perturbed image, and judging that would double its time.
        after = None
        if self.function is not grad_cam.grad_cam or self.settings["scores"]:
            after = self.head.value(np.asarray(self.model(found.perturbed, **noise)), found.targets)
        scores = {}
        if self.settings["scores"]:
            boxes = self.boxes.fitted(inputs) if self.boxes else None
            scored = score_maps(self.model, images, found, boxes=boxes, **noise)
            scores = {name: np.asarray(getattr(scored, name)) for name in SCORES}
        return lambda row: self._outcome(*take_rows((images, labels, found, after, scores), row))

    def _outcome(
        self, image: np.ndarray, label: Any, found: Any, after: Any, scores: Row
    ) -> Outcome:
        losses = found.history.get("loss", ())
        row = {
            **self.named("prediction", found.predictions),
            "target": found.targets,
            "target_name": class_name(found.targets, self.model.class_names),
            self.value: found.probability,
            self.masked_value: after,
            "mean_saliency": found.saliency.mean(),
            "last_loss": losses[-1] if len(losses) else None,
            **{name: value for name, value in scores.items() if not np.isnan(value)},
            **self.truth(label, found.predictions),
            "is_predicted": self.head.includes(found.predictions, found.targets),
            "note": note_on(found.empty) or None,
        }
        arrays = {"mask": found.mask, "saliency": found.saliency}
        copies = {"image": image, "perturbed": found.perturbed}
        arrays |= {f"history_{k}": terms for k, terms in found.history.items()}
        small = pictures.small(image)
        preview = small, pictures.overlay(small, pictures.small(found.saliency))
        return Outcome(row, preview, lambda: self._figures(image, found, after), arrays, copies)

    def _target_text(self, target: Any, value: Any) -> str:
        return self.head.caption(target, value, self.model.class_names)

    def _figures(self, image: np.ndarray, found: Any, after: Any) -> Mapping[str, Image.Image]:
        overlay, overlay_title = pictures.overlay(image, found.saliency), "Overlay\nyellow matters"
        masked = "" if after is None else self._target_text(found.targets, after)
        panels = {
            f"Original\n{self._target_text(found.targets, found.probability)}": image,
            "Mask\nempty" if found.empty else "Mask\nwhite matters": found.saliency,
            overlay_title: overlay,
            f"Perturbed\n{masked}": found.perturbed,
        }
        drawn = {"figure": pictures.side_by_side(panels, [overlay_title])}
        if len(found.history.get("loss", ())):
            from jaxperturb.viz.plots import loss_plot

            drawn["loss"] = loss_plot(found.history)
        plain = {
            "mask": found.saliency,
            "heatmap": pictures.heat_map(found.saliency),
            "overlay": overlay,
            "perturbed": found.perturbed,
        }
        return drawn | {name: to_picture(pixels) for name, pixels in plain.items()}

    def verdict(self, row: Row) -> str:
        if row["note"]:
            return self.verdicts[0]
        return self.verdicts[2 if row["is_predicted"] else 1]

    def caption(self, row: Row) -> str:
        target = self._target_text(row["target"], row[self.value])
        return (
            target
            if row["is_predicted"]
            else f"{target}; predicted {self.words(row['prediction'])}"
        )

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        values: dict[str, list[float]] = {name: [] for name in self.scores}
        correct, notes = [], Counter[str]()
        for row in rows:
            correct.append(row["correct"])
            notes.update([row["note"]] if row["note"] else [])
            for name in (name for name in self.scores if row[name] is not None):
                values[name].append(row[name])
        values = {name: own for name, own in values.items() if own}
        lines = [
            *accuracy_lines(correct),
            *(f"On {n:,} image(s): {note}" for note, n in notes.items()),
        ]
        if self.boxes and self.boxes.unnamed:
            unnamed = self.boxes.unnamed
            lines.append(f"The boxes do not name {len(unnamed):,} image(s): {some(unnamed)}.")
        shown = [name for name in values if name not in ("mean_saliency", "last_loss")]
        table = [[name, mean_cell(values[name]), self.scores[name]] for name in shown]
        numbers = {
            "means": {name: fmean(own) for name, own in values.items()},
            "counts": {name: len(own) for name, own in values.items()},
            "empty_maps": notes.total(),
        }
        return Summary(lines, numbers, (), [["score", "mean ± 95% interval", "meaning"], *table])
