"""Evaluating a trained model on a data set that may not fit in memory: clean, and under attack."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.pgd import pgd
from jaxperturb.checks import check_images
from jaxperturb.io.datasets import Dataset
from jaxperturb.io.files import replacing
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import CURVE_PLOT, CURVE_TABLE
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runs.batches import Failure
from jaxperturb.runs.jobs.evaluate import EvaluateJob
from jaxperturb.runs.runner import Observer, Plan, run_job
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.devices import MEGABYTE
from jaxperturb.training.losses import cross_entropy
from jaxperturb.training.settings import Recipe
from jaxperturb.types import Progress

# The keywords of `robustness` for each value of the setting `attack`.
PROTOCOLS: Mapping[str, Mapping[str, Any]] = {
    "auto": {"attack": "auto"},
    "pgd": {"attack": "pgd"},
    "paper": {"attack": "pgd", "steps": 200, "restarts": 10, "step_size": 8 / 255},
}
# The attack takes batches of about this size, as uint8. The runner's own choice depends on the
# machine, and other batches would round differently.
_ATTACK_BATCH_BYTES = 32 * MEGABYTE
# The most validation images that are attacked after each epoch of adversarial training.
_ROBUST_IMAGES = 1000


@dataclass
class _PixelsOnDemand:
    """A data set's images as float32. Only the slice that is asked for is read and converted."""

    data: Dataset

    def __len__(self) -> int:
        return len(self.data.labels)

    def __getitem__(self, rows: slice) -> np.ndarray:
        images = np.asarray(self.data.images[rows])
        return check_images(images, images.shape[1:])

    def one(self, index: int) -> np.ndarray:
        return self[index : index + 1][0]


@jax.jit
def _loss_and_verdict(model: Classifier, chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    pixels, labels, ids = chunk
    logits, head = model.apply(pixels, sample_keys(jax.random.key(0), ids)), model.head()
    return cross_entropy(head, logits, labels), head.agrees(logits, labels)


def score(model: Classifier, data: Dataset) -> tuple[float, float]:
    """Return the model's mean cross-entropy on the data, and its accuracy in percent."""
    count = len(data.labels)
    frozen = model.frozen(long_job=count >= LONG_JOB)
    capacity = model.capacity(data.images.shape[1:])
    rows = _PixelsOnDemand(data), np.asarray(data.labels, np.int32), np.arange(count, dtype="u4")
    losses, is_right = map_chunks(_loss_and_verdict, frozen, rows, capacity)
    return float(losses.mean(dtype=np.float64)), float(100 * is_right.sum() / count)


def robust_accuracy(model: Classifier, data: Dataset, recipe: Recipe) -> float:
    """Return the accuracy in percent under the recipe's PGD, on evenly spaced images."""
    stride = ceil_div(len(data.labels), _ROBUST_IMAGES)
    images, labels, _ = data.take(slice(None, None, stride)).loaded()
    attack = pgd(model, images, labels, eps=recipe.adversarial_eps, steps=recipe.adversarial_steps)
    return float(100 * (1 - np.mean(np.asarray(attack.success))))


@dataclass
class _AttackObserver(Observer):
    """Passes the progress on. An image that fails is an error, since the table would omit it."""

    progress: Progress

    def advanced(self, done: float, total: float) -> None:
        self.progress(done, total)

    def failed(self, item: Input, failure: Failure) -> None:
        raise ValueError(f"Test image {item.id} cannot be attacked: {failure.error}")


def write_robustness_table(
    model: Classifier,
    test: Dataset,
    folder: Path,
    *,
    protocol: str,
    eps: Sequence[float],
    seed: int,
    progress: Progress,
) -> Sequence[str]:
    """Attack the model as `jaxperturb evaluate` does, and put the table and its plot in `folder`.

    The run folder is a temporary one, because a training folder has the authors' files only.

    Returns:
        The run's summary, as lines of text.
    """
    pixels = _PixelsOnDemand(test)
    inputs = [
        Input(
            path=Path("test", str(index)),
            name=str(index),
            id=index,
            label=label,
            pixels=partial(pixels.one, index),
        )
        for index, label in enumerate(test.labels.tolist())
    ]
    job = EvaluateJob(model, seed, eps=eps, **PROTOCOLS[protocol])
    batch_size = max(1, _ATTACK_BATCH_BYTES // prod(test.images.shape[1:]))
    with TemporaryDirectory(prefix="jaxperturb-") as run_folder:
        plan = Plan(out=Path(run_folder), figures=0, save_every=batch_size)
        ending = run_job(job, inputs, plan, _AttackObserver(progress))
        for name in (CURVE_TABLE, CURVE_PLOT):
            with replacing(folder / name) as temporary:
                shutil.copyfile(Path(run_folder, name), temporary)
    return ending.lines or ()
