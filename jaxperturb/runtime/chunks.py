"""Cutting a batch into chunks of a few fixed sizes, and running them on every core or device."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxperturb.runtime.compilation import Jitted, Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.schedule import plan
from jaxperturb.types import AnyArray, Progress, PyTree

Tree = TypeVar("Tree")


def part_of(progress: Progress | None, first: int, count: int, total: int) -> Progress:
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


def join_chunks(chunks: Sequence[Tree], count: int, *, on_device: bool = False) -> Tree:
    """Undo `take_chunk`. NumPy does it by default, since JAX would compile for every new count."""
    concatenate = jnp.concatenate if on_device else np.concatenate
    return jax.tree.map(lambda *parts: concatenate(parts)[:count], *chunks)


def map_chunks(
    function: Jitted,
    shared: PyTree,
    arrays: PyTree,
    capacity: Capacity,
    progress: Progress | None = None,
    size: int | None = None,
    programs: Programs | None = None,
    *,
    on_device: bool = False,
) -> PyTree:
    """Apply the jitted `function(shared, chunk)` to all rows of `arrays`, and join the results.

    Args:
        function: Returns a pytree with a row for each row of its chunk.
        shared: What every chunk needs, such as the model.
        arrays: A pytree with a row for each image.
        capacity: The lanes to run on.
        progress: Called with the rows that are done, and the rows in all.
        size: The rows in a chunk. By default the planner chooses.
        programs: The compiled programs of an earlier call, to use again.
        on_device: Leave the results on the device, instead of returning NumPy arrays.
    """
    count = len(jax.tree.leaves(arrays)[0])
    size = size or plan(count, 1, capacity).chunk
    parts = ((take_chunk(arrays, start, size),) for start in range(0, count, size))
    chunks = []
    for chunk in (programs or Programs()).side_by_side(capacity, function, (shared,), parts):
        chunks.append(chunk if on_device else jax.device_get(chunk))
        if progress:
            progress(min(count, len(chunks) * size), count)
    return join_chunks(chunks, count, on_device=on_device)
