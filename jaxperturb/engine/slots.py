"""The compiled parts of a loop whose images finish at different steps."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.engine import programs
from jaxperturb.engine.method import Method, State, Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.chunks import take_rows


class StoppingMethod(Method):
    """A method that says by itself when an image is done."""

    def is_done(self, state: State) -> Array:
        raise NotImplementedError

    def outcome(self, state: State) -> Any:
        """What a run returns for an image that is done."""
        raise NotImplementedError


class Pool(NamedTuple):
    """The images that a lane holds, of which only some are in the network at a time."""

    states: State
    ids: Array
    taken: Array
    active: Array


@jax.jit
def admit(model: Classifier, method: Method, tasks: Task, key: Array, ids: Array) -> Pool:
    states = programs.begin(model, method, tasks, key, ids)
    return Pool(states, ids, jnp.zeros(len(ids), jnp.int32), jnp.ones(len(ids), bool))


@jax.jit
def regroup(pools: list[Pool], order: Array) -> list[Pool]:
    """A pool for each row of `order`, which picks from all `pools`. -1 leaves a place empty."""
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pools)
    return [take_rows(joined, rows)._replace(active=rows >= 0) for rows in order]


@jax.jit
def outcomes(method: StoppingMethod, pool: Pool) -> Any:
    return jax.vmap(method.outcome)(pool.states)


@partial(jax.jit, static_argnames=("slots", "samples", "group"))
def work(
    model: Classifier,
    method: StoppingMethod,
    key: Array,
    turns: int,
    least: int,
    pool: Pool,
    *,
    slots: int,
    samples: int,
    group: int,
) -> Pool:
    """Step `slots` images at a time, at most `turns` times, while `least` of them are active."""
    tasks = pool.states.task

    def take_turn(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        turn, (params, optimizer_state, taken, active) = carry
        # Those furthest behind go first, so that the slots stay full until the very end.
        rows = lax.top_k(jnp.where(active, -taken.astype(jnp.float32), -jnp.inf), slots)[1]
        states = take_rows(State(tasks, params, optimizer_state), rows)
        measured = programs.measure(
            model, method, states, key, pool.ids[rows], taken[rows], (0, samples, samples), group
        )
        moved, _ = method.update_all(states, *measured)
        fresh = (
            moved.params,
            moved.optimizer_state,
            taken[rows] + 1,
            ~jax.vmap(method.is_done)(moved),
        )
        places = jnp.where(active[rows], rows, len(active))  # an idle slot writes nowhere
        return turn + 1, jax.tree.map(
            lambda old, new: old.at[places].set(new, mode="drop"), carry[1], fresh
        )

    def goes_on(carry: tuple[Array, Any]) -> Array:
        turn, (*_, active) = carry
        return (turn < turns) & (active.sum() >= least)

    start = pool.states.params, pool.states.optimizer_state, pool.taken, pool.active
    _, (params, optimizer_state, taken, active) = lax.while_loop(
        goes_on, take_turn, (jnp.int32(0), start)
    )
    return Pool(State(tasks, params, optimizer_state), pool.ids, taken, active)
