"""Going on with smaller chunks when a card runs out of memory."""

from collections.abc import Callable, Iterator
from math import inf
from typing import TypeVar

import jax

from jaxperturb.ops.backend import is_gpu
from jaxperturb.runtime.devices import Capacity, OutOfMemoryError, power_of_two_within

Item = TypeVar("Item")

# What each estimate has been cut down to, so that the next call does not fail in the same way.
_corrected: dict[Capacity, Capacity] = {}


def _out_of_memory(error: Exception) -> OutOfMemoryError | None:
    """Return XLA's or our own error as the latter, or None if it has another cause."""
    if isinstance(error, OutOfMemoryError):
        return error
    if "RESOURCE_EXHAUSTED" not in str(error):
        return None
    return OutOfMemoryError(
        "The GPU is out of memory. Leave out `chunk_size` if you gave it, and free what other "
        f"programs or PyTorch hold on the card. XLA says: {error}"
    )


def within_memory(
    estimate: Capacity, work: Callable[[Capacity], Iterator[Item]], chunk_size: int | None = None
) -> Iterator[Item]:
    """Yield from `work(capacity)`. If a card is too small, call it again with smaller chunks.

    `work` must go on after what it has already yielded. A user's `chunk_size` is never changed.
    """
    while True:
        capacity = estimate if chunk_size else _corrected.get(estimate, estimate)
        can_shrink = is_gpu(capacity.device) and capacity.batch > 1 and not chunk_size
        try:
            yield from work(capacity if can_shrink else capacity._replace(program_bytes=inf))
            return
        # JAX reports a failed allocation as either of these, depending on where it happens.
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            shortage = _out_of_memory(error) if is_gpu(capacity.device) else None
            if shortage is None:
                raise
            if not can_shrink:
                raise shortage from None
            batch = power_of_two_within(capacity.batch / shortage.excess, capacity.batch // 2)
            del shortage  # its traceback holds the arrays of the call that failed
        _corrected[estimate] = capacity._replace(batch=batch)
