"""Moving arrays between the host and a card, while the card works on something else.

Results are kept in the host's memory, so that any number of them fits.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap
from math import prod
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxperturb.checks import EightBit, as_floats, levels_to_pixels
from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.devices import MEGABYTE, Capacity
from jaxperturb.runtime.threads import map_in_order, usable_cores
from jaxperturb.types import PyTree

Tree = TypeVar("Tree")

# JAX takes over a NumPy array without a copy only if its address is a multiple of this.
_ALIGNMENT = 64
# Of a large array whose last rows are not needed, only some of this many pieces are downloaded.
_PIECES = 8
_LARGE_BYTES = 4 * MEGABYTE
# Copying a smaller row takes less time than passing the interpreter's lock between threads.
_LARGE_ROW_BYTES = 2**16

_decode = jax.jit(levels_to_pixels)


def empty_on_host(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but for a result that `as_jax` will not have to copy."""
    size = prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def copy_rows(whole: np.ndarray, rows: np.ndarray, part: np.ndarray) -> None:
    """Do `whole[rows] = part`, on several cores if that is large.

    Most of the time goes into paging in fresh memory, and a card would wait for one core.
    """
    threads = min(usable_cores(), part.nbytes // _LARGE_BYTES)

    def copy(places: np.ndarray) -> None:
        for place in places:
            whole[rows[place]] = part[place]

    if threads > 1 and part[0].nbytes >= _LARGE_ROW_BYTES:
        list(map_in_order(copy, np.array_split(np.arange(len(rows)), threads), threads))
    else:
        whole[rows] = part


def as_jax(results: Tree) -> Tree:
    """Turn NumPy arrays into JAX arrays in the host's memory. JAX moves them where they are used.

    They stay NumPy arrays if JAX was started without its CPU backend.
    """
    if not is_gpu(default_device()):
        return jax.device_put(results)
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return results
    with jax.default_device(host):
        return jax.device_put(results)


def _send(device: jax.Device, array: np.ndarray) -> Array:
    if isinstance(array, EightBit):
        return _decode(jax.device_put(np.asarray(array), device))
    return jax.device_put(array, device)


def upload(arrays: Tree, device: jax.Device) -> Tree:
    """Start to copy arrays to a card. `EightBit` pixels travel as bytes, and arrive as floats."""
    if is_gpu(device):
        return jax.tree.map(partial(_send, device), arrays)
    return jax.tree.map(lambda x: as_floats(x) if isinstance(x, EightBit) else x, arrays)


def _ahead(items: Iterable[Tree], capacity: Capacity) -> Iterator[Tree]:
    """On cards, yield each item only once another for each lane has been made."""
    count = capacity.lanes if is_gpu(capacity.device) else 0
    made: deque[Tree] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    yield from made


def uploaded(parts: Iterable[Tree], capacity: Capacity) -> Iterator[Tree]:
    """Yield each part on its lane's device. On cards, the next wave is then already on its way."""
    sent = (upload(part, capacity.device_for(number)) for number, part in enumerate(parts))
    return _ahead(sent, capacity)


@partial(jax.jit, static_argnames="size")
def _piece(array: Array, start: int, size: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size)


def _to_pinned(array: Array) -> Array:
    """Start a copy into pinned memory, which XLA reuses. Fresh memory would first be paged in."""
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))


def _joined(pieces: list[Array]) -> np.ndarray:
    parts = [np.asarray(piece) for piece in pieces]
    if len(parts) == 1:
        return parts[0]
    size = len(parts[0])
    whole = np.empty((len(parts) * size, *parts[0].shape[1:]), parts[0].dtype)
    for number, part in enumerate(parts):
        copy_rows(whole, np.arange(size) + number * size, part)
    return whole


def _start_copy(array: Array, count: int) -> list[Array]:
    """Start to copy the pieces of an array that hold its first `count` rows."""
    size, remainder = divmod(len(array), _PIECES)
    pieces = [array]
    if array.nbytes >= _LARGE_BYTES and not remainder and count <= len(array) - size:
        pieces = [_piece(array, number * size, size) for number in range(ceil_div(count, size))]
    if array.nbytes >= _LARGE_BYTES:
        return [_to_pinned(piece) for piece in pieces]
    array.copy_to_host_async()
    return pieces


class Download:
    """The first `count` rows of a pytree, which start their way to the host when this is made."""

    def __init__(self, arrays: PyTree, count: int, device: jax.Device) -> None:
        leaves, self._structure = jax.tree.flatten(arrays)
        self._count = count
        self._pieces = [_start_copy(leaf, count) if is_gpu(device) else [leaf] for leaf in leaves]

    def wait(self) -> PyTree:
        """Return the rows as read-only NumPy arrays."""
        leaves = [_joined(pieces) for pieces in self._pieces]
        return jax.tree.unflatten(self._structure, [leaf[: self._count] for leaf in leaves])


def downloaded(chunks: Iterable[PyTree], count: int, capacity: Capacity) -> Iterator[PyTree]:
    """Yield chunks on the host, without the padding after `count` rows in all.

    On cards, the next wave is started before this one is waited for.
    """

    def start(number: int, chunk: PyTree) -> Download:
        size = len(jax.tree.leaves(chunk)[0])
        return Download(chunk, min(size, count - number * size), capacity.device)

    return map(Download.wait, _ahead(starmap(start, enumerate(chunks)), capacity))
