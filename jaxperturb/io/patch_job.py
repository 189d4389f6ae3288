"""What `jaxperturb patch` computes and saves for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxperturb.attack.patch import Patch, patch_sides, train_patch
from jaxperturb.attack.patch_trial import try_patch
from jaxperturb.batching import Progress, take_rows
from jaxperturb.classes import check_classes, class_name, short_name
from jaxperturb.classifier import Classifier
from jaxperturb.io import pictures
from jaxperturb.io.batches import read_batch
from jaxperturb.io.fingerprints import fingerprint
from jaxperturb.io.images import photograph_shape
from jaxperturb.io.inputs import Input
from jaxperturb.io.job import BOX_COLUMNS, Job, Outcome, Row, Summary, with_defaults
from jaxperturb.io.patches import load_patch, patch_picture, save_patch
from jaxperturb.io.run_folder import ADVERSARIAL, PATCH
from jaxperturb.preprocessing import Fit

# Training holds its images in memory, and the default steps draw only twice this many.
DEFAULT_MOST_TRAINING_IMAGES = 1024


def training_inputs(inputs: Sequence[Input], count: int | None, seed: int) -> list[Input]:
    count = count or min(len(inputs) // 2, DEFAULT_MOST_TRAINING_IMAGES)
    if not 0 < count < len(inputs):
        raise ValueError(
            f"A universal patch needs images to train on and others to try it on, and there are "
            f"{len(inputs)}. Give more, a lower --train-images, or --corner for one patch an image."
        )
    return [inputs[i] for i in np.random.default_rng(seed).permutation(len(inputs))[:count]]


class PatchJob(Job):
    """Tries a patch on every image: the `saved` one, one trained on `examples`, or else its own.

    Args:
        placing, training: Keywords of `try_patch`, and the others of `train_patch`.
    """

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
    verdicts = ("patch failed", "patch succeeded")
    scores = ("target_probability",)
    legend = "Each image, without and with the patch."

    def __init__(
        self,
        model: Classifier,
        seed: int,
        target: int | str | None,
        placing: Row,
        training: Row,
        saved: Path | None = None,
        examples: Sequence[Input] = (),
        fit: Fit | None = None,
    ) -> None:
        self.model, self.examples, self.fit = model, examples, fit
        self.trained_on, self.placing = {item.name for item in examples}, {**placing, "key": seed}
        goal, classes = None, (model.class_count(), model.class_names)
        if target is not None:
            goal = int(check_classes("--target", target, 1, *classes)[0])
        self.patch = load_patch(saved, goal) if saved else None
        training = {} if saved else with_defaults(train_patch, **training)
        if not saved:
            training["size"] = patch_sides(training["size"], photograph_shape(model)[:2])
        self.train: Any = partial(train_patch, model, target=goal, **training, **self.placing)
        self.waves = 8 if saved or examples else 1
        self.settings = {
            "command": "patch",
            "target": target,
            "patch": self.patch and fingerprint(*jax.tree.leaves(self.patch)),
            "train_images": len(examples),
            "seed": seed,
            **training,
            **placing,
        }

    def prepare(self, earlier: Path | None, progress: Progress) -> None:
        if self.examples and earlier and (earlier / PATCH).exists():
            self.patch = load_patch(earlier / PATCH)
        elif self.examples:
            # Files that cannot be read are reported with the others later.
            if not len(images := read_batch(self.examples, self.model, self.fit).images):
                raise ValueError("None of the images chosen for training could be read.")
            self.patch = self.train(images, progress=progress)

    def start(self, folder: Path) -> None:
        if self.patch:
            save_patch(self.patch, folder / PATCH)

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids = [item.id for item in inputs]
        patch: Any = jax.device_get(self.patch or self.train(images, ids=ids, progress=progress))
        trial = jax.device_get(try_patch(self.model, images, patch, ids=ids, **self.placing))
        before = np.asarray(self.model(images, key=self.placing["key"], ids=ids)).argmax(1)

        def outcome(row: int) -> Outcome:
            own = (
                patch if self.patch else Patch(patch.pixels[row], patch.mask, patch.target[row], {})
            )
            return self._outcome(inputs[row], images[row], before[row], own, take_rows(trial, row))

        return outcome

    def _outcome(
        self, item: Input, image: np.ndarray, before: int, patch: Any, trial: Any
    ) -> Outcome:
        names, saved = self.model.class_names, f"{ADVERSARIAL}/{item.name}.png"
        row = {
            "prediction": before,
            "prediction_name": class_name(before, names),
            "target": patch.target,
            "trained_on": not self.patch or item.name in self.trained_on,
            "success": trial.success,
            "patched_prediction": trial.predictions,
            "patched_prediction_name": class_name(trial.predictions, names),
            "target_probability": target_probability([trial.logits], [patch.target])[0],
            **dict(zip(BOX_COLUMNS, trial.box, strict=True)),
            "saved": saved,
        }

        def figures() -> Mapping[str, Image.Image]:
            panels = {
                f"Original\n{short_name(before, names)}": image,
                f"Patched\n{short_name(trial.predictions, names)}": trial.patched,
            }
            drawn = {"figure": pictures.side_by_side(panels)}
            return drawn if self.patch else drawn | {"patch": patch_picture(patch)}

        preview = pictures.small(image), pictures.small(trial.patched)
        return Outcome(row, preview, figures, files={saved: trial.patched})

    def verdict(self, row: Row) -> str:
        return self.verdicts[row["success"]]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        trials = [row["success"] for row in rows if row["name"] not in self.trained_on]
        numbers = {"trials": len(trials), "successes": sum(trials)}
        tally = f"succeeded on {sum(trials)} of {len(trials)} image(s)"
        if not (self.patch or self.examples):
            return Summary([f"Their own patches {tally}."], numbers)
        return Summary([f"The patch {tally} that it was not trained on."], numbers, [PATCH])
