"""What `jaxperturb explain` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from jaxperturb.checks import as_floats, some
from jaxperturb.engine.declaration import DEFAULT_PRESET, declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io.images import to_picture
from jaxperturb.io.inputs import Input
from jaxperturb.model.classes import class_name
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import (
    QUICK_WAVES,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    ids_of,
    settings_text,
)
from jaxperturb.runs.jobs.format_1_changes import explainer_changed
from jaxperturb.runs.method_record import method_record
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress, PyTree
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import mean_cell


def chosen_targets(job: Job, images: np.ndarray, labels: np.ndarray | None) -> np.ndarray | None:
    """The job's target for every image, or else their labels, or else None."""
    if job.settings["target"] is not None:
        return job.model.check_targets("`target`", job.settings["target"], images.shape)
    return None if labels is None else job.head.target_of(labels)


class ExplainJob(Job):
    """Explains `target`, or else each input's label, or else the prediction."""

    verdicts = ("empty map", "not the predicted class", "the predicted class")
    legend = "Each image, and its map."
    shows_heat_maps = True

    def __init__(
        self,
        model: Classifier,
        method: Callable[..., object],
        seed: int = 0,
        settings: Settings | None = None,
        *,
        target: int | str | None = None,
        scores: bool = False,
        boxes: BoxFile | None = None,
    ) -> None:
        super().__init__(model)
        self.method = declaration_of(method)
        self.boxes = boxes
        self.given = self.method.bound | (settings or {})
        self.waves = QUICK_WAVES if self.method.is_quick else 1
        self.options = all_settings(self.method, self.image_shape, self.given)
        if target is not None:
            model.check_targets("`target`", target, (1, *self.image_shape))
        stored = dict(self.options)
        preset = stored.pop("preset", None) or (DEFAULT_PRESET if self.method.presets else None)
        for name in ("chunk_size", "variant"):  # which folders of format 1 do not have
            if stored.get(name) is None:
                stored.pop(name, None)
        self.settings = {
            "command": "explain",
            "method": self.method.name,
            "preset": preset,
            "target": target,
            "seed": seed,
            "scores": scores or boxes is not None,
            "boxes": boxes.fingerprint if boxes else None,
            **method_record(self.method, stored),
        }
        # The columns of the target's probability, or of a regression's value.
        self.value = self.head.quantity
        self.masked_value = f"perturbed_{self.value}"
        measures = {
            self.value: f"The target's {self.value} on the untouched image.",
            self.masked_value: f"The target's {self.value} under the final mask.",
            "mean_saliency": "How much of the image the map marks, from 0 to 1.",
            "last_loss": "The method's loss at its last step. Lower is better.",
        }
        self.scores = SCORES | measures
        classes = "prediction", "prediction_name", "target", "target_name"
        self.columns = *classes, *measures, *SCORES, "label", "correct", "is_predicted", "note"

    def headline(self) -> str:
        preset, target = self.settings["preset"], self.settings["target"]
        changes = {name: value for name, value in self.given.items() if name != "preset"}
        parts = ", ".join(settings_text({"preset": preset, **changes, "target": target}))
        title = f"Explanations by {self.method.name}"
        return f"{title} ({parts})." if parts else f"{title}."

    def changed_since_format_1(self) -> str | None:
        return explainer_changed(self.model, self.method, self.options, bool(self.boxes))

    def completed(self, row: Row) -> Row:
        return {"is_predicted": row["prediction"] == row["target"], **row}

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        key, ids, labels = self.settings["seed"], ids_of(inputs), self.labels(inputs)
        targets = chosen_targets(self, images, labels)
        # A built-in method takes the predictions from a pass that it makes anyway.
        if targets is None and not self.method.is_built_in:
            targets = self.head.top(np.asarray(self.model(images, key=key, ids=ids)))
        returned = self.method.call(
            self.model, images, targets, key=key, ids=ids, progress=progress, **self.options
        )
        result = self.method.check_result(returned, Explanation, len(images))
        result = replace(result, images=images)
        masked_values, scores = None, {}
        # For a quick method, one more pass would double the time.
        if self.settings["scores"] or not self.method.is_quick:
            logits = np.asarray(self.model(result.perturbed, key=key, ids=ids))
            masked_values = self.head.value(logits, result.targets)
        if self.settings["scores"]:
            boxes = self.boxes.fitted(inputs) if self.boxes else None
            scored = score_maps(self.model, images, result, boxes=boxes, key=key, ids=ids)
            scores = {name: np.asarray(getattr(scored, name)) for name in SCORES}
        return lambda row: self._outcome(*take_rows((result, labels, masked_values, scores), row))

    def _outcome(
        self, result: Explanation, label: np.ndarray | None, masked_value: PyTree, scores: Row
    ) -> Outcome:
        image, losses = as_floats(result.images), np.ravel(result.history.get("loss", ()))
        row = {
            **self.named("prediction", result.predictions),
            "target": result.targets,
            "target_name": class_name(int(result.targets), self.model.class_names),
            self.value: result.probability,
            self.masked_value: masked_value,
            "mean_saliency": result.saliency.mean(),
            "last_loss": losses[-1] if len(losses) else None,
            **{name: value for name, value in scores.items() if not np.isnan(value)},
            **self.truth(label, result.predictions),
            "is_predicted": self.head.includes(result.predictions, result.targets),
            "note": result.notes[0] or None,
        }
        arrays = {"mask": result.mask, "saliency": result.saliency}
        arrays |= {f"history_{name}": terms for name, terms in result.history.items()}
        optional = {name: getattr(result, name) for name in ("attribution", "gap", "retained")}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        copies = {"image": image, "perturbed": result.perturbed}
        small = pictures.small(image)
        preview = small, pictures.overlay(small, pictures.small(result.saliency))
        if result.retained is not None:  # the masked image is the explanation itself
            arrays["perturbed"] = result.perturbed
            preview = small, pictures.small(result.perturbed)
        return Outcome(row, preview, partial(_figures, result, masked_value), arrays, copies)

    def verdict(self, row: Row) -> str:
        empty, not_predicted, predicted = self.verdicts
        if row["note"]:
            return empty
        return predicted if row["is_predicted"] else not_predicted

    def caption(self, row: Row) -> str:
        target = self.head.caption(row["target"], row[self.value], self.model.class_names)
        if row["is_predicted"]:
            return target
        return f"{target}; predicted {self.words(row['prediction'])}"

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        columns: dict[str, list[float]] = {name: [] for name in self.scores}
        correct, notes = [], Counter[str]()
        for row in rows:
            correct.append(row["correct"])
            if row["note"]:
                notes[row["note"]] += 1
            for name, values in columns.items():
                if row[name] is not None:
                    values.append(row[name])
        columns = {name: values for name, values in columns.items() if values}
        lines = accuracy_lines(correct)
        lines += [f"On {count:,} image(s): {note}" for note, count in notes.items()]
        if self.boxes and self.boxes.unnamed:
            unnamed = self.boxes.unnamed
            lines.append(f"The boxes do not name {len(unnamed):,} image(s): {some(unnamed)}.")
        shown = [name for name in columns if name not in ("mean_saliency", "last_loss")]
        table = [[name, mean_cell(columns[name]), self.scores[name]] for name in shown]
        numbers = {
            "means": {name: fmean(values) for name, values in columns.items()},
            "counts": {name: len(values) for name, values in columns.items()},
            "empty_maps": notes.total(),
        }
        return Summary(lines, numbers, (), [["score", "mean ± 95% interval", "meaning"], *table])


def _figures(result: Explanation, masked_value: float | None) -> Mapping[str, Image.Image]:
    """One image's large pictures."""
    drawn = {"figure": pictures.side_by_side(panels.explanation_panels(result, masked_value))}
    if len(result.history.get("loss", ())):
        from jaxperturb.viz.plots import render  # Matplotlib takes half a second to import

        drawn["loss"] = render(result.plot_history())
    plain = {
        "mask": result.saliency,
        "heatmap": pictures.heat_map(result.saliency),
        "overlay": pictures.overlay(as_floats(result.images), result.saliency),
        "perturbed": result.perturbed,
    }
    return drawn | {name: to_picture(np.asarray(pixels)) for name, pixels in plain.items()}
