"""Data parallelism over the devices of this host, or of a `jax.distributed` cluster."""

import zlib
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxperturb.ops.backend import default_device
from jaxperturb.runtime.compilation import AXIS, WHOLE, mesh_of
from jaxperturb.runtime.devices import devices_beside

Tree = TypeVar("Tree")


def _block_sharding(mesh: Mesh) -> NamedSharding:
    """Split a block of (batches, images, ...) along its second axis."""
    return NamedSharding(mesh, PartitionSpec(None, AXIS))


class DataParallel:
    """Gives each device all the weights, and an equal part of every batch.

    One host uses the largest number of its devices that divides the batch. A cluster uses all.

    Attributes:
        is_cluster: Whether several hosts take part.
        mesh: The devices that are used, or None if that is only one.
        local_rows: The part of each batch that this host loads.
    """

    def __init__(self, batch_size: int) -> None:
        self.is_cluster = jax.process_count() > 1
        devices = jax.devices() if self.is_cluster else devices_beside(default_device())
        if self.is_cluster and batch_size % len(devices):
            raise ValueError(
                f"The cluster's {len(devices)} devices cannot share a batch of {batch_size}."
            )
        used = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
        self.mesh = mesh_of(devices[:used]) if used > 1 else None
        self.local_rows = slice(None)
        if self.is_cluster and self.mesh is not None:
            indices = _block_sharding(self.mesh).addressable_devices_indices_map((1, batch_size))
            rows = [index[1] for index in indices.values() if index]
            self.local_rows = slice(min(r.start for r in rows), max(r.stop for r in rows))

    def check_hosts_agree(self, settings: str, labels: np.ndarray) -> None:
        """Refuse hosts whose settings or labels differ. They would hang, or give wrong weights."""
        if not self.is_cluster:
            return
        checksum = np.uint32(zlib.crc32(settings.encode() + np.asarray(labels, np.int32).tobytes()))
        if (multihost_utils.process_allgather(checksum) != checksum).any():
            raise ValueError("The hosts differ in their training settings or data.")

    def put_block(self, block: tuple[np.ndarray, np.ndarray]) -> tuple[Array, Array]:
        """Move a block's images and labels to the devices. They hold this host's `local_rows`."""
        if self.mesh is None:
            return jax.device_put(block)
        return jax.make_array_from_process_local_data(_block_sharding(self.mesh), block)

    def replicate(self, tree: Tree) -> Tree:
        """Copy a pytree to every device."""
        if self.mesh is None:
            return tree
        return jax.device_put(self.unreplicate(tree), NamedSharding(self.mesh, WHOLE))

    def unreplicate(self, tree: Tree) -> Tree:
        """Return a pytree that every device holds as a copy on the default device."""
        if self.mesh is None:
            return tree
        return jax.device_put(jax.device_get(tree))
