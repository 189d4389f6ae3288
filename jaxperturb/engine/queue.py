"""The host side of a search: an image that is done makes room for a waiting one.

No choice here depends on the clock, so a run that is repeated gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_count
from jaxperturb.engine import search_programs
from jaxperturb.engine.fixed_steps import CALL_SECONDS
from jaxperturb.engine.search_programs import Limits, Pool
from jaxperturb.engine.settings import MAX_SAMPLES
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.schedule import plan
from jaxperturb.types import PyTree

if TYPE_CHECKING:
    from jaxperturb.engine.search import SearchMethod

# A lane holds this many images for each slot in the network, so that it seldom runs out in a call.
DEPTH = 4
# While a pool is regrouped, it, the new images, their concatenation and the result all exist.
STATES_PER_SLOT = 5 * DEPTH
# The last few images get a second program with this many times fewer slots...
_NARROWING = 8
# ...if that saves about this long.
WORTH_COMPILING_SECONDS = 1.0
# Once no image is waiting, a call may be up to this many times shorter than usual.
_MOST_SHORTENING = 8
_EMPTY = -1


class Queue:
    """Runs searches on up to `count` images at a time, with the same compiled programs."""

    def __init__(
        self,
        model: Classifier,
        capacity: Capacity,
        count: int,
        samples: int,
        chunk_size: int | None = None,
    ) -> None:
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1, MAX_SAMPLES)
        schedule = plan(count, samples, capacity, chunk_size)
        self.model = model
        self.capacity = capacity
        self.samples = samples
        self.group = schedule.group
        self.slots = schedule.chunk
        self.few_slots = chunk_size or ceil_div(self.slots, _NARROWING)
        self.lanes = min(capacity.lanes, ceil_div(count, self.few_slots))
        has_waiting_images = count > self.lanes * self.slots
        self.pool_size = self.slots * DEPTH if has_waiting_images else self.slots
        self.programs = Programs()

    def _seconds(self, images: int, slots: int) -> float:
        """Estimate the time for one step of `images` images, `slots` at a time on each lane."""
        turns = max(1, ceil_div(images, self.lanes) / slots)
        return (
            turns
            * self.samples
            * (slots + self.capacity.overhead)
            / self.capacity.images_per_second
        )

    def _slots_for(self, images: int, steps: int) -> int:
        saved = self._seconds(images, self.slots) - self._seconds(images, self.few_slots)
        return self.few_slots if steps * saved > WORTH_COMPILING_SECONDS else self.slots

    def run(
        self,
        method: SearchMethod,
        tasks: Task,
        key: Array,
        ids: np.ndarray,
        rows: np.ndarray,
        steps: int,
        expected_steps: int | None = None,
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        """Search on these `rows` of the tasks, for at most `steps` steps each.

        After every call, this yields the rows that are done and their outcomes.
        `expected_steps` also counts later runs, which may make a second program worth compiling.
        """
        size = self.pool_size

        def admit(chosen: np.ndarray) -> Pool:
            new_tasks, new_ids = take_rows((tasks, ids), np.resize(chosen, size))
            return self.programs(search_programs.admit, self.model, method, new_tasks, key, new_ids)

        # For each lane and place, the row of the image that it holds.
        held = np.full((self.lanes, size), _EMPTY)
        # `regroup` always takes the same number of pools, so unused ones are left as they were.
        pools = arrivals = [admit(rows)] * self.lanes
        waiting, patience = rows, 1
        while len(waiting) or (held != _EMPTY).any():
            new, waiting = np.split(waiting, [(held == _EMPTY).sum()])
            admitted = [admit(new[first : first + size]) for first in range(0, len(new), size)]
            arrivals = admitted + arrivals[len(admitted) :]
            order, held = _deal(held, np.stack([pool.steps_taken for pool in pools]), new)
            pools = self.programs(search_programs.regroup, pools + arrivals, order)

            slots = self._slots_for(int((held != _EMPTY).sum()), expected_steps or steps)
            turns = max(1, int(CALL_SECONDS / self._seconds(1, slots)))
            if len(waiting):
                limits = Limits(steps, turns, least_active=slots)
            else:
                # Return often while images finish, to even out the lanes and to use fewer slots.
                turns = min(turns, patience * ceil_div(turns, _MOST_SHORTENING))
                limits = Limits(steps, turns, least_active=1)
            pools = self._work(method, pools, key, limits, slots)

            done = (held != _EMPTY) & ~np.stack([pool.active for pool in pools])
            patience = 1 if done.any() else min(2 * patience, _MOST_SHORTENING)
            for pool, lane_rows, finished in zip(pools, held, done, strict=True):
                if finished.any():
                    outcomes = jax.device_get(self.programs(search_programs.outcomes, method, pool))
                    yield lane_rows[finished], take_rows(outcomes, finished)
            held[done] = _EMPTY

    def _work(
        self, method: SearchMethod, pools: list[Pool], key: Array, limits: Limits, slots: int
    ) -> list[Pool]:
        calls = self.programs.side_by_side(
            self.capacity,
            search_programs.work,
            (self.model, method, key, limits),
            [(pool,) for pool in pools],
            slots=slots,
            samples=self.samples,
            group=self.group,
        )
        return list(calls)


def _deal(
    held: np.ndarray, steps_taken: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Deal the active and the new rows out evenly among the lanes.

    Returns:
        For each lane and place, an index into the held rows followed by the new ones, and the row.
    """
    candidates = np.concatenate([held.ravel(), new])
    # In order of progress, so that no image is always in the lane that has one more.
    sources = np.argsort(-np.pad(steps_taken.ravel(), (0, len(new))), kind="stable")
    sources = sources[candidates[sources] != _EMPTY]
    padded = np.pad(sources, (0, held.size - len(sources)), constant_values=_EMPTY)
    order = padded.reshape(held.shape[::-1]).T
    return order, np.where(order == _EMPTY, _EMPTY, candidates[order])
