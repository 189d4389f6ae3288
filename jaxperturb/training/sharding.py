"""How a training batch is shared among the devices of this host, or of a `jax.distributed` one."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jaxperturb.runtime.compilation import AXIS, WHOLE, mesh_of
from jaxperturb.runtime.devices import default_device, devices_beside


class Sharing:
    """Each device has all the weights and an equal part of every batch. `mesh` is None for one."""

    def __init__(self, batch: int) -> None:
        self.is_cluster = jax.process_count() > 1
        devices = jax.devices() if self.is_cluster else devices_beside(default_device())
        if self.is_cluster and batch % len(devices):
            raise ValueError(
                f"The cluster's {len(devices)} devices cannot share a batch of {batch}."
            )
        count = max(count for count in range(1, len(devices) + 1) if batch % count == 0)
        self.mesh = mesh_of(devices[:count]) if count > 1 else None
        self._block = self.mesh and NamedSharding(self.mesh, PartitionSpec(None, AXIS))
        self.own = slice(None)
        if self._block and self.is_cluster:
            places: Any = self._block.addressable_devices_indices_map((1, batch))
            parts = [images for _, images in places.values()]
            self.own = slice(min(part.start for part in parts), max(part.stop for part in parts))

    def check_agreement(self, settings: str, labels: np.ndarray) -> None:
        """Hosts that differ would train on, and give wrong weights or hang."""
        own = np.uint32(zlib.crc32(settings.encode() + np.asarray(labels, np.int32).tobytes()))
        if self.is_cluster and (multihost_utils.process_allgather(own) != own).any():
            raise ValueError("The hosts differ in their training settings or data.")

    def block(self, arrays: Any) -> Any:
        """On the devices, from (steps, images, ...) arrays of this host's `own` images."""
        if not self._block:
            return jax.device_put(arrays)
        return jax.make_array_from_process_local_data(self._block, arrays)

    def everywhere(self, tree: Any) -> Any:
        return (
            jax.device_put(self.here(tree), NamedSharding(self.mesh, WHOLE)) if self.mesh else tree
        )

    def here(self, tree: Any) -> Any:
        """What every device has, as on one device."""
        return jax.device_put(jax.device_get(tree)) if self.mesh else tree
