"""The compiled parts of the loop. Each takes a chunk of images, and every count is traced."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.classifier import Classifier
from jaxperturb.engine.method import Method, State, Task, Terms, sample_keys

# The most steps in one call, and so the rows of history that a call holds.
BLOCK = 128

# An image's key is folded with one of these first, which keeps its uses independent.
_START, _NOISE, _MODEL = range(3)


class Span(NamedTuple):
    """Which steps to take, and which of each step's `samples` noise samples to measure."""

    first_step: int
    steps: int
    first_sample: int
    end_sample: int
    samples: int


def _stream(key: Array, ids: Array, use: int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(sample_keys(key, ids), use)


@jax.jit
def begin(model: Classifier, method: Method, tasks: Task, key: Array, ids: Array) -> State:
    return jax.vmap(partial(method.begin, model))(tasks, _stream(key, ids, _START))


@jax.jit
def update(method: Method, states: State, parts: list[tuple[Any, Terms]]) -> tuple[State, Terms]:
    """One update, from what several calls measured on their shares of the samples."""
    return jax.vmap(method.update)(states, *jax.tree.map(lambda *shares: sum(shares), *parts))


@jax.jit
def finish(method: Method, states: State) -> Any:
    return jax.vmap(method.finish)(states.params, states.task)


@partial(jax.jit, static_argnames="group")
def advance(
    model: Classifier,
    method: Method,
    states: State,
    key: Array,
    ids: Array,
    span: Span,
    *,
    group: int,
) -> tuple[State, Terms, tuple[Any, Terms]]:
    """Take steps, with `group` samples of each image in the network at a time.

    Returns the states, (BLOCK, images) rows of history, and what the last step measured.
    """
    noise_keys, model_keys = _stream(key, ids, _NOISE), _stream(key, ids, _MODEL)
    draw = jax.vmap(jax.vmap(method.sample, (None, 0)))

    loss_terms = jax.eval_shape(jax.vmap(method.loss), states.task.logits, states.task)[1]
    nothing = (
        jax.tree.map(jnp.zeros_like, states.params),
        {name: jnp.zeros(len(ids)) for name in [*loss_terms, "loss"]},
    )

    def take_step(index: Array, carry: Any) -> Any:
        params, optimizer_state, history, _ = carry
        current = State(states.task, params, optimizer_state)

        def add_group(number: Array, totals: Any) -> Any:
            samples = span.first_sample + number * group + jnp.arange(group)
            keys_of = jax.vmap(
                lambda k: sample_keys(jax.random.fold_in(k, span.first_step + index), samples)
            )
            noise = draw(states.task, keys_of(noise_keys))
            weights = jnp.where(samples < span.end_sample, 1 / jnp.float32(span.samples), 0)
            measured = method.measure(model, current, noise, keys_of(model_keys), weights)
            return jax.tree.map(jnp.add, totals, measured)

        groups = -((span.first_sample - span.end_sample) // group)
        measured = lax.fori_loop(0, groups, add_group, nothing)
        moved, terms = update(method, current, [measured])
        history = jax.tree.map(lambda rows, row: rows.at[index].set(row), history, terms)
        return moved.params, moved.optimizer_state, history, measured

    terms = jax.eval_shape(update, method, states, [nothing])[1]
    history = jax.tree.map(lambda term: jnp.zeros((BLOCK, *term.shape), term.dtype), terms)
    start = states.params, states.optimizer_state, history, nothing
    params, optimizer_state, history, measured = lax.fori_loop(0, span.steps, take_step, start)
    return State(states.task, params, optimizer_state), history, measured
