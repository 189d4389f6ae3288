"""What `jaxperturb explain` computes and saves for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from jaxperturb.batching import Progress, take_rows
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.explain import extremal, grad_cam, meaningful, pixel_mask
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io import pictures
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.images import photograph_shape, to_picture
from jaxperturb.io.inputs import NO_LABEL, Input
from jaxperturb.io.job import Job, Outcome, Row, Summary, all_settings
from jaxperturb.presets import Presets, resolve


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


class ExplainJob(Job):
    """Explains `target`, or else each input's label, or else the prediction."""

    columns = (
        "prediction",
        "prediction_name",
        "target",
        "target_name",
        "probability",
        "perturbed_probability",
        "mean_saliency",
        "last_loss",
        *SCORES,
    )
    verdicts = ("not the predicted class", "the predicted class")
    scores = (*SCORES, "probability", "perturbed_probability", "mean_saliency", "last_loss")
    legend = "Each image, and its map. Red matters."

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
        self.model, self.boxes = model, boxes
        self.function, presets, self.waves = EXPLAINERS[method]
        known = all_settings(self.function, given)
        options = resolve(presets(photograph_shape(model)), preset, **given)
        # A setting that is None, such as a blur's size, must still follow the preset.
        self.options = options | {"key": seed} | ({"preset": preset} if "preset" in known else {})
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

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        noise: Any = {"key": self.options["key"], "ids": [item.id for item in inputs]}
        labels = None if inputs[0].label == NO_LABEL else [item.label for item in inputs]
        targets = labels if self.settings["target"] is None else self.settings["target"]
        found: Any = jax.device_get(
            self.function(self.model, images, targets, progress=progress, **self.options | noise)
        )
        # Grad-CAM claims nothing of its perturbed image, and judging that would double its time.
        after = None
        if self.function is not grad_cam.grad_cam or self.settings["scores"]:
            after = target_probability(self.model(found.perturbed, **noise), found.targets)
        scores = {}
        if self.settings["scores"]:
            boxes = self.boxes.fitted(inputs, self.model) if self.boxes else None
            scored = score_maps(self.model, images, found, boxes=boxes, **noise)
            scores = {name: np.asarray(getattr(scored, name)) for name in SCORES}
        return lambda row: self._outcome(*take_rows((images, found, after, scores), row))

    def _outcome(self, image: np.ndarray, found: Any, after: Any, scores: Row) -> Outcome:
        names, losses = self.model.class_names, found.history.get("loss", ())
        row = {
            "prediction": found.predictions,
            "prediction_name": class_name(found.predictions, names),
            "target": found.targets,
            "target_name": class_name(found.targets, names),
            "probability": found.probability,
            "perturbed_probability": after,
            "mean_saliency": found.saliency.mean(),
            "last_loss": losses[-1] if len(losses) else None,
            **{name: value for name, value in scores.items() if not np.isnan(value)},
        }
        arrays = {"mask": found.mask, "saliency": found.saliency}
        copies = {"image": image, "perturbed": found.perturbed}
        arrays |= {f"history_{k}": terms for k, terms in found.history.items()}
        small = pictures.small(image)
        preview = small, pictures.overlay(small, pictures.small(found.saliency))
        return Outcome(row, preview, lambda: self._figures(image, found, after), arrays, copies)

    def _figures(self, image: np.ndarray, found: Any, after: Any) -> Mapping[str, Image.Image]:
        label = short_name(found.targets, self.model.class_names)
        overlay = pictures.overlay(image, found.saliency)
        panels = {
            f"Original\n{label}: {found.probability:.1%}": image,
            "Mask\nwhite matters": found.saliency,
            "Overlay\nred matters": overlay,
            "Perturbed" if after is None else f"Perturbed\n{label}: {after:.1%}": found.perturbed,
        }
        drawn = {"figure": pictures.side_by_side(panels)}
        if len(found.history.get("loss", ())):
            from jaxperturb.io.plots import loss_plot

            drawn["loss"] = loss_plot(found.history)
        plain = {
            "mask": found.saliency,
            "heatmap": pictures.heat_map(found.saliency),
            "overlay": overlay,
            "perturbed": found.perturbed,
        }
        return drawn | {name: to_picture(pixels) for name, pixels in plain.items()}

    def verdict(self, row: Row) -> str:
        return self.verdicts[row["prediction"] == row["target"]]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        values: dict[str, list[float]] = {name: [] for name in self.scores}
        for row in rows:
            for name in (name for name in self.scores if row[name] is not None):
                values[name].append(row[name])
        means = {name: fmean(own) for name, own in values.items() if own}
        shown = [name for name in means if name in SCORES or name.endswith("probability")]
        return Summary([f"Mean {name}: {means[name]:.3g}" for name in shown], {"means": means})
