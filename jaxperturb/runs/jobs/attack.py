"""What `jaxperturb attack` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.attack.judge import attack_tasks
from jaxperturb.attack.norms import LEVELS
from jaxperturb.attack.result import Attack, succeeds
from jaxperturb.checks import as_floats, check_key, check_number
from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.io.images import fits_png
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.runs.job import (
    QUEUED_WAVES,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    ids_of,
    target_text,
)
from jaxperturb.runs.jobs.format_1_changes import attack_changed
from jaxperturb.runs.jobs.judges import Judges
from jaxperturb.runs.method_record import method_record
from jaxperturb.runtime.chunks import part_of, take_rows
from jaxperturb.types import Labels, Progress
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import NORM_NAMES, as_typed, rate

# A radius of fewer 8-bit levels than this leaves no room to round in. It allows for rounding.
_ONE_LEVEL = 0.9999
_SET_BY_JOB = ("targeted", "quantize")


def check_aim(method: Declaration, has_target: bool, keywords: str = "`target`") -> None:
    """Refuse a target for an attack that cannot aim, and the lack of one for one that must."""
    if method.always_targeted and not has_target:
        raise ValueError(f"{method.name} needs {keywords}.")
    if has_target and not (method.always_targeted or method.accepts("targeted")):
        raise ValueError(f"{method.name} cannot aim at a target, as it has no keyword targeted.")


class AttackJob(Job):
    """Aims at a target, or else away from each input's label or prediction.

    An attack that has a `quantize` setting works in 8 bits wherever they can hold its examples.
    """

    waves = QUEUED_WAVES
    columns: Sequence[str] = (
        "prediction",
        "prediction_name",
        "probability",
        "label",
        "target",
        "success",
        "adversarial_prediction",
        "adversarial_prediction_name",
        "adversarial_probability",
        "distance",
        "steps",
        "nonfinite",
        "zero_gradient",
        "saved",
        "correct",
        "already",
    )
    verdicts = ("failed on a bad gradient", "attack failed", "no attack needed", "attack succeeded")
    legend = "Each attacked image, and its noise, amplified."

    def __init__(
        self,
        model: Classifier,
        method: Callable[..., object],
        seed: int = 0,
        settings: Settings | None = None,
        *,
        target: Labels | None = None,
        random_target: bool = False,
        floats: bool = False,
        judges: Mapping[str, Classifier] | None = None,
    ) -> None:
        super().__init__(model)
        self.judges = Judges(model, judges or {})
        rates = ["success_rate"] if model.stochastic else []
        self.columns = (*self.columns, *rates, *self.judges.columns)
        self.method = declaration_of(method)
        self.scores = {
            "adversarial_probability": "How sure the model is of what it says after the attack.",
            "probability": "How sure the model is of what it says before the attack.",
            "distance": "The size of the noise, in the attack's norm. Lower is a stronger attack.",
            "steps": "The updates that the attack took. Fewer mean an easier image.",
        }
        targeted = target is not None or random_target
        self._check_aim(target, random_target)
        options = all_settings(self.method, self.image_shape, settings or {}, _SET_BY_JOB)
        floats = floats or "quantize" not in self.method.settings
        self.settings = {
            "command": "attack",
            "method": self.method.name,
            "targeted": targeted,
            "target": target,
            "floats": floats,
            "seed": seed,
            **method_record(self.method, options),
            **self.judges.settings(),
        }
        self.options = options | {"key": seed}
        if "targeted" in self.method.settings or (targeted and not self.method.always_targeted):
            self.options["targeted"] = targeted
        eps = options.get("eps")
        is_below_one_level = eps is not None and 0 < check_number("eps", eps) * LEVELS < _ONE_LEVEL
        self.rounds = not floats and not is_below_one_level

    def _check_aim(self, target: Labels | None, random_target: bool) -> None:
        if target is not None and random_target:
            raise ValueError("Give only one of `target` and `random_target`.")
        if random_target and self.head.task == "regression":
            raise ValueError("A regression has no classes to draw from. Give `target` a value.")
        check_aim(self.method, target is not None or random_target, "`target` or `random_target`")

    def headline(self) -> str:
        settings = self.settings
        if not settings["targeted"]:
            aim = "untargeted"
        elif settings["target"] is None:
            aim = "at random targets"
        else:
            aim = f"at target {target_text(settings['target'])}"
        limits = []
        if settings.get("eps") is not None:
            norm = settings.get("norm", "linf")
            limits.append(f"eps {as_typed(settings['eps'])} in {NORM_NAMES.get(norm, norm)}")
        if settings.get("steps") is not None:
            limits.append(f"up to {settings['steps']} steps")
        title = f"Attack by {self.method.name}, {aim}"
        return f"{title}, with {' and '.join(limits)}." if limits else f"{title}."

    def changed_since_format_1(self) -> str | None:
        return attack_changed(self.model)

    def completed(self, row: Row) -> Row:
        if row["target"] is None:
            return {"already": row["prediction"] != row["label"], **row}
        return {"already": row["prediction"] == row["target"], **row}

    def _random_targets(
        self, images: np.ndarray, ids: np.ndarray, labels: np.ndarray | None
    ) -> np.ndarray:
        """For each image, a random class that is neither its prediction nor its label."""
        seed, class_count = self.settings["seed"], self.model.class_count()
        batch_logits, targets = np.asarray(self.model(images, key=seed, ids=ids)), []
        for row, (logits, image_id) in enumerate(zip(batch_logits, ids.tolist(), strict=True)):
            others = np.roll(range(class_count), -self.head.top(logits))[1:].tolist() or [0]
            taken = [self.head.predict(logits)]
            if labels is not None:
                taken.append(labels[row])
            free = [c for c in others if not any(self.head.includes(t, c) for t in taken)] or others
            draw = np.random.default_rng([seed, image_id]).integers(1, len(free) + 1)
            targets.append(free[draw - 1])
        return self.check_labels("targets", targets, len(images))

    def _goals(
        self, images: np.ndarray, ids: np.ndarray, labels: np.ndarray | None
    ) -> np.ndarray | None:
        """The labels to reach, or untargeted, to leave."""
        if self.settings["target"] is not None:
            return self.check_labels("`target`", self.settings["target"], len(images))
        if self.settings["targeted"]:
            return self._random_targets(images, ids, labels)
        if labels is not None or (self.method.is_built_in and not self.model.stochastic):
            return labels  # without any, it takes the predictions from a pass that it makes anyway
        key = check_key(self.settings["seed"])
        return np.asarray(
            attack_tasks(self.model, pixels_for(self.model, images), None, key, ids).target
        )

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, labels = ids_of(inputs), self.labels(inputs)
        goals = self._goals(images, ids, labels)

        def attack(wanted: np.ndarray, **keywords: object) -> dict[int, Attack]:
            """The result of each wanted image, by its row."""
            rows = np.flatnonzero(wanted)
            if not len(rows):
                return {}
            pixels, classes = take_rows((images, goals), slice(None) if wanted.all() else rows)
            returned = self.method.call(
                self.model, pixels, classes, ids=ids[rows], **self.options, **keywords
            )
            result = replace(self.method.check_result(returned, Attack, len(rows)), images=pixels)
            return dict(zip(rows.tolist(), result, strict=True))

        rounded = attack(fits_png(images) & self.rounds, quantize=True, progress=progress)
        failed = [row not in rounded or not rounded[row].success for row in range(len(images))]
        exact = attack(np.array(failed), progress=part_of(None if rounded else progress, 0, 1, 1))

        def needs_floats(row: int) -> bool:
            return row not in rounded or (row in exact and bool(exact[row].success))

        results = [(exact if needs_floats(row) else rounded)[row] for row in range(len(images))]
        if goals is None:
            aims = self.head.predict(np.stack([result.input_logits for result in results]))
        else:
            aims = goals
        examples, targeted = [result.adversarial for result in results], self.settings["targeted"]
        verdicts = self.judges(images, examples, aims, targeted, key=self.settings["seed"], ids=ids)

        def outcome(row: int) -> Outcome:
            saved = f"{ADVERSARIAL}/{inputs[row].name}.{'npy' if needs_floats(row) else 'png'}"
            own = self._outcome(results[row], take_rows(labels, row), aims[row], saved)
            return own._replace(row={**own.row, **self.judges.cells(verdicts, row)})

        return outcome

    def _outcome(
        self, result: Attack, label: np.ndarray | None, goal: np.ndarray, saved: str
    ) -> Outcome:
        head, targeted = self.head, self.settings["targeted"]
        image, before = as_floats(result.images), head.predict(np.asarray(result.input_logits))
        row = {
            **self.named("prediction", before),
            "probability": head.confidence(result.input_logits, before),
            **self.truth(label, before),
            "target" if targeted else "label": head.cell(goal),
            # Judged here, since a user's attack may have judged by another goal.
            "success": succeeds(head, np.asarray(result.logits), goal, targeted),
            "already": head.matches(before, goal) == targeted,
            **self.named("adversarial_prediction", result.predictions),
            "adversarial_probability": head.confidence(result.logits, result.predictions),
            "distance": result.distance,
            "steps": result.steps,
            "nonfinite": result.nonfinite,
            "zero_gradient": result.zero_gradient,
            "saved": saved,
        }
        if result.success_rate is not None:
            row["success_rate"] = result.success_rate

        def figures() -> Mapping[str, Image.Image]:
            return {"figure": pictures.side_by_side(panels.attack_panels(result))}

        preview = pictures.attack_preview(image, result.adversarial)
        copies = {"image": image, "adversarial": result.adversarial}
        return Outcome(row, preview, figures, {}, copies, {saved: result.adversarial})

    def verdict(self, row: Row) -> str:
        bad_gradient, failed, not_needed, succeeded = self.verdicts
        if row["already"]:
            return not_needed
        if row["success"]:
            return succeeded
        return bad_gradient if row["nonfinite"] or row["zero_gradient"] else failed

    def caption(self, row: Row) -> str:
        before = self.words(row["prediction"], row["probability"])
        after = self.words(row["adversarial_prediction"], row["adversarial_probability"])
        return f"{before} → {after}"

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        counts, correct, distances = Counter[str](), [], []
        for row in rows:
            counts.update(self.judges.count(row))
            if not row["already"]:
                distances.append(row["distance"] if row["success"] else np.inf)
            correct.append(row["correct"])
            counts.update(
                attacked=int(not row["already"]),
                successes=int(row["success"] and not row["already"]),
                already=int(row["already"]),
                saved_as_floats=int(row["saved"].endswith(".npy")),
                bad_gradients=int(self.verdict(row) == self.verdicts[0]),
            )
        whole, state = "images", "were wrong already"
        if self.settings["targeted"]:
            whole, state = "images that did not have their target", "had their target already"
        elif counts["already"] or any(correct):
            whole = "images that the model had right"
        lines = [f"The attack succeeded on {rate(counts['successes'], counts['attacked'], whole)}."]
        if counts["already"]:
            lines.append(f"{counts['already']:,} other image(s) {state}, and are not counted.")
        if distances and "eps" not in self.method.settings and "norm" in self.method.settings:
            norm = NORM_NAMES.get(self.options["norm"], self.options["norm"])
            lines.append(f"Their median distance in {norm} is {np.median(distances):.4g}.")
        lines += accuracy_lines(correct)
        if counts["saved_as_floats"] and not self.settings["floats"]:
            lines.append(
                f"8 bits could not hold the attack on {counts['saved_as_floats']} image(s), so "
                "those are saved as floats, in .npy files."
            )
        if counts["bad_gradients"]:
            lines.append(
                f"Warning: on {counts['bad_gradients']} image(s) it failed with gradients that "
                "were zero or not finite, which does not show that they are robust."
            )
        return Summary(lines, counts, (), self.judges.table(counts))
