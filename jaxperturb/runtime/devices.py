"""What a device can take: how many streams of work, and how many images in each."""

from functools import cache
from math import inf
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from jaxperturb.runtime.limits import memory_limit
from jaxperturb.runtime.threads import usable_cores

MEGABYTE = 2**20


class Footprint(NamedTuple):
    """A model's bytes: its weights, and what one image's forward pass leaves behind.

    `held` is what a method keeps for each image in the network, apart from that.
    """

    weights: int
    activations: int
    held: int = 0


class Capacity(NamedTuple):
    """`lanes` streams run side by side, each on up to `batch` images (a power of two) at once.

    One call costs about as much as `overhead` images, whatever its size. A lane takes roughly
    `rate` images forward and back in a second. That is an estimate, not a measurement, so that
    work is shared out in the same way on every run. With `devices`, each lane is one of them.
    No more than `most` images fit in a lane's memory.
    """

    lanes: int
    batch: int
    overhead: float
    rate: float = 1000.0
    devices: tuple[jax.Device, ...] = ()
    most: float = inf

    def check_chunk(self, size: int) -> None:
        if size > self.most:
            raise ValueError(
                f"A chunk of {size:,} images does not fit in memory, which holds {self.most:,.0f}."
            )


def default_device() -> jax.Device:
    (device,) = jax.device_put(0).devices()
    return device


def device_of(weights: Any) -> jax.Device:
    """The device that holds `weights`, or the default one if there are none."""
    arrays = [leaf for leaf in jax.tree.leaves(weights) if isinstance(leaf, jax.Array)]
    return min(arrays[0].devices(), key=lambda device: device.id) if arrays else default_device()


def compiler_options(device: jax.Device, *, quick: bool) -> dict[str, Any] | None:
    """`quick` halves the compilation, for a program that runs only a few times."""
    if device.platform != "cpu":
        return None
    options: dict[str, Any] = {"xla_backend_optimization_level": 0} if quick else {}
    if jax.__version_info__ < (0, 11):
        # This pass drops the optimisation barriers that the kernels rely on, before fusion.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options or None


def devices_beside(device: jax.Device) -> list[jax.Device]:
    """All this host's devices of that kind, unless the user has chosen one."""
    local = jax.local_devices(backend=device.client)
    return local if device == local[0] and jax.default_device.value is None else [device]


@cache
def memory_of(device: jax.Device | None = None) -> float:
    """The limit, not what is free: chunks must not change from one run to the next."""
    if device is not None and device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", inf)
    return min(psutil.virtual_memory().total, memory_limit())


def check_memory(what: str, needed: float, device: jax.Device | None = None) -> None:
    """Refuse what cannot fit the device, or the host, before the system ends the process for it."""
    if needed > memory_of(device):
        raise ValueError(
            f"{what} needs about {needed / 2**30:,.1f} GB of memory, and there are "
            f"{memory_of(device) / 2**30:,.1f} GB."
        )


def _power_of_two_within(value: float, most: int) -> int:
    return 1 << (max(1, min(int(value), most)).bit_length() - 1)


def capacity(device: jax.Device, footprint: Footprint) -> Capacity:
    # A backward pass keeps about half of the activations.
    least = footprint.activations / 2 + footprint.held
    check_memory("One image in this model", footprint.weights + least, device)
    fits = memory_of(device) / least
    devices = tuple(devices_beside(device))
    lanes, devices = len(devices), devices if len(devices) > 1 else ()
    if device.platform == "cpu":
        # Four images share the cost of reading the weights; more only fall out of the caches.
        # Scratch memory is paged in anew for every call, so large activations get fewer.
        most = max(384 * MEGABYTE, 2 * footprint.weights)
        working_set = min(max(4 * footprint.activations, 8 * MEGABYTE), most)
        batch = _power_of_two_within(working_set / footprint.activations, 64)
        overhead = (footprint.weights + MEGABYTE) / footprint.activations
        rate = 700 * MEGABYTE / footprint.activations
        # All lanes share the memory, and half of it is left for the weights' forms and the images.
        room = memory_of(device) / 2 / (footprint.activations + footprint.held)
        batch = _power_of_two_within(room, batch)
        lanes = len(devices) or int(np.clip(room // batch, 1, usable_cores()))
        return Capacity(lanes, batch, overhead, rate, devices, fits / lanes)
    # Half the pool is left for cuDNN's workspaces and the user's own arrays.
    pool = memory_of(device) if fits < inf else 4096 * MEGABYTE  # some allocators do not tell
    room = pool / 2 - 2 * footprint.weights
    # Between two calls the first device holds what every lane keeps.
    each = footprint.activations + lanes * footprint.held
    batch = _power_of_two_within(min(room / each, 16384 * MEGABYTE / footprint.activations), 4096)
    rate = 200_000 * MEGABYTE / footprint.activations
    return Capacity(lanes, batch, batch / 16, rate, devices, fits)
