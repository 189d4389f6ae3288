"""The optimiser that a recipe names, and its state as a flat dict that a checkpoint can hold."""

from collections.abc import Callable
from inspect import signature
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb.model.entries import Weights
from jaxperturb.training.settings import Optimizer
from jaxperturb.types import PyTree


class Hyperparameters(NamedTuple):
    """The numbers that an optimiser gets from the recipe. They may be traced."""

    lr: float
    momentum: float
    weight_decay: float


def _factory(name: str) -> Callable[..., optax.GradientTransformation]:
    factory = getattr(optax, name, None)
    is_optimizer = callable(factory) and "learning_rate" in signature(factory).parameters
    if factory is None or not is_optimizer:
        raise ValueError(f"`optimizer` is one of optax's, such as sgd or adamw, not {name!r}.")
    return factory


def make_optimizer(choice: Optimizer, numbers: Hyperparameters) -> optax.GradientTransformation:
    """Build the optimiser. See `Recipe.optimizer`."""
    if isinstance(choice, optax.GradientTransformation):
        return choice
    if callable(choice):
        return choice(numbers.lr)
    factory = _factory(choice)
    if "weight_decay" in signature(factory).parameters:
        return factory(learning_rate=numbers.lr, weight_decay=numbers.weight_decay)
    options = {"momentum": numbers.momentum} if choice == "sgd" else {}
    # As in PyTorch, the decay is added to the gradient.
    decay = optax.add_decayed_weights(numbers.weight_decay)
    return optax.chain(decay, factory(learning_rate=numbers.lr, **options))


def _is_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def flatten_state(choice: Optimizer, state: PyTree) -> Weights:
    """Name each array of an optimiser's state. SGD's are its momentum buffers, as in PyTorch."""
    if choice == "sgd":
        return optax.tree.get(state, "trace")
    return {
        jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def restore_state(choice: Optimizer, new_state: PyTree, flat: Weights) -> PyTree:
    """Undo `flatten_state`. `new_state`, from the optimiser's `init`, gives the structure."""
    if choice == "sgd":
        return optax.tree.set(new_state, trace=flat)

    def restore(path: tuple, leaf: Array) -> object:
        stored = jnp.asarray(flat[jax.tree_util.keystr(path)])
        return jax.random.wrap_key_data(stored) if _is_key(leaf) else stored

    return jax.tree.map_with_path(restore, new_state)


def check_same_optimizer(stored: Weights, new: Weights) -> None:
    """Refuse to resume from the state of another optimiser than the one that made `new`."""
    if jax.tree.map(np.shape, dict(stored)) != jax.tree.map(np.shape, dict(new)):
        raise ValueError(
            "The training so far had another `optimizer`. Resume with that one, or start a new "
            "training from its model."
        )
