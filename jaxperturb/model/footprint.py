"""How much memory a model needs, from which the chunk planner works."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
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
        activations = model.function.activation_count(model.weights)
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
    """Estimate one image's activations as twice the values that the backward pass keeps of it.

    A model without a gradient, such as a callback, is measured by its forward pass instead.
    """

    def forward(model: Classifier, x: jax.Array) -> jax.Array:
        return model.apply(x, jax.random.key(0))

    def arguments(count: int) -> tuple[Classifier, jax.ShapeDtypeStruct]:
        images = jax.ShapeDtypeStruct((count, *image_shape), jnp.float32)
        return structure.unflatten(weights), images

    def values_kept(count: int) -> int:
        residuals = jax.eval_shape(
            lambda model, x: jax.vjp(partial(forward, model), x)[1], *arguments(count)
        )
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    def values_computed(count: int) -> int:
        equations = jax.make_jaxpr(forward)(*arguments(count)).eqns
        return sum(value.aval.size for equation in equations for value in equation.outvars)

    try:
        return 2 * (values_kept(2) - values_kept(1) + prod(image_shape))
    except (ValueError, NotImplementedError):  # what JAX raises for an operation without a JVP
        return values_computed(2) - values_computed(1) + prod(image_shape)
