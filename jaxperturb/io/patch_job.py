"""What `jaxperturb patch` computes and saves for each image."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.patch import Patch
from jaxperturb.attack.patch_trial import try_patch
from jaxperturb.batching import Progress, take_rows
from jaxperturb.classes import class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.explain.explanation import target_probability
from jaxperturb.io import pictures
from jaxperturb.io.inputs import Input
from jaxperturb.io.patches import patch_picture, save_patch
from jaxperturb.io.run_folder import ADVERSARIAL, PATCH, save_summary
from jaxperturb.io.runner import BOX_COLUMNS, Job, Outcome


@dataclass
class PatchJob(Job):
    """Tries a patch on every image, placed as `options` say.

    Attributes:
        patch: The universal patch, or a function that trains one for each image of a batch.
        trained_on: The names of the inputs that the universal patch has seen.
    """

    model: Classifier
    settings: Mapping[str, Any]
    options: Mapping[str, Any]
    patch: Patch | Callable[..., Patch]
    trained_on: Collection[str] = ()
    successes: list[bool] = field(default_factory=list)

    columns = (
        "prediction",
        "prediction_name",
        "target",
        "trained_on",
        "success",
        "patched_prediction",
        "patched_prediction_name",
        "target_probability",
        *BOX_COLUMNS,
        "saved",
    )

    def start(self, folder: Path) -> None:
        if isinstance(self.patch, Patch):
            save_patch(self.patch, folder / PATCH)

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Outcome]:
        ids = [item.id for item in inputs]
        is_universal = isinstance(self.patch, Patch)
        patch: Any = (
            self.patch(images, ids=ids, progress=progress) if callable(self.patch) else self.patch
        )
        patch = jax.device_get(patch)
        trial = jax.device_get(try_patch(self.model, images, patch, ids=ids, **self.options))
        before = np.asarray(self.model(images, key=self.options["key"], ids=ids)).argmax(1)

        def outcome(row: int, item: Input) -> Outcome:
            own = (
                patch
                if is_universal
                else Patch(patch.pixels[row], patch.mask, patch.target[row], {})
            )
            return self._outcome(item, images[row], before[row], own, take_rows(trial, row))

        return map(outcome, range(len(inputs)), inputs)

    def _outcome(
        self, item: Input, image: np.ndarray, before: int, patch: Any, trial: Any
    ) -> Outcome:
        names, saved = self.model.class_names, f"{ADVERSARIAL}/{item.name}.png"
        if item.name not in self.trained_on:
            self.successes.append(bool(trial.success))
        row = {
            "prediction": before,
            "prediction_name": class_name(before, names),
            "target": patch.target,
            "trained_on": callable(self.patch) or item.name in self.trained_on,
            "success": trial.success,
            "patched_prediction": trial.predictions,
            "patched_prediction_name": class_name(trial.predictions, names),
            "target_probability": target_probability([trial.logits], [patch.target])[0],
            **dict(zip(BOX_COLUMNS, trial.box, strict=True)),
            "saved": saved,
        }
        panels = {
            f"Original\n{short_name(before, names)}": image,
            f"Patched\n{short_name(trial.predictions, names)}": trial.patched,
        }
        drawn = {"figure": pictures.side_by_side(panels)}
        if callable(self.patch):
            drawn["patch"] = patch_picture(patch)
        return Outcome(row, {}, drawn, {saved: trial.patched})

    def finish(self, folder: Path) -> list[str]:
        count, won = len(self.successes), sum(self.successes)
        save_summary(folder, {"images": count, "successes": won})
        if callable(self.patch):
            return [f"Their own patches succeeded on {won} of {count} image(s)."]
        return [
            f"The patch succeeded on {won} of {count} image(s) that it was not trained on.",
            f"Patch: {folder / PATCH}",
        ]
