"""What `jaxperturb patch` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxperturb.attack.patch import Patch, patch_sides, train_patch
from jaxperturb.attack.patch_trial import try_patch
from jaxperturb.io.images import fits_png, input_shape_of
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL, PATCH
from jaxperturb.io.patches import load_patch, patch_picture, save_patch, training_images
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import read_batch
from jaxperturb.runs.fingerprints import checksum, fingerprint
from jaxperturb.runs.job import (
    BOX_COLUMNS,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    target_text,
    with_defaults,
)
from jaxperturb.runs.jobs.defend import defence_changed
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import pictures
from jaxperturb.viz.wording import rate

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
        "label",
        "correct",
        "already",
    )
    verdicts = ("patch failed", "had the target already", "patch succeeded")
    legend = "Each image, without and with the patch."

    def __init__(
        self,
        model: Classifier,
        seed: int,
        target: Any,
        placing: Row,
        training: Row,
        saved: Path | None = None,
        examples: Sequence[Input] = (),
        is_defended: bool = False,
    ) -> None:
        super().__init__(model)
        self.examples, self.placing = examples, {**placing, "key": seed}
        self.scores = {
            "target_probability": "Of the target, with the patch on. Higher is a stronger patch."
        }
        self.patch = load_patch(saved, self._index_or_values(target)) if saved else None
        # By their checksums, so that a later trial of the saved patch knows them too.
        self.trained_on = training_images(saved) if saved else {checksum(item) for item in examples}
        training = {} if saved else with_defaults(train_patch, **training)
        if not saved:
            training["size"] = patch_sides(training["size"], input_shape_of(model)[:2])
            self.goal = self.check_labels("--target", target, 1)
        self.train: Any = partial(train_patch, model, **training, **self.placing)
        self.waves = 8 if saved or examples else 1
        self.settings = {
            "command": "patch",
            "target": target,
            "patch": self.patch and fingerprint(*jax.tree.leaves(self.patch)),
            "train_images": len(examples),
            "seed": seed,
            **training,
            **placing,
            "defended": is_defended,
        }

    def _index_or_values(self, target: Any) -> Any:
        return None if target is None else self.check_labels("--target", target, 1)[0]

    @staticmethod
    def _only(patches: Any, row: int = 0) -> Patch:
        patches = jax.device_get(patches)
        return Patch(patches.pixels[row], patches.mask, patches.target[row], {})

    def headline(self) -> str:
        settings, against = self.settings, " against the defence" * self.settings["defended"]
        if self.patch and settings["patch"]:
            target = self.head.cell(
                self.check_labels("target", np.asarray(self.patch.target)[None], 1)[0]
            )
            return f"A saved patch for the target {self.words(target)}, tried{against}."
        where = f"on {len(self.examples):,} image(s)" if self.examples else "for each image"
        patch = f"A {settings['shape']} patch of {' × '.join(map(str, settings['size']))} pixels"
        return (
            f"{patch} for the target {target_text(settings['target'])}, "
            f"trained {where}{against} in "
            f"{settings['steps']} steps."
        )

    def changed_since_format_1(self) -> str | None:
        return defence_changed(self.model) if self.settings["defended"] else None

    def completed(self, row: Row) -> Row:
        return {"already": row["prediction"] == row["target"], **row}

    def prepare(self, earlier: Path | None, progress: Progress) -> None:
        if self.examples and earlier and (earlier / PATCH).exists():
            with suppress(OSError, SyntaxError):  # Pillow's errors for a damaged file
                self.patch = load_patch(earlier / PATCH)
        if self.examples and not self.patch:
            # Files that cannot be read are reported with the others later.
            if not len(images := read_batch(self.examples, self.model).images):
                raise ValueError("None of the images chosen for training could be read.")
            self.patch = self._only(self.train(images, self.goal, progress=progress))

    def start(self, folder: Path) -> None:
        if self.patch:
            save_patch(self.patch, folder / PATCH, self.trained_on)

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids = [item.id for item in inputs]
        patch: Any = self.patch
        if not patch:
            goals = self.goal.repeat(len(images), 0)
            patch = self.train(images, goals, ids=ids, progress=progress)
        patch = jax.device_get(patch)
        trial = jax.device_get(try_patch(self.model, images, patch, ids=ids, **self.placing))
        before = np.asarray(self.model(images, key=self.placing["key"], ids=ids))
        labels = self.labels(inputs)

        def outcome(row: int) -> Outcome:
            own = patch if self.patch else self._only(patch, row)
            return self._outcome(inputs[row], own, *take_rows((images, labels, before, trial), row))

        return outcome

    def _outcome(
        self, item: Input, patch: Any, image: np.ndarray, label: Any, logits: Any, trial: Any
    ) -> Outcome:
        saved = f"{ADVERSARIAL}/{item.name}.{'png' if fits_png(trial.patched[None])[0] else 'npy'}"
        before = self.head.predict(logits)
        target = self.check_labels("target", patch.target[None], 1)[0]
        row = {
            **self.named("prediction", before),
            "target": self.head.cell(target),
            "trained_on": not self.patch or checksum(item) in self.trained_on,
            "success": trial.success,
            **self.named("patched_prediction", trial.predictions),
            "target_probability": self.head.confidence(trial.logits, target),
            **dict(zip(BOX_COLUMNS, trial.box, strict=True)),
            "saved": saved,
            **self.truth(label, before),
            "already": self.head.matches(before, target),
        }

        def figures() -> Mapping[str, Image.Image]:
            panels = {
                f"Original\n{self.describe(logits)}": image,
                f"Patched\n{self.describe(trial.logits)}": trial.patched,
            }
            drawn = {"figure": pictures.side_by_side(panels)}
            return drawn if self.patch else drawn | {"patch": patch_picture(patch)}

        preview = pictures.small(image), pictures.small(trial.patched)
        return Outcome(row, preview, figures, files={saved: trial.patched})

    def verdict(self, row: Row) -> str:
        if row["already"]:
            return self.verdicts[1]
        return self.verdicts[2 if row["success"] else 0]

    def caption(self, row: Row) -> str:
        probability = (
            row["target_probability"] if row["patched_prediction"] == row["target"] else None
        )
        after = self.words(row["patched_prediction"], probability)
        return f"{self.words(row['prediction'])} → {after}"

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        has_one_patch = bool(self.settings["patch"] or self.examples)
        counts, correct = Counter(trials=0, successes=0, already=0, trained_on=0), []
        for row in rows:
            correct.append(row["correct"])
            if has_one_patch and row["trained_on"]:
                counts["trained_on"] += 1
            elif row["already"]:
                counts["already"] += 1
            else:
                counts.update(trials=1, successes=int(row["success"]))
        subject = "The patch" if has_one_patch else "Their own patches"
        whole = "unseen images" if self.trained_on else "images"
        tally = rate(counts["successes"], counts["trials"], f"{whole} that did not have the target")
        lines = [f"{subject} succeeded on {tally}."]
        left_out = {
            "had the target already": counts["already"],
            "were trained on": counts["trained_on"],
        }
        lines += [
            f"{n:,} other image(s) {why}, and are not counted." for why, n in left_out.items() if n
        ]
        return Summary([*lines, *accuracy_lines(correct)], counts, [PATCH] if has_one_patch else [])
