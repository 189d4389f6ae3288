"""Which kind of device a program is for, and how exactly it multiplies."""

from contextlib import AbstractContextManager

import jax

# Every other platform gets the GPU's kernels and schedule.
CPU_PLATFORMS: tuple[str, ...] = ("cpu",)


def is_gpu(device: jax.Device) -> bool:
    return device.platform not in CPU_PLATFORMS


def default_device() -> jax.Device:
    """Return the device on which JAX puts new arrays."""
    chosen = jax.default_device.value
    is_platform = chosen is None or isinstance(chosen, str)
    return jax.local_devices(backend=chosen)[0] if is_platform else chosen


def full_float32() -> AbstractContextManager[None]:
    """Trace convolutions and matrix products in float32. A GPU otherwise rounds them to TF32."""
    return jax.default_matmul_precision("highest")
