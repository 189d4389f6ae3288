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
from jaxperturb.batching import Progress, take_rows
from jaxperturb.checks import check_number, is_8_bit
from jaxperturb.classes import check_classes, class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.io import pictures
from jaxperturb.io.inputs import NO_LABEL, Input
from jaxperturb.io.job import Job, Outcome, Row, Summary, all_settings
from jaxperturb.io.run_folder import ADVERSARIAL
from jaxperturb.presets import resolve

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
    )
    verdicts = ("failed on a bad gradient", "attack failed", "attack succeeded")
    scores = ("adversarial_probability", "probability", "distance", "steps")
    legend = "Each attacked image, and its noise, amplified."

    def __init__(
        self,
        model: Classifier,
        method: str,
        seed: int = 0,
        *,
        target: int | str | None = None,
        random_target: bool = False,
        floats: bool = False,
        **given: Any,
    ) -> None:
        self.model, self.function = model, ATTACKERS[method]
        targeted = target is not None or random_target
        if target is not None and random_target:
            raise ValueError("Give only one of --target and --random-target.")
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

    def _classes(self, images: np.ndarray, inputs: Sequence[Input]) -> np.ndarray | None:
        """None stands for the predictions, which the attack finds by itself."""
        model, seed, count = self.model, self.settings["seed"], self.model.class_count()
        if not self.settings["targeted"]:
            return None if inputs[0].label == NO_LABEL else np.array([i.label for i in inputs])
        if inputs[0].label != NO_LABEL:
            raise ValueError("Give only one of --target, --random-target and --labels.")
        if (target := self.settings["target"]) is not None:
            return check_classes("--target", target, len(inputs), count, model.class_names)
        offsets = [np.random.default_rng([seed, item.id]).integers(1, count) for item in inputs]
        logits = model(images, key=seed, ids=[item.id for item in inputs])
        return (np.asarray(logits).argmax(1) + offsets) % count

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, classes = np.array([item.id for item in inputs]), self._classes(images, inputs)

        def attack(wanted: np.ndarray, **more: Any) -> dict[int, Attack]:
            if not len(rows := np.flatnonzero(wanted)):
                return {}
            chosen = take_rows((images, classes), slice(None) if wanted.all() else rows)
            found = self.function(self.model, *chosen, ids=ids[rows], **self.options, **more)
            found = jax.device_get(found)
            return {row: take_rows(found, place) for place, row in enumerate(rows.tolist())}

        below_one_level = 0 < self.options["eps"] * LEVELS < 0.9999
        rounds = is_8_bit(images) & (not below_one_level and not self.settings["floats"])
        rounded = attack(rounds, quantize=True, progress=progress)
        failed = [row not in rounded or not rounded[row].success for row in range(len(images))]
        exact = attack(np.array(failed), progress=None if rounded else progress)

        def outcome(row: int) -> Outcome:
            as_floats = row not in rounded or (row in exact and bool(exact[row].success))
            found = (exact if as_floats else rounded)[row]
            goal = found.input_logits.argmax() if classes is None else classes[row]
            saved = f"{ADVERSARIAL}/{inputs[row].name}.{'npy' if as_floats else 'png'}"
            return self._outcome(images[row], goal, found, saved)

        return outcome

    def _outcome(self, image: np.ndarray, goal: Any, found: Any, saved: str) -> Outcome:
        names, before, after = (
            self.model.class_names,
            found.input_logits.argmax(),
            found.predictions,
        )
        sure, surer = target_probability([found.input_logits, found.logits], [before, after])
        row = {
            "prediction": before,
            "prediction_name": class_name(before, names),
            "probability": sure,
            "target" if self.settings["targeted"] else "label": goal,
            "success": found.success,
            "adversarial_prediction": after,
            "adversarial_prediction_name": class_name(after, names),
            "adversarial_probability": surer,
            "distance": found.distance,
            "steps": found.steps,
            "nonfinite": found.nonfinite,
            "zero_gradient": found.zero_gradient,
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            noise, gain = pictures.amplified(found.adversarial - image)
            panels = {
                f"Original\n{short_name(before, names)}: {sure:.1%}": image,
                f"Noise\n× {gain:.3g}, around grey": noise,
                f"Result\n{short_name(after, names)}: {surer:.1%}": found.adversarial,
            }
            return {"figure": pictures.side_by_side(panels)}

        preview = pictures.attack_preview(image, found.adversarial)
        copies = {"image": image, "adversarial": found.adversarial}
        return Outcome(row, preview, figures, {}, copies, {saved: found.adversarial})

    def verdict(self, row: Row) -> str:
        return self.verdicts[
            2 if row["success"] else not (row["nonfinite"] or row["zero_gradient"])
        ]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        counts = Counter[str]()
        for row in rows:
            counts.update(
                successes=int(row["success"]),
                saved_as_floats=int(row["saved"].endswith(".npy")),
                bad_gradients=int(self.verdict(row) == self.verdicts[0]),
            )
        lines = [f"The attack succeeded on {counts['successes']} image(s)."]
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
