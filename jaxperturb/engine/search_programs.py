"""The compiled parts of a search, whose images finish at different steps."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.engine import step_programs
from jaxperturb.engine.method import State
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import PyTree

if TYPE_CHECKING:
    from jaxperturb.engine.search import SearchMethod


class Pool(NamedTuple):
    """The images that one lane holds. Only some of them are in the network at a time.

    Attributes:
        states: Each image's state.
        ids: Each image's id.
        steps_taken: How many steps each has taken.
        active: Whether the place holds an image that is not yet done.
    """

    states: State
    ids: Array
    steps_taken: Array
    active: Array


class Limits(NamedTuple):
    """When the work on an image or on a pool ends.

    Attributes:
        steps: An image is done after this many steps, whatever the method says.
        turns: A call takes at most this many turns, each one step of the images in the slots.
        least_active: A call ends once fewer images than this are active.
    """

    steps: int
    turns: int
    least_active: int


@jax.jit
def admit(model: Classifier, method: SearchMethod, key: Array, tasks: Task, ids: Array) -> Pool:
    """Make a pool of new images."""
    states = step_programs.begin(model, method, key, tasks, ids)
    return Pool(states, ids, jnp.zeros(len(ids), jnp.int32), jnp.ones(len(ids), bool))


@jax.jit
def regroup(pools: list[Pool], order: Array) -> list[Pool]:
    """Make a pool for each row of `order`, which indexes all `pools`. -1 leaves a place empty."""
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pools)
    return [take_rows(joined, rows)._replace(active=rows >= 0) for rows in order]


@jax.jit
def outcomes(method: SearchMethod, pool: Pool, places: Array) -> PyTree:
    """The outcomes of the images at these places."""
    states = take_rows(pool.states, places)
    return jax.vmap(lambda state: method.for_image(state.task).outcome(state))(states)


@partial(jax.jit, static_argnames=("slots", "samples", "group"))
def work(
    model: Classifier,
    method: SearchMethod,
    key: Array,
    limits: Limits,
    pool: Pool,
    *,
    slots: int,
    samples: int,
    group: int,
) -> Pool:
    """Step `slots` of the pool's images at a time, until one of the `limits` is reached."""
    tasks, all_samples = pool.states.task, step_programs.Samples(0, samples, samples)

    def take_turn(carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
        turn, changing = carry
        params, optimizer_state, steps_taken, active = changing
        # Those furthest behind go first, so that the slots stay full until the very end.
        _, rows = lax.top_k(jnp.where(active, -steps_taken.astype(jnp.float32), -jnp.inf), slots)
        states, steps = take_rows(State(tasks, params, optimizer_state), rows), steps_taken[rows]
        measured = step_programs.measure(
            model, method, states, key, pool.ids[rows], steps, all_samples, group
        )
        moved, _ = method.update_all(states, *measured)
        is_done = jax.vmap(lambda state: method.for_image(state.task).is_done(state))(moved)
        stays_active = ~is_done & (steps + 1 < limits.steps)
        updated = moved.params, moved.optimizer_state, steps + 1, stays_active
        places = jnp.where(active[rows], rows, len(active))  # an idle slot writes nowhere
        return turn + 1, jax.tree.map(
            lambda old, new: old.at[places].set(new, mode="drop"), changing, updated
        )

    def continues(carry: tuple[Array, tuple]) -> Array:
        turn, (*_, active) = carry
        return (turn < limits.turns) & (active.sum() >= limits.least_active)

    start = pool.states.params, pool.states.optimizer_state, pool.steps_taken, pool.active
    _, end = lax.while_loop(continues, take_turn, (jnp.int32(0), start))
    params, optimizer_state, steps_taken, active = end
    return Pool(State(tasks, params, optimizer_state), pool.ids, steps_taken, active)
