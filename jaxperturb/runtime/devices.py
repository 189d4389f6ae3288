"""What a device can take: how many lanes (streams of work), and how many images in each."""

from functools import cache
from math import inf
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.cpu.features import has_avx512
from jaxperturb.runtime.limits import memory_limit
from jaxperturb.runtime.threads import usable_cores
from jaxperturb.types import PyTree

MEGABYTE = 2**20
GIGABYTE = 2**30

# The most images in one chunk.
_MAX_CPU_CHUNK = 64
_MAX_GPU_CHUNK = 4096
# The activations of a chunk on a CPU stay between these sizes, unless the weights are larger.
_MIN_CPU_CHUNK_BYTES = 8 * MEGABYTE
_MAX_CPU_CHUNK_BYTES = 384 * MEGABYTE
# With this many bytes of activations for each byte of weights, reading the weights costs little.
_ACTIVATIONS_PER_WEIGHT = 10
# What a method holds beside them is paged in anew for every call too.
_MAX_CPU_HELD_BYTES = 512 * MEGABYTE
_MAX_GPU_CHUNK_BYTES = 12 * GIGABYTE
# Roughly how many bytes of activations a lane takes forward and back in a second.
_CPU_BYTES_PER_SECOND = 700 * MEGABYTE
_GPU_BYTES_PER_SECOND = 200_000 * MEGABYTE
# For a GPU whose allocator does not report a limit.
_ASSUMED_GPU_MEMORY = 4 * GIGABYTE
# A compiled step holds about this fraction of the activations at once, as a first guess.
_LIVE_FRACTION = 1 / 3


class OutOfMemoryError(MemoryError, ValueError):
    """Something needs more memory than there is: `excess` times as much, where that is known."""

    def __init__(self, message: str, excess: float = 1) -> None:
        super().__init__(message)
        self.excess = excess


class Footprint(NamedTuple):
    """The memory that a model needs, in bytes.

    Attributes:
        weights: All its weights.
        activations: The intermediate values of one image's forward pass.
        held: What a method keeps for each image in the network, apart from its activations.
    """

    weights: int
    activations: int
    held: int = 0

    @property
    def least_image_bytes(self) -> float:
        """What one image needs. A backward pass keeps about half of the activations."""
        return self.activations / 2 + self.held


class Capacity(NamedTuple):
    """How much work a device takes at once, and how fast, for one model.

    The speeds are estimates, not measurements, so that work is divided in the same way on every
    run.

    Attributes:
        device: The device of the first lane.
        lanes: How many streams of work run side by side.
        batch: The largest chunk that is worth running in one lane. It is a power of two.
        overhead: The fixed cost of one compiled call, as the number of images that take as long.
        images_per_second: Roughly how many images a lane takes forward and back in a second.
        devices: One device for each lane, or none if all lanes are on one device.
        most: The most images that fit in a lane's memory.
        program_bytes: A compiled program that needs more memory gets a smaller chunk.
    """

    device: jax.Device
    lanes: int
    batch: int
    overhead: float
    images_per_second: float = 1000.0
    devices: tuple[jax.Device, ...] = ()
    most: float = inf
    program_bytes: float = inf

    def device_for(self, part: int) -> jax.Device:
        """The device for a run's part with this number. The lanes take the parts in turn."""
        return self.devices[part % self.lanes] if self.devices else self.device

    def check_chunk(self, size: int) -> None:
        """Raise if a chunk of this many images does not fit in memory."""
        if size > self.most:
            raise ValueError(
                f"A chunk of {size:,} images does not fit in memory, which holds {self.most:,.0f}."
            )


def device_of(weights: PyTree) -> jax.Device:
    """Return the device to run on: that of `jax.default_device`, or else that of `weights`."""
    arrays = [leaf for leaf in jax.tree.leaves(weights) if isinstance(leaf, jax.Array)]
    if jax.default_device.value is not None or not arrays:
        return default_device()
    return min(arrays[0].devices(), key=lambda device: device.id)


def compiler_options(device: jax.Device, *, quick: bool) -> dict[str, int | str] | None:
    """Return XLA's options for this device, or None for its defaults.

    `quick` halves the compile time on a CPU, for a program that runs only a few times.
    """
    if device.platform != "cpu":
        return None
    options: dict[str, int | str] = {"xla_backend_optimization_level": 0} if quick else {}
    if has_avx512():
        options["xla_cpu_prefer_vector_width"] = 512  # by default it uses half of each register
    if jax.__version_info__ < (0, 11):
        # This pass drops the optimisation barriers that the kernels rely on, before fusion.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options or None


