"""What `jaxperturb explain` computes and saves for each image."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxperturb.batching import Progress, take_rows
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.explain import grad_cam, meaningful, pixel_mask
from jaxperturb.explain.explanation import Explanation, target_probability
from jaxperturb.io import pictures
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
    "grad-cam": Explainer(grad_cam.grad_cam, grad_cam.presets),
}


@dataclass
class ExplainJob(Job):
    """Runs the explainer `settings["method"]` with `options`, and draws what it finds."""

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]

    columns = (
        "prediction",
        "prediction_name",
        "target",
        "target_name",
        "probability",
        "perturbed_probability",
        "mean_saliency",
        "last_loss",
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
        return (
            self._outcome(image, take_rows(found, index), after[index])
            for index, image in enumerate(images)
        )

    def _outcome(self, image: np.ndarray, found: Any, after: np.floating) -> Outcome:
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
