"""The host side of a loop with early exit: an image that is done makes room for a waiting one.

No choice here depends on the clock, so a run that is repeated gives the same bits.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.engine import slots
from jaxperturb.engine.loop import CALL_SECONDS
from jaxperturb.engine.method import Task
from jaxperturb.engine.slots import Pool, StoppingMethod
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.schedule import plan

# A lane holds this many images for each slot, so that it seldom runs dry within a call.
DEPTH = 4
# While a pool is regrouped, it, its arrivals, their join and the result all exist.
STATES_PER_SLOT = 5 * DEPTH
# The last few images get a second, narrower program if that saves about this long.
WORTH_COMPILING_SECONDS = 1.0
_EMPTY = -1


class Queue:
    """Runs methods on up to `count` images at a time, with the same compiled programs."""

    def __init__(
        self,
        model: Classifier,
        capacity: Capacity,
        count: int,
        samples: int,
        chunk_size: int | None = None,
    ) -> None:
        self.model, self.capacity, self.samples = model, capacity, samples
        self.chunk, self.group = plan(count, samples, capacity, chunk_size)[:2]
        self.narrow = chunk_size or ceil_div(self.chunk, 8)
        self.lanes = min(capacity.lanes, ceil_div(count, self.narrow))
        self.size = self.chunk * (DEPTH if count > self.lanes * self.chunk else 1)
        self.compiled = Programs()

    def _seconds(self, images: int, width: int) -> float:
        """The estimate for one step of `images` images, `width` at a time on each lane."""
        turns = max(1, ceil_div(images, self.lanes) / width)
        return turns * self.samples * (width + self.capacity.overhead) / self.capacity.rate

    def _width(self, images: int, steps: int) -> int:
        saved = steps * (self._seconds(images, self.chunk) - self._seconds(images, self.narrow))
        return self.narrow if saved > WORTH_COMPILING_SECONDS else self.chunk

    def run(
        self,
        method: StoppingMethod,
        tasks: Task,
        key: Array,
        ids: np.ndarray,
        rows: np.ndarray,
        steps: int,
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Work on these `rows` of the tasks. After every call, yield those that are done and their
        outcomes. `steps` is the most that one of them can take.
        """
        size = self.size

        def admit(chosen: np.ndarray) -> Pool:
            padded = take_rows((tasks, ids), np.resize(chosen, size))
            return self.compiled(slots.admit, self.model, method, padded[0], key, padded[1])

        held = np.full((self.lanes, size), _EMPTY)
        pools = arrivals = [admit(rows)] * self.lanes
        waiting, patience = rows, 1
        while len(waiting) or (held != _EMPTY).any():
            new, waiting = np.split(waiting, [(held == _EMPTY).sum()])
            parts = [admit(new[first : first + size]) for first in range(0, len(new), size)]
            arrivals = parts + arrivals[len(parts) :]
            order, held = _deal(held, np.stack([pool.taken for pool in pools]), new)
            pools = self.compiled(slots.regroup, pools + arrivals, order)

            count = int((held != _EMPTY).sum())
            width = self._width(count, steps)
            turns = max(1, int(CALL_SECONDS / self._seconds(1, width)))
            if not len(waiting):
                # Look in often while images finish, to even out the lanes and narrow the program.
                turns = min(turns, patience * ceil_div(turns, 8))
            pools = self._work(method, pools, key, turns, width if len(waiting) else 1, width)

            done = (held != _EMPTY) & ~np.stack([pool.active for pool in pools])
            patience = 1 if done.any() else min(2 * patience, 8)
            for pool, lane, finished in zip(pools, held, done, strict=True):
                if finished.any():
                    found = jax.device_get(self.compiled(slots.outcomes, method, pool))
                    yield lane[finished], take_rows(found, finished)
            held[done] = _EMPTY

    def _work(
        self,
        method: StoppingMethod,
        pools: list[Pool],
        key: Array,
        turns: int,
        least: int,
        width: int,
    ) -> list[Pool]:
        static = {"slots": width, "samples": self.samples, "group": self.group}
        shared, parts = (self.model, method, key, turns, least), [(pool,) for pool in pools]
        return list(self.compiled.side_by_side(self.capacity, slots.work, shared, parts, **static))


def _deal(held: np.ndarray, taken: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Share the active and the new rows evenly among the lanes.

    Returns where each place is filled from, with the new rows after the held ones, and its row.
    """
    candidates = np.concatenate([held.ravel(), new])
    # In order of progress, so that no image is always in the lane that has one more.
    sources = np.argsort(-np.pad(taken.ravel(), (0, len(new))), kind="stable")
    sources = sources[candidates[sources] != _EMPTY]
    padded = np.pad(sources, (0, held.size - len(sources)), constant_values=_EMPTY)
    order = padded.reshape(held.shape[::-1]).T
    return order, np.where(order == _EMPTY, _EMPTY, candidates[order])
