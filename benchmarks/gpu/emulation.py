"""Making the CPU behave like a card, for tests and rehearsals. It has none of a card's speed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops import backend
from jaxperturb.runtime import devices, transfers

# JAX takes three quarters of an H100's memory.
H100_BYTES = 0.75 * 84_929_347_584
_TF32_MANTISSA_BITS = 10


@contextmanager
def _patched(*patches: object) -> Iterator[None]:
    """Apply patches, around which JAX must forget what it has traced."""
    with ExitStack() as stack:
        stack.callback(jax.clear_caches)
        for change in patches:
            stack.enter_context(change)  # type: ignore[arg-type]
        jax.clear_caches()
        yield


@contextmanager
def as_gpu(*, largest_chunk: int | None = None) -> Iterator[None]:
    """Give the CPU an H100's schedule, transfers and frozen form.

    A model keeps the frozen forms that it has, so load it inside. `largest_chunk` spares the CPU
    the padding of a real card's chunks.
    """
    host_memory = devices.memory_of(None)
    with _patched(
        patch.object(backend, "CPU_PLATFORMS", ()),
        patch.object(devices, "_MAX_GPU_CHUNK", largest_chunk or devices._MAX_GPU_CHUNK),
        patch.object(devices, "memory_of", lambda card=None: H100_BYTES if card else host_memory),
    ):
        yield


def _rounding(bind: Callable[..., Array]) -> Callable[..., Array]:
    def bind_rounded(*operands: Array, **parameters: object) -> Array:
        is_exact = parameters["precision"] == (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
        if not is_exact and all(x.dtype == jnp.float32 for x in operands):
            operands = tuple(lax.reduce_precision(x, 8, _TF32_MANTISSA_BITS) for x in operands)
        return bind(*operands, **parameters)

    return bind_rounded


@contextmanager
def with_tf32() -> Iterator[None]:
    """Round the operands of every convolution and matrix product that a card would, to TF32.

    Their input gradients are rounded too, which is a little coarser than a card.
    """
    products = lax.dot_general_p, lax.conv_general_dilated_p
    with _patched(*(patch.object(p, "bind", _rounding(p.bind)) for p in products)):
        yield


@dataclass
class Traffic:
    """The bytes that have gone to a card, and come back."""

    up: int = 0
    down: int = 0


@contextmanager
def counting_traffic() -> Iterator[Traffic]:
    """Count what `transfers` moves. Call this under `as_gpu`."""
    traffic = Traffic()
    send, start_copy = transfers._send, transfers._start_copy

    def counted_send(device: jax.Device, array: np.ndarray) -> Array:
        traffic.up += array.nbytes
        return send(device, array)

    def counted_copy(array: Array, count: int) -> list[Array]:
        pieces = start_copy(array, count)
        traffic.down += sum(piece.nbytes for piece in pieces)
        return pieces

    with patch.multiple(transfers, _send=counted_send, _start_copy=counted_copy):
        yield traffic
