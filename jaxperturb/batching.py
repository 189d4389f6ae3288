"""Cutting a batch into chunks of a few fixed sizes, and running them on every core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from jaxperturb.ops.devices import Capacity, compiler_options, device_of
from jaxperturb.ops.windows import ceil_div

Item = TypeVar("Item")
Result = TypeVar("Result")
# Called with the work done and the work in all.
Progress = Callable[[int, int], None]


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
    return jax.tree.map(lambda a: a.take(range(start, start + size), 0, mode="clip"), arrays)


def take_rows(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


def join_chunks(chunks: Sequence[Any], count: int) -> Any:
    """Undo `take_chunk`. This is NumPy's work, since JAX would compile for every new count."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *chunks)


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map` on threads, running only a little ahead so that memory stays flat."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def compile_for(
    function: Any, *args: Any, quick: bool = False, **static: Any
) -> Callable[..., Any]:
    """Compile a jitted function in this thread, for others to call. JAX caches the result.

    JAX's context managers (precision, default device) hold only in the thread that entered them.
    """
    return function.lower(*args, **static).compile(compiler_options(device_of(args), quick=quick))


class Programs:
    """One run's compiled functions. Even with JAX's cache, finding one again takes milliseconds."""

    def __init__(self) -> None:
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def find(self, function: Any, *args: Any, **static: Any) -> Callable[..., Any]:
        """The program for arguments like these."""
        leaves, structure = jax.tree.flatten(args)
        signature = function, structure, *map(np.shape, leaves), *static.items()
        if signature not in self._compiled:
            self._compiled[signature] = compile_for(function, *args, **static)
        return self._compiled[signature]

    def bind(self, function: Any, *args: Any, **static: Any) -> Callable[[], Any]:
        """The call, ready for any thread."""
        return partial(self.find(function, *args, **static), *args)

    def __call__(self, function: Any, *args: Any, **static: Any) -> Any:
        return self.bind(function, *args, **static)()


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
    program = (programs or Programs()).find(function, shared, take_chunk(arrays, 0, size))

    def run(start: int) -> Any:
        return jax.device_get(program(shared, take_chunk(arrays, start, size)))

    chunks = []
    for chunk in map_in_order(run, range(0, count, size), capacity.lanes):
        chunks.append(chunk)
        if progress:
            progress(min(count, len(chunks) * size), count)
    return join_chunks(chunks, count)
