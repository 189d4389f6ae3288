"""What `jaxperturb evaluate` computes and saves: a row for each image, and the curves."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.masking import signs_of_masking
from jaxperturb.attack.robustness import robustness
from jaxperturb.batching import Progress
from jaxperturb.classes import class_name
from jaxperturb.classifier import Classifier
from jaxperturb.io import curves, pictures
from jaxperturb.io.attack_job import QUEUED_WAVES
from jaxperturb.io.inputs import NO_LABEL, Input
from jaxperturb.io.job import Job, Outcome, Row, Summary, all_settings
from jaxperturb.io.run_folder import ADVERSARIAL, CURVE_PLOT

_FLAGS = "nonfinite", "zero_gradient", "flipped_by_noise"


class EvaluateJob(Job):
    """Runs `robustness` against the inputs' labels."""

    waves = QUEUED_WAVES
    columns = (
        "label",
        "label_name",
        "prediction",
        "prediction_name",
        "correct",
        "robust_up_to",
        "flipped_at",
        "adversarial_prediction",
        *_FLAGS,
        "saved",
    )
    verdicts = ("wrong without an attack", "gradient not finite", "flipped", "robust")
    scores = ("flipped_at", "robust_up_to")
    legend = "Each image at the smallest eps that flips it, and the noise, amplified."

    def __init__(
        self, model: Classifier, seed: int = 0, *, save_examples: bool = False, **given: Any
    ) -> None:
        self.model, options = model, all_settings(robustness, given)
        self.options, self.eps = options | {"key": seed}, np.array(options["eps"], float, ndmin=1)
        self.settings = {
            "command": "evaluate",
            "save_examples": save_examples,
            "seed": seed,
            **options,
        }

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        labels, ids = [item.label for item in inputs], [item.id for item in inputs]
        if NO_LABEL in labels:
            raise ValueError("Accuracy needs labels: a table, or 'folders'.")
        found = robustness(self.model, images, labels, ids=ids, progress=progress, **self.options)
        found = jax.device_get(found)
        return lambda row: self._outcome(inputs[row], images[row], found, row)

    def _outcome(self, item: Input, image: np.ndarray, found: Any, index: int) -> Outcome:
        flips, survived = self.eps[found.flipped[:, index]], self.eps[found.robust[:, index]]
        keeps, names = self.settings["save_examples"] and len(flips), self.model.class_names
        files = {f"{ADVERSARIAL}/{item.name}.npy": found.adversarial[index]} if keeps else {}
        row = {
            "label": item.label,
            "label_name": class_name(item.label, names),
            "prediction": found.predictions[index],
            "prediction_name": class_name(found.predictions[index], names),
            "correct": found.correct[index],
            "robust_up_to": survived.max(initial=0) if found.correct[index] else None,
            "flipped_at": flips.min() if len(flips) else None,
            "adversarial_prediction": found.adversarial_predictions[index] if len(flips) else None,
            "nonfinite": found.nonfinite[:, index].any(),
            "zero_gradient": found.zero_gradient[index],
            "flipped_by_noise": found.flipped_by_noise[index],
            "saved": "".join(files) or None,
        }
        return Outcome(row, pictures.attack_preview(image, found.adversarial[index]), files=files)

    def verdict(self, row: Row) -> str:
        causes = not row["correct"], row["nonfinite"], row["flipped_at"] is not None, True
        return self.verdicts[causes.index(True)]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        names = "robust_up_to", "flipped_at", "correct", *_FLAGS
        # An empty cell becomes NaN, which no comparison holds for.
        held, fell, correct, *flags = np.array([[r[n] for n in names] for r in rows], float).T
        robust, flipped = held >= self.eps[:, None], fell <= self.eps[:, None]
        norm, (nonfinite, *others) = self.options["norm"], np.array(flags, bool)
        warnings = signs_of_masking(norm, self.eps, robust, nonfinite[None], *others)
        curve = curves.Curve(self.eps, correct.mean(), robust.mean(1), flipped.mean(1), norm)
        numbers = {
            "clean_accuracy": curve.clean_accuracy,
            **{name: getattr(curve, name).tolist() for name in ("eps", "accuracy", "flip_rate")},
            "warnings": warnings,
        }
        return Summary(curves.save(folder, curve, warnings), numbers, [CURVE_PLOT])
