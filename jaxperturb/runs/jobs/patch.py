"""What `jaxperturb patch` computes and saves for each image."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxperturb.attack.patch import Patch, patch_sides, train_patch
from jaxperturb.attack.patch_trial import PatchTrial, try_patch
from jaxperturb.checks import as_floats
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.io.images import fits_png
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ADVERSARIAL, PATCH
from jaxperturb.io.patches import load_patch, patch_picture, save_patch, training_checksums
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import read_batch
from jaxperturb.runs.fingerprints import checksum, fingerprint
from jaxperturb.runs.job import (
    BOX_COLUMNS,
    QUICK_WAVES,
    Job,
    Outcome,
    Row,
    Summary,
    accuracy_lines,
    all_settings,
    ids_of,
    target_text,
)
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Labels, Progress
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import rate

# Training holds its images in memory, and the default steps draw only twice this many.
DEFAULT_MOST_TRAINING_IMAGES = 1024


def training_inputs(inputs: Sequence[Input], count: int | None, seed: int) -> list[Input]:
    """Draw the images that a universal patch is trained on."""
    count = count or min(len(inputs) // 2, DEFAULT_MOST_TRAINING_IMAGES)
    if not 0 < count < len(inputs):
        raise ValueError(
            f"A universal patch needs images to train on and others to try it on, and there are "
            f"{len(inputs)}. Give more, a lower `train_images`, or `corner` for one patch an image."
        )
    return [inputs[i] for i in np.random.default_rng(seed).permutation(len(inputs))[:count]]


class PatchJob(Job):
    """Tries a patch on every image: the `saved` one, one trained on `examples`, or else its own.

    `settings` are those of `train_patch`. The ones that `try_patch` has too say how it is placed.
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
        target: Labels | None,
        settings: Settings,
        saved: Path | None = None,
        examples: Sequence[Input] = (),
        is_defended: bool = False,
    ) -> None:
        super().__init__(model)
        self.scores = {
            "target_probability": "Of the target, with the patch on. Higher is a stronger patch."
        }
        options = all_settings(declaration_of(train_patch), self.image_shape, settings)
        placing = {name: options.pop(name) for name in declaration_of(try_patch).settings}
        if saved and options.keys() & settings.keys():
            raise ValueError("`patch` takes a finished patch, so no setting of training applies.")
        self.goal = None if target is None else self.check_labels("`target`", target, 1)
        self.patch: Patch | None = None
        # The images are known by their checksums, so a later trial of the saved patch knows them.
        if saved:
            self.patch = load_patch(saved, None if self.goal is None else self.goal[0])
            self.trained_on = training_checksums(saved)
            options = {}
        else:
            self.trained_on = {checksum(item) for item in examples}
            options["size"] = patch_sides(options["size"], self.image_shape[:2])
        self.examples = examples
        self.placing: Settings = placing | {"key": seed}
        self.options = options | self.placing
        self.waves = QUICK_WAVES if saved or examples else 1
        self.settings = {
            "command": "patch",
            "target": target,
            "patch": fingerprint(*jax.tree.leaves(self.patch)) if self.patch else None,
            "train_images": len(examples),
            "seed": seed,
            **options,
            **placing,
            "defended": is_defended,
        }

    def _train(
        self, images: np.ndarray, patches: int, ids: np.ndarray | None, progress: Progress
    ) -> Patch:
        """Train a batch of one universal patch, or of one patch for each image."""
        assert self.goal is not None
        goals = self.goal.repeat(patches, 0)
        trained = train_patch(self.model, images, goals, ids=ids, progress=progress, **self.options)
        return jax.device_get(trained)

    def _label_of(self, patch: Patch) -> np.ndarray:
        return self.check_labels("target", np.asarray(patch.target)[None], 1)[0]

    def headline(self) -> str:
        settings = self.settings
        against = " against the defence" if settings["defended"] else ""
        if self.patch and settings["patch"]:
            target = self.words(self.head.cell(self._label_of(self.patch)))
            return f"A saved patch for the target {target}, tried{against}."
        where = f"on {len(self.examples):,} image(s)" if self.examples else "for each image"
        size = " × ".join(map(str, settings["size"]))
        return (
            f"A {settings['shape']} patch of {size} pixels for the target "
            f"{target_text(settings['target'])}, trained {where}{against} in "
            f"{settings['steps']} steps."
        )

    def completed(self, row: Row) -> Row:
        return {"already": row["prediction"] == row["target"], **row}

    def prepare(self, earlier: Path | None, progress: Progress) -> None:
        if self.examples and earlier and (earlier / PATCH).exists():
            with suppress(OSError, SyntaxError):  # Pillow's errors for a damaged file
                self.patch = load_patch(earlier / PATCH)
        if self.examples and not self.patch:
            # Files that cannot be read are reported with the others later.
            images = read_batch(self.examples, self.model).images
            if not len(images):
                raise ValueError("None of the images chosen for training could be read.")
            self.patch = self._train(images, 1, None, progress)[0]

    def start(self, folder: Path) -> None:
        if self.patch:
            save_patch(self.patch, folder / PATCH, self.trained_on)

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        ids, labels = ids_of(inputs), self.labels(inputs)
        patch = jax.device_get(self.patch or self._train(images, len(images), ids, progress))
        trial = jax.device_get(try_patch(self.model, images, patch, ids=ids, **self.placing))
        logits = np.asarray(self.model(images, key=self.placing["key"], ids=ids))

        def outcome(row: int) -> Outcome:
            single = patch[row] if patch.is_batch else patch
            return self._outcome(inputs[row], single, *take_rows((labels, logits, trial), row))

        return outcome

    def _outcome(
        self,
        item: Input,
        patch: Patch,
        label: np.ndarray | None,
        logits: np.ndarray,
        trial: PatchTrial,
    ) -> Outcome:
        (is_png,) = fits_png(np.asarray(trial.patched)[None])
        saved = f"{ADVERSARIAL}/{item.name}.{'png' if is_png else 'npy'}"
        before, target = self.head.predict(logits), self._label_of(patch)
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
            drawn = {"figure": pictures.side_by_side(panels.trial_panels(trial, logits))}
            return drawn if self.patch else drawn | {"patch": patch_picture(patch)}

        preview = pictures.small(as_floats(trial.images)), pictures.small(trial.patched)
        return Outcome(row, preview, figures, files={saved: trial.patched})

    def verdict(self, row: Row) -> str:
        failed, not_needed, succeeded = self.verdicts
        if row["already"]:
            return not_needed
        return succeeded if row["success"] else failed

    def caption(self, row: Row) -> str:
        has_target = row["patched_prediction"] == row["target"]
        probability = row["target_probability"] if has_target else None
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
