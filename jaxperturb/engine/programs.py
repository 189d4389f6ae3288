"""The compiled parts of the loop. Each takes a chunk of images, and every count is traced."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.engine.method import Method, State, Task, Terms
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.windows import ceil_div

# The most steps in one call, and so the rows of history that a call holds.
BLOCK = 128

# An image's key is folded with one of these first, which keeps its uses independent.
_START, _NOISE, _MODEL = range(3)


class Span(NamedTuple):
    """Which steps to take, and which of each step's `samples` noise samples to measure."""

    first_step: Any
    steps: Any
    first_sample: Any
    end_sample: Any
    samples: Any


def _stream(key: Array, ids: Array, use: int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(sample_keys(key, ids), use)


@jax.jit
def begin(model: Classifier, method: Method, tasks: Task, key: Array, ids: Array) -> State:
    return jax.vmap(partial(method.begin, model))(tasks, _stream(key, ids, _START))


@jax.jit
def probes(shared: tuple[Classifier, Method], tasks: Task) -> Array:
    model, method = shared
    return jax.vmap(partial(method.probes, model))(tasks)


@jax.jit
def update(method: Method, states: State, parts: list[tuple[Any, Terms]]) -> tuple[State, Terms]:
    """One update, from what several calls measured on their shares of the samples."""
    return method.update_all(states, *jax.tree.map(lambda *shares: sum(shares), *parts))


@jax.jit
def finish(method: Method, states: State) -> Any:
    return jax.vmap(method.finish)(states.params, states.task)


def _nothing_measured(method: Method, states: State) -> tuple[Any, Terms]:
    terms = jax.eval_shape(jax.vmap(method.loss), states.task.logits, states.task)[1]
    zeros = jnp.zeros(len(states.task.target))
    return jax.tree.map(jnp.zeros_like, states.params), dict.fromkeys([*terms, "loss"], zeros)


def measure(
    model: Classifier,
    method: Method,
    states: State,
    key: Array,
    ids: Array,
    steps: Array,
    share: tuple[int, int, int],
    group: int,
) -> tuple[Any, Terms]:
    """Each image's gradient and terms at its own step, `group` samples at a time.

    `share` is the first sample to measure, the end, and the count that the mean is over.
    """
    first, end, total = share

    def measure_group(number: Array | int) -> Any:
        samples = first + number * group + jnp.arange(group)
        keys_of = jax.vmap(lambda k, step: sample_keys(jax.random.fold_in(k, step), samples))
        noise_keys, model_keys = (keys_of(_stream(key, ids, u), steps) for u in (_NOISE, _MODEL))
        noise = jax.vmap(jax.vmap(method.sample, (None, 0)))(states.task, noise_keys)
        weights = jnp.where(samples < end, 1 / jnp.float32(total), 0)
        return method.measure(model, states, noise, model_keys, weights)

    def add_group(number: Array, totals: Any) -> Any:
        return jax.tree.map(jnp.add, totals, measure_group(number))

    groups = ceil_div(end - first, group)
    if isinstance(groups, int) and groups == 1:
        return measure_group(0)
    return lax.fori_loop(0, groups, add_group, _nothing_measured(method, states))


@partial(jax.jit, static_argnames="group")
def advance(
    model: Classifier,
    method: Method,
    key: Array,
    states: State,
    ids: Array,
    bounds: Array,
    *,
    group: int,
) -> tuple[State, Terms, tuple[Any, Terms]]:
    """Take steps, with `group` samples of each image in the network at a time.

    `bounds` is a `Span`. Returns the states, (BLOCK, images) rows of history, and what the last
    step measured.
    """
    span, nothing = Span(*bounds), _nothing_measured(method, states)

    def take_step(index: Array, carry: Any) -> Any:
        params, optimizer_state, history, _ = carry
        current = State(states.task, params, optimizer_state)
        steps = jnp.full(len(ids), span.first_step + index)
        measured = measure(model, method, current, key, ids, steps, span[2:], group)
        moved, terms = update(method, current, [measured])
        history = jax.tree.map(lambda rows, row: rows.at[index].set(row), history, terms)
        return moved.params, moved.optimizer_state, history, measured

    terms = jax.eval_shape(update, method, states, [nothing])[1]
    history = jax.tree.map(lambda term: jnp.zeros((BLOCK, *term.shape), term.dtype), terms)
    start = states.params, states.optimizer_state, history, nothing
    params, optimizer_state, history, measured = lax.fori_loop(0, span.steps, take_step, start)
    return State(states.task, params, optimizer_state), history, measured
