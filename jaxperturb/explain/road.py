"""ROAD (Rong, Leemann, Borisov, Kasneci and Kasneci, ICML 2022): deletion that leaves no trace.

Scattered holes lower a probability wherever they are. So here the removed pixels are filled in from
their neighbours, and only what they showed is gone.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.engine.task import Task
from jaxperturb.engine.variants import Variant, VariantMethod
from jaxperturb.explain.maps import ranks
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import resize
from jaxperturb.ops.harmonic import harmonic_fill
from jaxperturb.ops.noise import normal
from jaxperturb.pytrees import pytree

# The fractions of the pixels that are removed.
FRACTIONS = np.arange(1, 10, dtype=np.float32) / 10
VARIANTS = 2 * len(FRACTIONS)


@pytree
class Road(VariantMethod):
    """Gives the target's value at each fraction: most salient pixels first, and then least first.

    `task.data` is the (h, w) map.
    """

    noise: float = 0.01

    def prepare(self, model: Classifier, task: Task) -> Task:
        height, width, _ = task.image.shape
        return replace(task, data=ranks(resize(task.data, (height, width))))

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        pixel_count = task.data.size
        order = jnp.where(number < len(FRACTIONS), task.data, pixel_count - 1 - task.data)
        removed = jnp.round(jnp.take(FRACTIONS, number % len(FRACTIONS)) * pixel_count)
        hole = order < jnp.minimum(removed, pixel_count - 1)
        noise = self.noise * hole[..., None] * normal(key, task.image.shape)
        return harmonic_fill(task.image, hole) + noise

    def contribution(self, task: Task, variant: Variant) -> Array:
        is_own_place = jnp.arange(VARIANTS) == variant.number
        return jnp.where(is_own_place, task.head.value(variant.logits, task.target), 0)
