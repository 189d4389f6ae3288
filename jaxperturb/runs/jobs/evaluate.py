"""What `jaxperturb evaluate` computes and saves: a row for each image, and the curves."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxperturb.attack.curve import Robustness
from jaxperturb.attack.masking import signs_of_masking
from jaxperturb.attack.plans import AUTO, AUTOATTACK, as_list, check_settings, find_attacks
from jaxperturb.attack.robustness import robustness
from jaxperturb.checks import as_floats
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL, CURVE_PLOT
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs import curves
from jaxperturb.runs.fingerprints import fingerprint
from jaxperturb.runs.job import (
    QUEUED_WAVES,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    ids_of,
)
from jaxperturb.runs.jobs.format_1_changes import attack_changed
from jaxperturb.runs.method_record import code_fingerprint, settings_record
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import NORM_NAMES, as_typed

_FLAGS = "nonfinite", "zero_gradient", "flipped_by_noise", "flipped_by_square"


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
        self, model: Classifier, seed: int = 0, *, save_examples: bool = False, **settings: object
    ) -> None:
        super().__init__(model)
        curve = declaration_of(robustness)
        given = {name: value for name, value in settings.items() if value is not None}
        options = all_settings(curve, self.image_shape, given)
        self.attacks = find_attacks(options["attack"])
        check_settings(self.attacks, [name for name in given if name not in curve.settings])
        self.scores = {
            "flipped_at": "The smallest eps that changed the prediction. Higher is more robust.",
            "robust_up_to": (
                "The largest eps at which the image stayed right. Higher is more robust."
            ),
        }
        radii = options["eps"] if np.ndim(options["eps"]) else [options["eps"]]
        # A float from the command line remembers how it was typed, which `float` would lose.
        self.radii = {float(r): as_typed(r if isinstance(r, float) else float(r)) for r in radii}
        self.eps = np.array(options["eps"], float, ndmin=1)
        self.options = options | {"key": seed}
        self.settings = {
            "command": "evaluate",
            "save_examples": save_examples,
            "seed": seed,
            **settings_record(options),
        }
        users_attacks = [attack for attack in self.attacks if not attack.is_built_in]
        if users_attacks:
            self.settings["method_fingerprint"] = fingerprint(*map(code_fingerprint, users_attacks))

    def changed_since_format_1(self) -> str | None:
        if AUTO in as_list(self.options["attack"]):
            return "the default attack has become stronger"
        return attack_changed(self.model)

    def completed(self, row: Row) -> Row:
        return {"flipped_by_square": False, **row}

    def headline(self) -> str:
        attack, steps = self.options["attack"], self.options["steps"]
        names = [c if isinstance(c, str) else declaration_of(c).name for c in as_list(attack)]
        version = "randomised" if self.model.stochastic else "standard"
        titles = {AUTOATTACK: f"the {version} AutoAttack"}
        attacks = " and ".join(titles.get(name, name) for name in names)
        if steps is not None:
            attacks += f" of {steps} steps"
        radii, norm = ", ".join(self.radii.values()), NORM_NAMES[self.options["norm"]]
        return f"Robustness under {attacks}, at eps {radii} in {norm}."

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        labels, ids = self.labels(inputs), ids_of(inputs)
        if labels is None:
            raise ValueError("Accuracy needs labels: a table, or 'folders'.")
        curve = robustness(self.model, images, labels, ids=ids, progress=progress, **self.options)
        curve = jax.device_get(curve)
        return lambda row: self._outcome(inputs[row], labels[row], curve[row])

    def _outcome(self, item: Input, label: np.ndarray, result: Robustness) -> Outcome:
        flipped_at, survived = self.eps[result.flipped], self.eps[result.robust]
        has_flipped = len(flipped_at) > 0
        saved = f"{ADVERSARIAL}/{item.name}.npy"
        files = (
            {saved: result.adversarial} if has_flipped and self.settings["save_examples"] else {}
        )
        after = self.head.cell(result.adversarial_predictions)
        row = {
            **self.named("label", label),
            **self.named("prediction", result.predictions),
            "correct": result.correct,
            "robust_up_to": survived.max(initial=0) if result.correct else None,
            "flipped_at": flipped_at.min() if has_flipped else None,
            "adversarial_prediction": after if has_flipped else None,
            "nonfinite": result.nonfinite.any(),
            "zero_gradient": result.zero_gradient,
            "flipped_by_noise": result.flipped_by_noise,
            "flipped_by_square": result.flipped_by_square,
            "saved": saved if files else None,
        }
        preview = pictures.attack_preview(as_floats(result.images), result.adversarial)
        return Outcome(row, preview, files=files)

    def verdict(self, row: Row) -> str:
        wrong, nonfinite, flipped, robust = self.verdicts
        if not row["correct"]:
            return wrong
        if row["nonfinite"]:
            return nonfinite
        return robust if row["flipped_at"] is None else flipped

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
        table = np.array([[row[name] for name in columns] for row in rows], float)
        robust_up_to, flipped_at, correct, *flags = table.T
        robust, flipped = robust_up_to >= self.eps[:, None], flipped_at <= self.eps[:, None]
        norm = self.options["norm"]
        nonfinite, *others = np.array(flags, bool)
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
