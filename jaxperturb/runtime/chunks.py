"""Cutting a batch into chunks of a few fixed sizes, and running them on every core or device."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

import jax
import numpy as np

from jaxperturb.runtime.compilation import Jitted, Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.memory import within_memory
from jaxperturb.runtime.schedule import Schedule, plan
from jaxperturb.runtime.transfers import copy_rows, downloaded, empty_on_host, uploaded
from jaxperturb.types import AnyArray, Progress, PyTree

Tree = TypeVar("Tree")


def part_of(progress: Progress | None, first: float, count: float, total: int) -> Progress:
    """A callback for `count` of the `total` units of work in `progress`, from unit `first` on."""

    def report(done: float, to_do: float) -> None:
        if progress:
            progress(first + count * done / max(to_do, 1), total)

    return report


def take_chunk(arrays: Tree, start: int, size: int) -> Tree:
    """Take `size` rows of each array in a pytree. Past the end, the last row is repeated."""

    def take(array: AnyArray) -> AnyArray:
        rows = array[start : start + size]
        return rows if len(rows) == size else rows.take(np.arange(size), 0, mode="clip")

    return jax.tree.map(take, arrays)


def take_rows(arrays: Tree, rows: int | slice | AnyArray) -> Tree:
    """Index the first axis of each array in a pytree."""
    return jax.tree.map(lambda array: array[rows], arrays)


def waves(arrays: Tree, first: int, schedule: Schedule) -> Iterator[tuple[list[Tree], int]]:
    """From row `first` on, yield a chunk for each lane, on its device, and their count of rows."""
    count, size = len(jax.tree.leaves(arrays)[0]), schedule.chunk
    chunks = (take_chunk(arrays, start, size) for start in range(first, count, size))
    on_devices = uploaded(chunks, schedule.capacity)
    wave = size * schedule.capacity.lanes
    for start in range(first, count, wave):
        yield list(islice(on_devices, schedule.capacity.lanes)), min(wave, count - start)


class Joined:
    """The results of `count` images on the host, which are filled in chunk by chunk.

    NumPy joins them, since JAX would compile for every new count.

    Attributes:
        arrays: A pytree with `count` rows in each array.
        filled: How many rows have been added.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.arrays: PyTree = None
        self.filled = 0

    def add(self, chunk: PyTree, rows: np.ndarray | None = None) -> None:
        """Copy a chunk of NumPy arrays into these `rows`, or by default into the next ones."""
        if not self.filled:
            self.arrays = jax.tree.map(
                lambda part: empty_on_host((self.count, *part.shape[1:]), part.dtype), chunk
            )
        parts = jax.tree.leaves(chunk)
        places = self.filled + np.arange(len(parts[0])) if rows is None else rows
        for whole, part in zip(jax.tree.leaves(self.arrays), parts, strict=True):
            copy_rows(whole, places, part)
        self.filled += len(parts[0])


def map_chunks(
    function: Jitted,
    shared: PyTree,
    arrays: PyTree,
    capacity: Capacity,
    progress: Progress | None = None,
    size: int | None = None,
) -> PyTree:
    """Apply the jitted `function(shared, chunk)` to all rows of `arrays`, in full float32.

    Args:
        function: Returns a pytree with a row for each row of its chunk.
        shared: What every chunk needs, such as the model.
        arrays: A pytree with a row for each image.
        capacity: The lanes to run on.
        progress: Called with the rows that are done, and the rows in all.
        size: The rows in a chunk, if they fit in memory. By default the planner chooses.

    Returns:
        The joined results, as NumPy arrays.
    """
    count = len(jax.tree.leaves(arrays)[0])
    results = Joined(count)

    def remaining_chunks(lanes: Capacity) -> Iterator[PyTree]:
        chunk = size if size and lanes.batch == capacity.batch else plan(count, 1, lanes).chunk
        starts = range(results.filled, count, chunk)
        parts = uploaded(((take_chunk(arrays, start, chunk),) for start in starts), lanes)
        outputs = Programs(lanes).side_by_side(function, (shared,), parts)
        return downloaded(outputs, count - results.filled, lanes)

    for chunk in within_memory(capacity, remaining_chunks):
        results.add(chunk)
        if progress:
            progress(results.filled, count)
    return results.arrays
