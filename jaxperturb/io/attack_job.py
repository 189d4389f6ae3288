"""What `jaxperturb attack` computes and saves for each image."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.apgd import apgd
from jaxperturb.attack.fool import fool
from jaxperturb.attack.norms import LEVELS
from jaxperturb.attack.pgd import pgd
from jaxperturb.attack.search import Attack
from jaxperturb.batching import Progress, take_rows
from jaxperturb.checks import is_8_bit
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.explain.explanation import target_probability
from jaxperturb.io import pictures
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import ADVERSARIAL
from jaxperturb.io.runner import Job, Outcome

ATTACKERS: dict[str, Callable[..., Attack]] = {"pgd": pgd, "apgd": apgd, "fool": fool}
# Early exit needs images in waiting, so an attack takes this many times the usual batch.
QUEUED_BATCHES = 16


@dataclass
class AttackJob(Job):
    """Runs `settings["method"]` with `options`, in 8 bits wherever they can hold the attack.

    Attributes:
        classes: From the clean predictions and the inputs to the labels, or to the targets.
    """

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    classes: Callable[[np.ndarray, Sequence[Input]], np.ndarray]
    successes: int = 0
    floats: int = 0
    unsound: int = 0

    batches = QUEUED_BATCHES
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

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        ids = np.array([item.id for item in inputs])
        logits = np.asarray(self.model(images, key=self.options["key"], ids=ids))
        classes = self.classes(logits.argmax(1), inputs)

        def attack(wanted: np.ndarray, **more: Any) -> dict[int, Attack]:
            if not len(rows := np.flatnonzero(wanted)):
                return {}
            function = ATTACKERS[self.settings["method"]]
            found = function(
                self.model, images[rows], classes[rows], ids=ids[rows], **self.options, **more
            )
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
            return self._outcome(
                inputs[row], images[row], logits[row], classes[row], found, as_floats
            )

        return map(outcome, range(len(inputs)))

    def _outcome(
        self,
        item: Input,
        image: np.ndarray,
        logits: np.ndarray,
        goal: int,
        found: Any,
        as_floats: bool,
    ) -> Outcome:
        self.successes += bool(found.success)
        self.floats += as_floats
        self.unsound += bool(not found.success and (found.nonfinite or found.zero_gradient))
        names, before, after = self.model.class_names, int(logits.argmax()), found.predictions
        sure, surer = target_probability([logits, found.logits], [before, after])
        saved = f"{ADVERSARIAL}/{item.name}.{'npy' if as_floats else 'png'}"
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
        noise, gain = pictures.amplified(found.adversarial - image)
        figure = pictures.side_by_side(
            {
                f"Original\n{short_name(before, names)}: {sure:.1%}": image,
                f"Noise\n× {gain:.3g}, around grey": noise,
                f"Result\n{short_name(after, names)}: {surer:.1%}": found.adversarial,
            }
        )
        arrays = {"image": image, "adversarial": found.adversarial}
        return Outcome(row, arrays, {"figure": figure}, {saved: found.adversarial})

    def finish(self, folder: Path) -> list[str]:
        lines = [f"The attack succeeded on {self.successes} image(s)."]
        if self.floats and not self.settings["floats"]:
            lines.append(
                f"8 bits could not hold the attack on {self.floats} image(s), so those are saved "
                "as floats, in .npy files."
            )
        if self.unsound:
            lines.append(
                f"Warning: on {self.unsound} image(s) it failed with gradients that were zero or "
                "not finite, which does not show that they are robust."
            )
        return lines
