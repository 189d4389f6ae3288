"""The compiled parts of a step. Each takes a chunk of images, and every count in it is traced."""

from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.engine.method import Method, State, Terms
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.windows import ceil_div
from jaxperturb.types import PyTree

# The most steps in one call, and so the rows of history that a call holds.
MAX_STEPS_IN_CALL = 128

# In a loop of unknown length, a GPU waits for the host at every turn. So a turn is this many steps.
STEPS_IN_BLOCK = 8

# An image's key is folded with one of these first, which keeps its uses independent.
_START, _NOISE, _MODEL = range(3)

# A gradient, and the terms of the loss.
Measurement: TypeAlias = tuple[PyTree, Terms]


class Samples(NamedTuple):
    """The noise samples from `first` up to `end`, of the `total` that a step averages over."""

    first: PyTree
    end: PyTree
    total: PyTree


def _image_keys(key: Array, ids: Array, use: int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(sample_keys(key, ids), use)


@jax.jit
def begin(model: Classifier, method: Method, key: Array, tasks: Task, ids: Array) -> State:
    return jax.vmap(partial(method.begin, model))(tasks, _image_keys(key, ids, _START))


@jax.jit
def probes(shared: tuple[Classifier, Method], tasks: Task) -> Array:
    model, method = shared
    return jax.vmap(partial(method.probes, model))(tasks)


@jax.jit
def update(method: Method, states: State, parts: list[Measurement]) -> tuple[State, Terms]:
    """Make one update, from what several calls measured on their parts of the samples."""
    return method.update_all(states, *jax.tree.map(lambda *values: sum(values), *parts))


@jax.jit
def finish(method: Method, states: State) -> PyTree:
    return jax.vmap(method.finish)(states.params, states.task)


def _zero_measurement(method: Method, states: State) -> Measurement:
    _, terms = jax.eval_shape(jax.vmap(method.sample_loss), states.task.logits, states.task)
    zeros = jnp.zeros(len(states.task.target), jnp.float32)
    return jax.tree.map(jnp.zeros_like, states.params), dict.fromkeys([*terms, "loss"], zeros)


def measure(
    model: Classifier,
    method: Method,
    states: State,
    key: Array,
    ids: Array,
    steps: Array,
    samples: Samples,
    group: int,
    groups: int | None = None,
) -> Measurement:
    """Measure each image at its own step in `steps`, with `group` of its samples at a time.

    `groups` is how many groups that makes at most, if the loop is to have a fixed length.
    """

    def measure_group(number: Array | int) -> Measurement:
        indices = samples.first + number * group + jnp.arange(group)
        keys_of = jax.vmap(lambda k, step: sample_keys(jax.random.fold_in(k, step), indices))
        noise_keys = keys_of(_image_keys(key, ids, _NOISE), steps)
        model_keys = keys_of(_image_keys(key, ids, _MODEL), steps)
        noise = jax.vmap(jax.vmap(method.sample, (None, 0)))(states.task, noise_keys)
        # The last group may run past the end. Those samples count for nothing.
        weights = jnp.where(indices < samples.end, 1 / jnp.float32(samples.total), 0)
        return method.measure(model, states, noise, model_keys, weights)

    def add_group(number: Array, totals: Measurement) -> Measurement:
        return jax.tree.map(jnp.add, totals, measure_group(number))

    groups = groups or ceil_div(samples.end - samples.first, group)
    if isinstance(groups, int) and groups == 1:
        return measure_group(0)
    return lax.fori_loop(0, groups, add_group, _zero_measurement(method, states))


@partial(jax.jit, static_argnames=("group", "groups", "block"))
def advance(
    model: Classifier,
    method: Method,
    key: Array,
    states: State,
    ids: Array,
    bounds: Array,
    *,
    group: int,
    groups: int | None,
    block: int,
) -> tuple[State, Terms, Measurement | None]:
    """Take steps, with `group` samples of each image in the network at a time.

    `bounds` holds the first step, the number of steps, and the three numbers of `Samples`. The
    results are the states, (MAX_STEPS_IN_CALL, images) rows of history, and the last measurement.
    With `block` steps in each turn of the loop, there is no such measurement.
    """
    first_step, step_count, *sample_bounds = bounds
    samples, zero = Samples(*sample_bounds), _zero_measurement(method, states)

    def take_step(index: Array, carry: tuple) -> tuple:
        params, optimizer_state, history, _ = carry
        current = State(states.task, params, optimizer_state)
        steps = jnp.full(len(ids), first_step + index)
        measured = measure(model, method, current, key, ids, steps, samples, group, groups)
        moved, terms = update(method, current, [measured])
        history = jax.tree.map(lambda rows, row: rows.at[index].set(row), history, terms)
        return moved.params, moved.optimizer_state, history, measured

    def take_block(number: Array, carry: tuple) -> tuple:
        def take_step_if_wanted(offset: Array, before: tuple) -> tuple:
            index = number * block + offset
            *after, history, _ = take_step(index, before)
            choose = partial(jnp.where, index < step_count)
            return *jax.tree.map(choose, tuple(after), before[:2]), history, None

        return lax.fori_loop(0, block, take_step_if_wanted, carry)

    _, terms = jax.eval_shape(update, method, states, [zero])
    history = jax.tree.map(lambda t: jnp.zeros((MAX_STEPS_IN_CALL, *t.shape), t.dtype), terms)
    start = states.params, states.optimizer_state, history
    if block == 1:
        end = lax.fori_loop(0, step_count, take_step, (*start, zero))
    else:
        end = lax.fori_loop(0, ceil_div(step_count, block), take_block, (*start, None))
    params, optimizer_state, history, measured = end
    return State(states.task, params, optimizer_state), history, measured
