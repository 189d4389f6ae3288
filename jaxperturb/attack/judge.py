"""Verdicts in full float32. A stochastic model's is that of the majority of many draws."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.checks import is_traced
from jaxperturb.engine.task import Task, make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.prediction import predict_chunk
from jaxperturb.ops.backend import full_float32
from jaxperturb.ops.noise import sample_keys
from jaxperturb.runtime.chunks import map_chunks, take_rows
from jaxperturb.runtime.compilation import Jitted
from jaxperturb.runtime.devices import Capacity
from jaxperturb.types import AnyArray, Labels, PyTree

# An odd number, so that there is always a majority.
DRAWS = 33
# The key is folded with this for the draws, so that they share no noise with any search.
_JUDGING = 2**32 - 1


class Draws(NamedTuple):
    """What a stochastic model says of each image, over all draws.

    Attributes:
        typical: The logits of the draw whose margin is the median. They give the label exactly if
            most draws do.
        mean: The mean logits.
        agreement: The fraction of the draws that give the label.
    """

    typical: AnyArray
    mean: AnyArray
    agreement: AnyArray


@jax.jit
def draw_chunk(shared: tuple[Classifier, Array], chunk: tuple[Array, Array, Array]) -> Draws:
    """The `Draws` of a chunk of images, ids and labels."""
    (model, key), (images, ids, labels) = shared, chunk
    head = model.head(images.shape[1:])
    keys = sample_keys(jax.random.fold_in(key, np.uint32(_JUDGING)), jnp.arange(DRAWS))
    with full_float32():
        logits = lax.map(lambda one_key: model.apply(images, sample_keys(one_key, ids)), keys)
    margins = jax.vmap(jax.vmap(head.label_margin), (0, None))(logits, labels)
    typical = logits[jnp.argsort(margins, 0)[DRAWS // 2], jnp.arange(len(ids))]
    agrees = jax.vmap(head.agrees, (0, None))(logits, labels)
    return Draws(typical, logits.mean(0), agrees.mean(0, dtype=jnp.float32))


def many_draws(model: Classifier, key: Array, images: PyTree, ids: PyTree, labels: PyTree) -> Draws:
    """Run a stochastic model many times on a batch, on the host or under `jit`."""
    if is_traced(model, key, images, ids, labels):
        return draw_chunk((model, key), (images, ids, labels))
    shared = model.frozen(long_job=len(ids) >= LONG_JOB), key
    return map_chunks(draw_chunk, shared, (images, ids, labels), model.capacity(images.shape[1:]))


class Judge:
    """The program that judges points against the labels of any rows of one batch."""

    def __init__(self, model: Classifier, key: Array, ids: np.ndarray, labels: PyTree) -> None:
        self.function: Jitted = draw_chunk if model.stochastic else predict_chunk
        self.shared = model.frozen(long_job=len(ids) >= LONG_JOB), key
        self._arrays = (ids, labels) if model.stochastic else (ids,)

    def chunk(self, images: AnyArray, rows: np.ndarray) -> tuple:
        """The function's second argument."""
        return images, *take_rows(self._arrays, rows)

    @staticmethod
    def logits_of(verdicts: PyTree) -> PyTree:
        return verdicts.typical if isinstance(verdicts, Draws) else verdicts

    def logits(
        self, images: np.ndarray, rows: np.ndarray, capacity: Capacity, size: int | None = None
    ) -> np.ndarray:
        """Judge images on the host, in chunks of this `size`."""
        arrays = self.chunk(images, rows)
        return self.logits_of(map_chunks(self.function, self.shared, arrays, capacity, size=size))


def judged_logits(
    model: Classifier, key: Array, images: PyTree, ids: PyTree, labels: PyTree
) -> PyTree:
    """The logits that decide whether a batch has these labels, on the host or under `jit`."""
    if model.stochastic:
        return many_draws(model, key, images, ids, labels).typical
    if is_traced(model, key, images, ids):
        return predict_chunk((model, key), (images, ids))
    return np.asarray(model(images, key=key, ids=ids))


def over_many_draws(
    model: Classifier, tasks: Task, key: Array, ids: PyTree, *, has_labels: bool
) -> Task:
    """Redo tasks that one draw of a stochastic model has made. Its prediction is its mean's."""
    if not model.stochastic:
        return tasks
    labels: PyTree = tasks.target
    if not has_labels:
        labels = tasks.head.predict(many_draws(model, key, tasks.image, ids, labels).mean)
    logits = judged_logits(model, key, tasks.image, ids, labels)
    return replace(tasks, target=labels, logits=logits)


def attack_tasks(
    model: Classifier, pixels: np.ndarray, labels: Labels | None, key: Array, ids: np.ndarray
) -> Task:
    """Classify a batch on the host, and return its tasks. `labels` default to the predictions."""
    tasks = make_tasks(model, pixels, labels, key, ids, are_labels=True)
    return over_many_draws(model, tasks, key, ids, has_labels=labels is not None)


def success_rates(
    model: Classifier, key: Array, images: PyTree, ids: PyTree, labels: PyTree, targeted: bool
) -> PyTree:
    """For a stochastic model, the fraction of its draws on which each image succeeds."""
    if not model.stochastic:
        return None
    agreement = many_draws(model, key, images, ids, labels).agreement
    return agreement if targeted else 1 - agreement
