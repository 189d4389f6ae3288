"""Tensors between PyTorch and JAX, through DLPack. Neither side sees the other's later changes."""

import jax
import jax.numpy as jnp
import torch

from jaxperturb.runtime.devices import default_device


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A copy of `tensor` on JAX's default device, or on its own GPU if it is on one."""
    default = default_device()
    stays_on_gpu = tensor.is_cuda and default.platform == "gpu"
    # JAX takes only compact strides, and assumes that the memory never changes.
    private = torch.empty(
        tensor.shape, dtype=tensor.dtype, device=tensor.device if stays_on_gpu else "cpu"
    ).copy_(tensor.detach())
    array = jnp.from_dlpack(private)
    return array if stays_on_gpu else jax.device_put(array, default)


def to_tensor(array: jax.Array) -> torch.Tensor:
    """A copy of `array` on the same device."""
    return torch.from_dlpack(array).clone()
