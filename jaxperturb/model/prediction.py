"""The logits of a batch on the host, chunk by chunk."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.graph import Graph
from jaxperturb.ops.backend import full_float32
from jaxperturb.ops.noise import sample_keys
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.devices import Capacity, power_of_two_within
from jaxperturb.types import PyTree

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier


@jax.jit
def predict_chunk(shared: tuple[Classifier, Array], chunk: tuple[Array, Array]) -> Array:
    """The logits of a chunk of images and their ids, for `map_chunks`."""
    (model, key), (images, ids) = shared, chunk
    with full_float32():
        return model.apply(images, sample_keys(key, ids))


def without_gradients(capacity: Capacity, form: Classifier) -> Capacity:
    """Return the capacity for a frozen form's forward passes alone, which take larger chunks."""
    if not (isinstance(form.function, Graph) and form.function.stages):
        return capacity
    images = form.function.stages.images
    images = power_of_two_within(min(capacity.most, images), images)
    return capacity._replace(batch=max(capacity.batch, images))


def predict(
    model: Classifier, pixels: np.ndarray, key: Array, ids: np.ndarray, *, large_chunks: bool
) -> PyTree:
    """Classify checked pixels. Without `large_chunks`, an attack's verdicts reuse the program."""
    form = model.frozen(long_job=len(pixels) >= LONG_JOB)
    capacity = model.capacity(pixels.shape[1:])
    if large_chunks:
        capacity = without_gradients(capacity, form)
    return map_chunks(predict_chunk, (form, key), (pixels, ids), capacity)
