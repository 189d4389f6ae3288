"""What `jaxperturb explain` computes and saves for each image."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxperturb.batching import Progress, take_rows
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.explain import extremal, grad_cam, meaningful, pixel_mask
from jaxperturb.explain.explanation import Explanation, target_probability
from jaxperturb.explain.scores import SCORES, score_maps
from jaxperturb.io import pictures
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.images import to_picture
from jaxperturb.io.inputs import Input
from jaxperturb.io.runner import Job, Outcome
from jaxperturb.presets import Presets


class Explainer(NamedTuple):
    function: Callable[..., Explanation]
    presets: Callable[[Sequence[int]], Presets]


EXPLAINERS = {
    "pixel-mask": Explainer(pixel_mask.pixel_mask, pixel_mask.presets),
    "meaningful": Explainer(meaningful.meaningful_perturbation, meaningful.presets),
    "extremal": Explainer(extremal.extremal_perturbation, extremal.presets),
    "grad-cam": Explainer(grad_cam.grad_cam, grad_cam.presets),
}


@dataclass
class ExplainJob(Job):
    """Runs the explainer `settings["method"]` with `options`, and scores and draws its maps."""

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    boxes: BoxFile | None = None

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

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        explain = EXPLAINERS[self.settings["method"]].function
        ids = [item.id for item in inputs]
        found = jax.device_get(
            explain(self.model, images, ids=ids, progress=progress, **self.options)
        )
        logits = self.model(found.perturbed, key=self.options["key"], ids=ids)
        after = target_probability(logits, found.targets)
        scores = {}
        if self.settings["scores"]:
            boxes = self.boxes.fitted(inputs, self.model) if self.boxes else None
            scored = score_maps(
                self.model, images, found, boxes=boxes, key=self.options["key"], ids=ids
            )
            scores = {name: np.asarray(getattr(scored, name)) for name in SCORES}
        return (
            self._outcome(image, *take_rows((found, after, scores), index))
            for index, image in enumerate(images)
        )

    def _outcome(
        self, image: np.ndarray, found: Any, after: np.floating, scores: Mapping[str, Any]
    ) -> Outcome:
        names, losses = self.model.class_names, found.history.get("loss", ())
        row = {
            "prediction": found.predictions,
            "prediction_name": class_name(found.predictions, names),
            "target": found.targets,
            "target_name": class_name(found.targets, names),
            "probability": found.probability,
            "perturbed_probability": after,
            "mean_saliency": found.saliency.mean(),
            "last_loss": losses[-1] if len(losses) else "",
            **{name: value for name, value in scores.items() if not np.isnan(value)},
        }
        arrays = {"mask": found.mask, "saliency": found.saliency, "perturbed": found.perturbed}
        arrays |= {"image": image} | {f"history_{k}": terms for k, terms in found.history.items()}

        label, overlay = short_name(found.targets, names), pictures.overlay(image, found.saliency)
        plain = {
            "mask": found.saliency,
            "heatmap": pictures.heat_map(found.saliency),
            "overlay": overlay,
            "perturbed": found.perturbed,
        }
        drawn = {name: to_picture(pixels) for name, pixels in plain.items()}
        drawn["figure"] = pictures.side_by_side(
            {
                f"Original\n{label}: {found.probability:.1%}": image,
                "Mask\nwhite matters": found.saliency,
                "Overlay\nred matters": overlay,
                f"Perturbed\n{label}: {after:.1%}": found.perturbed,
            }
        )
        if len(losses):
            drawn["loss"] = pictures.loss_plot(found.history)
        return Outcome(row, arrays, drawn, {})