def devices_beside(device: jax.Device) -> list[jax.Device]:
    """Return all this host's devices of the same kind, or only this one if the user chose it."""
    local = jax.local_devices(backend=device.client)
    is_chosen = device != local[0] or jax.default_device.value is not None
    return [device] if is_chosen else local


@cache
def memory_of(device: jax.Device | None = None) -> float:
    """Return the bytes of memory that a device has. None stands for the host.

    This is the limit, not what is free, since chunks must not change from one run to the next.
    """
    if device is not None and device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", inf)
    return min(psutil.virtual_memory().total, memory_limit())


def check_memory(
    what: str, needed: float, device: jax.Device | None = None, limit: float = inf
) -> None:
    """Raise if `needed` bytes cannot fit, before the system kills the process for them.

    `what` begins the message. Without a `device`, the host's memory is meant. With a `limit`, only
    that many of its bytes count.
    """
    available = min(memory_of(device), limit)
    if needed > available:
        raise OutOfMemoryError(
            f"{what} needs about {needed / GIGABYTE:,.1f} GB of memory, and there are "
            f"{available / GIGABYTE:,.1f} GB.",
            needed / available,
        )


def power_of_two_within(value: float, limit: int) -> int:
    """Return the largest power of two that exceeds neither number, and at least 1."""
    return 1 << (max(1, min(int(value), limit)).bit_length() - 1)


def _cpu_capacity(devices: tuple[jax.Device, ...], footprint: Footprint, memory: float) -> Capacity:
    """Give each core, or each of several `devices`, a lane of small chunks."""
    # Up to four images share the cost of reading the weights; more only fall out of the caches.
    # Scratch memory is paged in anew for every call, so large activations get fewer.
    max_bytes = max(_MAX_CPU_CHUNK_BYTES, 2 * footprint.weights)
    weights = footprint.weights or inf  # a JAX function may hold its weights out of sight
    sharing = min(4 * footprint.activations, _ACTIVATIONS_PER_WEIGHT * weights)
    chunk_bytes = min(max(sharing, _MIN_CPU_CHUNK_BYTES), max_bytes)
    chunk = power_of_two_within(chunk_bytes / footprint.activations, _MAX_CPU_CHUNK)
    chunk = power_of_two_within(_MAX_CPU_HELD_BYTES / max(footprint.held, 1), chunk)
    # All lanes share the memory, and half of it is left for the frozen forms and the images.
    images_in_memory = memory / 2 / (footprint.activations + footprint.held)
    chunk = power_of_two_within(images_in_memory, chunk)
    lanes = len(devices)
    if lanes == 1:
        lanes = int(np.clip(images_in_memory // chunk, 1, usable_cores()))
    overhead = (footprint.weights + MEGABYTE) / footprint.activations
    images_per_second = _CPU_BYTES_PER_SECOND / footprint.activations
    most = memory / footprint.least_image_bytes / lanes
    return Capacity(devices[0], lanes, chunk, overhead, images_per_second, most=most)


def _gpu_capacity(devices: tuple[jax.Device, ...], footprint: Footprint, memory: float) -> Capacity:
    """Give each card one lane. The compiler's count of a program's memory corrects this guess."""
    most = memory / footprint.least_image_bytes
    # Half the memory is left for the chunks that wait, the weights and the user's own arrays.
    program_bytes = (_ASSUMED_GPU_MEMORY if memory == inf else memory) / 2
    image_bytes = _LIVE_FRACTION * footprint.activations + footprint.held
    images_in_memory = (program_bytes - footprint.weights) / image_bytes
    images = min(images_in_memory, _MAX_GPU_CHUNK_BYTES / footprint.activations)
    chunk = power_of_two_within(images, _MAX_GPU_CHUNK)
    return Capacity(
        devices[0],
        len(devices),
        chunk,
        overhead=chunk / 16,
        images_per_second=_GPU_BYTES_PER_SECOND / footprint.activations,
        most=most,
        program_bytes=program_bytes,
    )


def capacity(device: jax.Device, footprint: Footprint) -> Capacity:
    """Estimate the capacity of a device and those beside it. Raise if not one image fits."""
    check_memory("One image in this model", footprint.weights + footprint.least_image_bytes, device)
    devices = tuple(devices_beside(device))
    estimate = _gpu_capacity if is_gpu(device) else _cpu_capacity
    found = estimate(devices, footprint, memory_of(device))
    return found._replace(devices=devices) if len(devices) > 1 else found
