"""What `jaxperturb attack` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxperturb.attack.apgd import apgd
from jaxperturb.attack.fool import PRESETS, fool
from jaxperturb.attack.norms import LEVELS
from jaxperturb.attack.pgd import pgd
from jaxperturb.attack.search import Attack
from jaxperturb.checks import check_number
from jaxperturb.engine.presets import resolve
from jaxperturb.io.images import fits_png
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.job import (
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    target_text,
)
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import NORM_NAMES, as_typed, rate

ATTACKERS: dict[str, Callable[..., Attack]] = {"pgd": pgd, "apgd": apgd, "fool": fool}
# Early exit needs images in waiting.
QUEUED_WAVES = 16


class AttackJob(Job):
    """Aims at a target, or else away from each input's label or prediction. It works in 8 bits
    wherever they can hold the attack.
    """

    waves = QUEUED_WAVES
    columns = (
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
        method: str,
        seed: int = 0,
        *,
        target: Any = None,
        random_target: bool = False,
        floats: bool = False,
        **given: Any,
    ) -> None:
        super().__init__(model)
        self.function = ATTACKERS[method]
        self.scores = {
            "adversarial_probability": "How sure the model is of what it says after the attack.",
            "probability": "How sure the model is of what it says before the attack.",
            "distance": "The size of the noise, in the attack's norm. Lower is a stronger attack.",
            "steps": "The updates that the attack took. Fewer mean an easier image.",
        }
        targeted = target is not None or random_target
        if target is not None and random_target:
            raise ValueError("Give only one of --target and --random-target.")
        if random_target and self.head.task == "regression":
            raise ValueError("A regression has no classes to draw from. Give --target a value.")
        if method == "fool" and not targeted:
            raise ValueError("--method fool needs --target or --random-target.")
        options = all_settings(self.function, given, ["targeted", "quantize"])
        options |= resolve(PRESETS, **options) if method == "fool" else {}
        check_number("eps", options["eps"])
        self.options = (
            options | {"key": seed} | ({} if method == "fool" else {"targeted": targeted})
        )
        self.settings = {
            "command": "attack",
            "method": method,
            "targeted": targeted,
            "target": target,
            "floats": floats,
            "seed": seed,
            **options,
        }

    def headline(self) -> str:
        settings, aim = self.settings, "untargeted"
        if settings["targeted"]:
            aim = (
                "at random targets"
                if settings["target"] is None
                else f"at target {target_text(settings['target'])}"
            )
        radius = f"eps {as_typed(settings['eps'])} in {NORM_NAMES[settings.get('norm', 'linf')]}"
        return (
            f"Attack by {settings['method']}, {aim}, with {radius} and up to {settings['steps']} "
            "steps."
        )

    def completed(self, row: Row) -> Row:
        is_aimed = row["target"] is not None
        already = (
            row["prediction"] == row["target"] if is_aimed else row["prediction"] != row["label"]
        )
        return {"already": already, **row}

    def _targets(
        self, images: np.ndarray, ids: np.ndarray, labels: np.ndarray | None
    ) -> np.ndarray:
        """The one target, or for each image a random one other than its prediction and label."""
        if (target := self.settings["target"]) is not None:
            return self.check_labels("--target", target, len(images))
        seed, count = self.settings["seed"], self.model.class_count()
        logits, targets = np.asarray(self.model(images, key=seed, ids=ids)), []
        for row, (own, image_id) in enumerate(zip(logits, ids.tolist(), strict=True)):
            others = np.roll(range(count), -self.head.top(own))[1:].tolist() or [0]
            taken = [self.head.predict(own), *([] if labels is None else [labels[row]])]
            free = [i for i in others if not any(self.head.includes(t, i) for t in taken)] or others
            targets.append(
                free[np.random.default_rng([seed, image_id]).integers(1, len(free) + 1) - 1]
            )
        return self.check_labels("targets", targets, len(images))

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, labels = np.array([item.id for item in inputs]), self.labels(inputs)
        classes = self._targets(images, ids, labels) if self.settings["targeted"] else labels

        def attack(wanted: np.ndarray, **more: Any) -> dict[int, Attack]:
            if not len(rows := np.flatnonzero(wanted)):
                return {}
            chosen = take_rows((images, classes), slice(None) if wanted.all() else rows)
            found = self.function(self.model, *chosen, ids=ids[rows], **self.options, **more)
            found = jax.device_get(found)
            return {row: take_rows(found, place) for place, row in enumerate(rows.tolist())}

        below_one_level = 0 < self.options["eps"] * LEVELS < 0.9999
        rounds = fits_png(images) & (not below_one_level and not self.settings["floats"])
        rounded = attack(rounds, quantize=True, progress=progress)
        failed = [row not in rounded or not rounded[row].success for row in range(len(images))]
        exact = attack(np.array(failed), progress=None if rounded else progress)

        def outcome(row: int) -> Outcome:
            as_floats = row not in rounded or (row in exact and bool(exact[row].success))
            found = (exact if as_floats else rounded)[row]
            goal = self.head.predict(found.input_logits) if classes is None else classes[row]
            saved = f"{ADVERSARIAL}/{inputs[row].name}.{'npy' if as_floats else 'png'}"
            return self._outcome(images[row], take_rows(labels, row), goal, found, saved)

        return outcome

    def _outcome(self, image: np.ndarray, label: Any, goal: Any, found: Any, saved: str) -> Outcome:
        head = self.head
        before = self.head.predict(found.input_logits)
        targeted = self.settings["targeted"]
        row = {
            **self.named("prediction", before),
            "probability": head.confidence(found.input_logits, before),
            **self.truth(label, before),
            "target" if targeted else "label": head.cell(goal),
            "success": found.success,
            "already": head.matches(before, goal) == targeted,
            **self.named("adversarial_prediction", found.predictions),
            "adversarial_probability": head.confidence(found.logits, found.predictions),
            "distance": found.distance,
            "steps": found.steps,
            "nonfinite": found.nonfinite,
            "zero_gradient": found.zero_gradient,
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            noise, gain = pictures.amplified(found.adversarial - image)
            panels = {
                f"Original\n{self.describe(found.input_logits)}": image,
                f"Noise\n× {gain:.3g}, around grey": noise,
                f"Result\n{self.describe(found.logits)}": found.adversarial,
            }
            return {"figure": pictures.side_by_side(panels)}

        preview = pictures.attack_preview(image, found.adversarial)
        copies = {"image": image, "adversarial": found.adversarial}
        return Outcome(row, preview, figures, {}, copies, {saved: found.adversarial})

    def verdict(self, row: Row) -> str:
        if row["already"] or row["success"]:
            return self.verdicts[2 if row["already"] else 3]
        return self.verdicts[0 if row["nonfinite"] or row["zero_gradient"] else 1]

    def caption(self, row: Row) -> str:
        before = self.words(row["prediction"], row["probability"])
        after = self.words(row["adversarial_prediction"], row["adversarial_probability"])
        return f"{before} → {after}"

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        counts, correct = Counter[str](), []
        for row in rows:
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
        return Summary(lines, counts)
