"""What `jaxperturb evaluate` computes and saves: a row for each image, and the curves."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.masking import signs_of_masking
from jaxperturb.attack.robustness import robustness
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL, CURVE_PLOT
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs import curves
from jaxperturb.runs.job import Job, Outcome, Row, Summary, accuracy_lines, all_settings
from jaxperturb.runs.jobs.attack import QUEUED_WAVES
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import NORM_NAMES, as_typed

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
    legend = "Each image at the smallest eps that flips it, and the noise, amplified."

    def __init__(
        self, model: Classifier, seed: int = 0, *, save_examples: bool = False, **given: Any
    ) -> None:
        super().__init__(model)
        options = all_settings(robustness, given)
        self.scores = {
            "flipped_at": "The smallest eps that changed the prediction. Higher is more robust.",
            "robust_up_to": (
                "The largest eps at which the image stayed right. Higher is more robust."
            ),
        }
        radii = options["eps"] if np.ndim(options["eps"]) else [options["eps"]]
        self.radii = {float(r): as_typed(r if isinstance(r, float) else float(r)) for r in radii}
        self.options, self.eps = options | {"key": seed}, np.array(options["eps"], float, ndmin=1)
        self.settings = {
            "command": "evaluate",
            "save_examples": save_examples,
            "seed": seed,
            **options,
        }

    def headline(self) -> str:
        attacks, radii = np.atleast_1d(self.options["attack"]), ", ".join(self.radii.values())
        named = " and ".join(
            "auto (apgd-ce, then apgd-t)" if own == "auto" else own for own in attacks
        )
        steps = f" of {self.options['steps']} steps" if self.options["steps"] is not None else ""
        return (
            f"Robustness under {named}{steps}, at eps {radii} in "
            f"{NORM_NAMES[self.options['norm']]}."
        )

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        labels, ids = self.labels(inputs), [item.id for item in inputs]
        if labels is None:
            raise ValueError("Accuracy needs labels: a table, or 'folders'.")
        found = robustness(self.model, images, labels, ids=ids, progress=progress, **self.options)
        found = jax.device_get(found)
        return lambda row: self._outcome(inputs[row], images[row], labels[row], found, row)

    def _outcome(
        self, item: Input, image: np.ndarray, label: Any, found: Any, index: int
    ) -> Outcome:
        flips, survived = self.eps[found.flipped[:, index]], self.eps[found.robust[:, index]]
        keeps = self.settings["save_examples"] and len(flips)
        after = self.head.cell(found.adversarial_predictions[index])
        files = {f"{ADVERSARIAL}/{item.name}.npy": found.adversarial[index]} if keeps else {}
        row = {
            **self.named("label", label),
            **self.named("prediction", found.predictions[index]),
            "correct": found.correct[index],
            "robust_up_to": survived.max(initial=0) if found.correct[index] else None,
            "flipped_at": flips.min() if len(flips) else None,
            "adversarial_prediction": after if len(flips) else None,
            "nonfinite": found.nonfinite[:, index].any(),
            "zero_gradient": found.zero_gradient[index],
            "flipped_by_noise": found.flipped_by_noise[index],
            "saved": "".join(files) or None,
        }
        return Outcome(row, pictures.attack_preview(image, found.adversarial[index]), files=files)

    def verdict(self, row: Row) -> str:
        causes = not row["correct"], row["nonfinite"], row["flipped_at"] is not None, True
        return self.verdicts[causes.index(True)]

    def caption(self, row: Row) -> str:
        before = self.words(row["prediction"])
        if not row["correct"]:
            return f"{before}, but it is {self.words(row['label'])}"
        if row["flipped_at"] is None:
            return before
        return (
            f"{before} → {self.words(row['adversarial_prediction'])} at "
            f"{self.radii[row['flipped_at']]}"
        )

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        columns = "robust_up_to", "flipped_at", "correct", *_FLAGS
        # An empty cell becomes NaN, which no comparison holds for.
        held, fell, correct, *flags = np.array([[r[n] for n in columns] for r in rows], float).T
        robust, flipped = held >= self.eps[:, None], fell <= self.eps[:, None]
        norm, (nonfinite, *others) = self.options["norm"], np.array(flags, bool)
        warnings = signs_of_masking(norm, self.eps, robust, nonfinite[None], *others)
        names = [self.radii[radius] for radius in self.eps.tolist()]
        curve = curves.Curve(self.eps, names, correct > 0, robust, flipped, norm)
        numbers = {
            "clean_accuracy": correct.mean(),
            "eps": self.eps.tolist(),
            "accuracy": robust.mean(1).tolist(),
            "flip_rate": flipped.mean(1).tolist(),
            "warnings": warnings,
        }
        curves.save(folder, curve)
        lines = [*accuracy_lines(correct), *(f"Warning: {sign}" for sign in warnings)]
        return Summary(lines, numbers, [CURVE_PLOT], curve.table())
