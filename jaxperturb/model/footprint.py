"""How much memory a model needs, from which the chunk planner works."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxperturb.model.graph import Graph
from jaxperturb.runtime.devices import Footprint

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier

_FLOAT_BYTES = 4


def footprint_of(model: Classifier, image_shape: Sequence[int], copies: int) -> Footprint:
    """Count the bytes of the weights, of one image's activations, and of `copies` of the image."""
    leaves, structure = jax.tree.flatten(model)
    if isinstance(model.function, Graph):
        activations = model.function.value_count(model.weights)
    else:
        weights = tuple(jax.ShapeDtypeStruct(np.shape(w), jax.typeof(w).dtype) for w in leaves)
        activations = _traced_activations(structure, weights, tuple(image_shape))
    counts = sum(map(np.size, leaves)), activations, copies * prod(image_shape)
    return Footprint(*(_FLOAT_BYTES * count for count in counts))


@lru_cache(maxsize=64)
def _traced_activations(
    structure: jax.tree_util.PyTreeDef,
    weights: tuple[jax.ShapeDtypeStruct, ...],
    image_shape: tuple[int, ...],
) -> int:
    """Estimate one image's activations as twice the values that the backward pass keeps of it."""

    def values_kept(count: int) -> int:
        residuals = jax.eval_shape(
            lambda model, x: jax.vjp(lambda x: model.apply(x, jax.random.key(0)), x)[1],
            structure.unflatten(weights),
            jax.ShapeDtypeStruct((count, *image_shape), jnp.float32),
        )
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    return 2 * (values_kept(2) - values_kept(1) + prod(image_shape))
