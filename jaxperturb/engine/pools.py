"""The images that a search holds on its devices, and those that wait for a place there."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax import Array

from jaxperturb.engine import search_programs
from jaxperturb.engine.search_programs import Pool
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.transfers import upload

if TYPE_CHECKING:
    from jaxperturb.engine.search import SearchMethod

EMPTY = -1


class PoolShape(NamedTuple):
    """Each of the `lanes` holds `depth` blocks of `slots` images."""

    lanes: int
    depth: int
    slots: int


def _take_block(arrays: tuple[Task, np.ndarray], rows: np.ndarray, size: int) -> tuple:
    """Take these rising rows, followed by any others up to `size`. A slice needs no copy."""
    _, ids = arrays
    first = rows[0] if len(rows) else 0
    is_slice = first + size <= len(ids) and (np.diff(rows) == 1).all()
    return take_rows(arrays, slice(first, first + size) if is_slice else np.resize(rows, size))


class Pools:
    """A pool for each lane. The pools of one device exchange images, but devices never do.

    Attributes:
        pools: Each lane's pool, once `refill` has run.
        held: For each lane and place, the row of the image that it holds, or `EMPTY`.
    """

    def __init__(
        self,
        programs: Programs,
        shape: PoolShape,
        shared: tuple[Classifier, SearchMethod, Array],
        arrays: tuple[Task, np.ndarray],
        rows: np.ndarray,
    ) -> None:
        """`arrays` are all tasks and ids on the host, of which these `rows` are searched."""
        self.pools: list[Pool] = []
        self.held = np.full((shape.lanes, shape.depth * shape.slots), EMPTY)
        self._programs = programs
        self._shape = shape
        self._shared = shared
        self._arrays = arrays
        self._devices = shape.lanes if programs.capacity.devices else 1
        # The blocks are full, but for the last one of each device. Those share what is left.
        full = (len(rows) - 1) // (self._devices * shape.slots) * self._devices * shape.slots
        last = np.array_split(rows[full:], self._devices)
        self._blocks = deque([*rows[:full].reshape(-1, shape.slots), *last])
        # For each device, the rows of the block that it admits next, and that block.
        self._next_rows = [rows[:0]] * self._devices
        self._next_blocks: list[tuple] = [()] * self._devices
        for device in range(self._devices):
            self._send_next_block(device)
        # For each device, the blocks that it has last admitted.
        self._arrivals: list[list[Pool]] = []

    @property
    def has_waiting(self) -> bool:
        return any(map(len, self._next_rows))

    @property
    def count(self) -> int:
        """How many images are in the pools."""
        return int((self.held != EMPTY).sum())

    def _send_next_block(self, device: int) -> None:
        """Start the upload now, so that it takes place while the device works."""
        if not self._blocks:
            self._next_rows[device] = self._next_rows[device][:0]
            return
        rows = self._next_rows[device] = self._blocks.popleft()
        block = _take_block(self._arrays, rows, self._shape.slots)
        self._next_blocks[device] = upload(block, self._programs.capacity.device_for(device))

    def _admit(self) -> np.ndarray:
        """Start waiting blocks while there is room. Return the rows of each device's arrivals."""
        lanes, depth, slots = self._shape
        new = np.full((self._devices, depth * lanes // self._devices, slots), EMPTY)
        room = (self.held == EMPTY).reshape(self._devices, -1).sum(1)
        for turn in range(new.shape[1]):
            sizes = np.array([len(rows) for rows in self._next_rows])
            takers = np.flatnonzero((sizes > 0) & (sizes <= room))
            if not len(takers):
                break
            # All devices run one program. Those without room keep their block for a later turn.
            blocks = list(
                self._programs.in_turn(search_programs.admit, self._shared, self._next_blocks)
            )
            # `regroup` always takes the same number of blocks, so unused ones stay as they were.
            self._arrivals = self._arrivals or [[block] * new.shape[1] for block in blocks]
            for device in takers.tolist():
                self._arrivals[device][turn] = blocks[device]
                new[device, turn, : sizes[device]] = self._next_rows[device]
                room[device] -= sizes[device]
                self._send_next_block(device)
        return new.reshape(self._devices, -1)

    def refill(self) -> None:
        """Admit waiting images, and even out the pools of each device."""
        new = self._admit()
        lanes_each = self._shape.lanes // self._devices
        if lanes_each == 1 and (new == EMPTY).all():
            return
        steps_taken = np.zeros_like(self.held)
        if self.pools and lanes_each > 1:
            steps_taken = np.stack([pool.steps_taken for pool in self.pools])
        parts = []
        for device, arrivals in enumerate(self._arrivals):
            lanes = slice(device * lanes_each, (device + 1) * lanes_each)
            order, self.held[lanes] = _deal(self.held[lanes], steps_taken[lanes], new[device])
            if not self.pools:  # the indices then begin at the arrivals
                order = np.where(order == EMPTY, EMPTY, order - order.size)
            parts.append((self.pools[lanes] + arrivals, order))
        regrouped = self._programs.in_turn(search_programs.regroup, (), parts)
        self.pools = [pool for pools in regrouped for pool in pools]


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
    sources = sources[candidates[sources] != EMPTY]
    padded = np.pad(sources, (0, held.size - len(sources)), constant_values=EMPTY)
    order = padded.reshape(held.shape[::-1]).T
    return order, np.where(order == EMPTY, EMPTY, candidates[order])
