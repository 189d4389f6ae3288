"""What `jaxperturb evaluate` computes and saves: a row for each image, and the curves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.robustness import Robustness, joined, robustness, without_examples
from jaxperturb.batching import Progress
from jaxperturb.classes import class_name
from jaxperturb.classifier import Classifier
from jaxperturb.io import curves
from jaxperturb.io.attack_job import QUEUED_BATCHES
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import ADVERSARIAL, save_summary
from jaxperturb.io.runner import Job, Outcome


@dataclass
class EvaluateJob(Job):
    """Runs `robustness` with `options`, against the inputs' labels."""

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    parts: list[Robustness] = field(default_factory=list)

    batches = QUEUED_BATCHES
    columns = (
        "label",
        "label_name",
        "prediction",
        "prediction_name",
        "correct",
        "robust_up_to",
        "flipped_at",
        "adversarial_prediction",
        "nonfinite",
        "zero_gradient",
        "flipped_by_noise",
        "saved",
    )

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        labels, ids = [item.label for item in inputs], [item.id for item in inputs]
        found: Any = robustness(
            self.model, images, labels, ids=ids, progress=progress, **self.options
        )
        found = jax.device_get(found)
        self.parts.append(without_examples(found))
        return (self._outcome(item, found, index) for index, item in enumerate(inputs))

    def _outcome(self, item: Input, found: Any, index: int) -> Outcome:
        eps, names = np.array(self.options["eps"]), self.model.class_names
        flips, survived = eps[found.flipped[:, index]], eps[found.robust[:, index]]
        keeps = self.settings["save_examples"] and len(flips)
        files = {f"{ADVERSARIAL}/{item.name}.npy": found.adversarial[index]} if keeps else {}
        row = {
            "label": item.label,
            "label_name": class_name(item.label, names),
            "prediction": found.predictions[index],
            "prediction_name": class_name(found.predictions[index], names),
            "correct": found.correct[index],
            "robust_up_to": survived.max(initial=0) if found.correct[index] else "",
            "flipped_at": flips.min() if len(flips) else "",
            "adversarial_prediction": found.adversarial_predictions[index] if len(flips) else "",
            "nonfinite": found.nonfinite[:, index].any(),
            "zero_gradient": found.zero_gradient[index],
            "flipped_by_noise": found.flipped_by_noise[index],
            "saved": "".join(files),
        }
        return Outcome(row, {}, {}, files)

    def finish(self, folder: Path) -> list[str]:
        whole = joined(self.parts)
        save_summary(folder, {"images": len(whole.correct), "warnings": whole.warnings})
        return curves.save(folder, self.options["eps"], whole)
