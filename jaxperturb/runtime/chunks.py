"""Cutting a batch into chunks of a few fixed sizes, and running them on every core or device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.types import Progress


def share_of(progress: Callable[..., None], first: int, count: int, whole: int) -> Progress:
    """The progress of `count` units of work, from unit `first` on, among `whole`."""
    return lambda done, total: progress(first + count * done / max(total, 1), whole)


def powers_of_two(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]


def choose_chunk_size(count: int, capacity: Capacity) -> int:
    """The power of two with which the lanes finish `count` images soonest, padding included."""

    def duration(size: int) -> float:
        return ceil_div(count, size * capacity.lanes) * (size + capacity.overhead)

    return min(powers_of_two(capacity.batch), key=duration)


def take_chunk(arrays: Any, start: int, size: int) -> Any:
    """`size` rows of each NumPy array in a pytree, repeating the last row past the end."""

    def take(array: np.ndarray) -> np.ndarray:
        rows = array[start : start + size]
        return rows if len(rows) == size else rows.take(range(size), 0, mode="clip")

    return jax.tree.map(take, arrays)


def take_rows(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


def join_chunks(chunks: Sequence[Any], count: int) -> Any:
    """Undo `take_chunk`. This is NumPy's work, since JAX would compile for every new count."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chunks)


def map_chunks(
    function: Any,
    shared: Any,
    arrays: Any,
    capacity: Capacity,
    progress: Progress | None = None,
    size: int | None = None,
    programs: Programs | None = None,
) -> Any:
    """Apply the jitted `function(shared, chunk)` to all rows of `arrays`. Returns NumPy arrays."""
    count = len(jax.tree.leaves(arrays)[0])
    size = size or choose_chunk_size(count, capacity)
    parts = ((take_chunk(arrays, start, size),) for start in range(0, count, size))
    chunks = []
    for chunk in (programs or Programs()).side_by_side(capacity, function, (shared,), parts):
        chunks.append(jax.device_get(chunk))
        if progress:
            progress(min(count, len(chunks) * size), count)
    return join_chunks(chunks, count)
