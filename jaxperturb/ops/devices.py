"""What a device can take: how many streams of work, and how many images in each."""

import os
from typing import Any, NamedTuple

import jax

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
    work is shared out in the same way on every run.
    """

    lanes: int
    batch: int
    overhead: float
    rate: float = 1000.0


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


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _power_of_two_within(value: float, most: int) -> int:
    return 1 << (max(1, min(int(value), most)).bit_length() - 1)


def capacity(device: jax.Device, footprint: Footprint) -> Capacity:
    if device.platform == "cpu":
        # Four images share the cost of reading the weights; more only fall out of the caches.
        # Scratch memory is paged in anew for every call, so large activations get fewer.
        most = max(384 * MEGABYTE, 2 * footprint.weights)
        working_set = min(max(4 * footprint.activations, 8 * MEGABYTE), most)
        batch = _power_of_two_within(working_set / footprint.activations, 64)
        overhead = (footprint.weights + MEGABYTE) / footprint.activations
        return Capacity(usable_cores(), batch, overhead, 700 * MEGABYTE / footprint.activations)
    # The limit, not the free memory: chunks must not change from one run to the next.
    memory = (device.memory_stats() or {}).get("bytes_limit", 4096 * MEGABYTE)
    room = memory / 2 - 2 * footprint.weights
    # Half the pool is left for cuDNN's workspaces and the user's own arrays.
    images = min(
        room / (footprint.activations + footprint.held), 16384 * MEGABYTE / footprint.activations
    )
    batch = _power_of_two_within(images, 4096)
    return Capacity(1, batch, batch / 16, 200_000 * MEGABYTE / footprint.activations)
