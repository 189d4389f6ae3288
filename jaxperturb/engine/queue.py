"""The host side of a search: an image that is done makes room for a waiting one.

No choice here depends on the clock, so a run that is repeated gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxperturb.checks import check_count
from jaxperturb.engine import search_programs
from jaxperturb.engine.fixed_steps import CALL_SECONDS
from jaxperturb.engine.pools import EMPTY, Pools, PoolShape
from jaxperturb.engine.search_programs import Limits
from jaxperturb.engine.settings import MAX_SAMPLES, MAX_STEPS
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.memory import within_memory
from jaxperturb.runtime.schedule import NARROWING, plan
from jaxperturb.runtime.transfers import Download
from jaxperturb.types import PyTree

if TYPE_CHECKING:
    from jaxperturb.engine.search import SearchMethod

# A lane holds this many images for each slot in the network, so that it seldom runs out in a call.
DEPTH = 4
# While a pool is regrouped, it, the new images, their concatenation and the result all exist.
STATES_PER_SLOT = 5 * DEPTH
# The last few images get a second program with fewer slots, if that saves about this long.
WORTH_COMPILING_SECONDS = 1.0
# Once no image is waiting, a call may be up to this many times shorter than usual.
_MOST_SHORTENING = 8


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
        self.model = model
        self.estimate = capacity
        self.count = count
        self.samples = samples
        self.chunk_size = chunk_size
        self._plan(capacity)

    def _plan(self, capacity: Capacity) -> None:
        schedule = plan(self.count, self.samples, capacity, self.chunk_size)
        self.capacity = capacity
        self.programs = Programs(capacity)
        self.group = schedule.group
        self.slots = schedule.chunk
        self.few_slots = self.chunk_size or ceil_div(self.slots, NARROWING)
        self.lanes = min(capacity.lanes, ceil_div(self.count, self.few_slots))
        if capacity.devices and self.lanes > 1:
            self.lanes = capacity.lanes  # their one program runs on all of them anyway
        self.depth = DEPTH if self.count > self.lanes * self.slots else 1
        self.outcome_chunk = self.slots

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
        """Search on these rising `rows` of the tasks, for at most `steps` steps each.

        This yields rows that are done and their outcomes, a chunk at a time.
        `expected_steps` also counts later runs, which may make a second program worth compiling.
        """
        is_done = np.zeros(len(ids), bool)

        def search_the_rest(capacity: Capacity) -> Iterator[tuple[np.ndarray, PyTree]]:
            if capacity != self.capacity:
                self._plan(capacity)
            shape = PoolShape(self.lanes, self.depth, self.slots)
            shared = self.model, method, key
            pools = Pools(self.programs, shape, shared, (tasks, ids), rows[~is_done[rows]])
            return self._search(pools, shared, steps, expected_steps or steps)

        for finished, outcomes in within_memory(self.estimate, search_the_rest, self.chunk_size):
            is_done[finished] = True
            yield finished, outcomes

    def _search(
        self,
        pools: Pools,
        shared: tuple[Classifier, SearchMethod, Array],
        steps: int,
        expected_steps: int,
    ) -> Iterator[tuple[np.ndarray, PyTree]]:
        _, method, _ = shared
        downloads: list[tuple[np.ndarray, Download]] = []
        patience = 1
        while pools.has_waiting or pools.count:
            pools.refill()
            slots = self._slots_for(pools.count, expected_steps)
            turns = int(np.clip(CALL_SECONDS / self._seconds(1, slots), 1, MAX_STEPS))
            if pools.has_waiting:
                limits = Limits(steps, turns, least_active=slots)
            else:
                # Return often while images finish, to even out the lanes and to use fewer slots.
                turns = min(turns, patience * ceil_div(turns, _MOST_SHORTENING))
                limits = Limits(steps, turns, least_active=1)
            calls = self.programs.side_by_side(
                search_programs.work,
                (*shared, limits),
                [(pool,) for pool in pools.pools],
                slots=slots,
                samples=self.samples,
                group=self.group,
            )
            pools.pools = list(calls)
            # The results of the call before have come back in the meantime.
            yield from ((rows, download.wait()) for rows, download in downloads)

            done = (pools.held != EMPTY) & ~np.stack([pool.active for pool in pools.pools])
            patience = 1 if done.any() else min(2 * patience, _MOST_SHORTENING)
            downloads = self._collect(method, pools, done) if done.any() else []
            pools.held[done] = EMPTY
        yield from ((rows, download.wait()) for rows, download in downloads)

    def _collect(
        self, method: SearchMethod, pools: Pools, done: np.ndarray
    ) -> list[tuple[np.ndarray, Download]]:
        """Start to download the outcomes of the places that are `done`, a chunk at a time."""
        size = self.outcome_chunk
        chunks = [
            (lane, np.flatnonzero(done[lane])[first : first + size])
            for first in range(0, done.sum(1).max(), size)
            for lane in range(self.lanes)
        ]
        if not self.capacity.devices:  # there, a chunk's position says which device it is on
            chunks = [(lane, places) for lane, places in chunks if len(places)]
        rows = [pools.held[lane, places] for lane, places in chunks]
        parts = [(pools.pools[lane], np.resize(places, size)) for lane, places in chunks]
        outcomes = list(self.programs.in_turn(search_programs.outcomes, (method,), parts))
        judged = self.judged(outcomes, [np.resize(chunk_rows, size) for chunk_rows in rows])
        return [
            (chunk_rows, Download(outcome, len(chunk_rows), self.capacity.device))
            for chunk_rows, outcome in zip(rows, judged, strict=True)
            if len(chunk_rows)
        ]

    def judged(self, outcomes: list[PyTree], rows: list[np.ndarray]) -> Iterable[PyTree]:
        """Return what is downloaded of these `rows`. A subclass can add to it on the device."""
        return outcomes
