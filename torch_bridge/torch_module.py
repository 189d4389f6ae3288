"""`to_torch`: a Classifier as a PyTorch module, for tools that take only those."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.model.classifier import LONG_JOB
from jaxperturb.runtime.chunks import choose_chunk_size
from jaxperturb.runtime.compilation import compile_for
from jaxperturb.runtime.devices import device_of
from jaxperturb.runtime.threads import map_in_order
from torch_bridge.tensors import to_jax, to_tensor


def _apply(model: Classifier, key: Array, x: Array) -> Array:
    return model.apply(x.transpose(0, 2, 3, 1), jax.random.split(key, len(x)))


_forward = jax.jit(_apply)


@jax.jit
def _backward(model: Classifier, key: Array, x: Array, direction: Array) -> Array:
    """Repeats the forward pass, so that memory depends on the chunk and not on the batch."""
    return jax.vjp(lambda x: _apply(model, key, x), x)[1](direction)[0]


def _in_chunks(function: Callable, model: Classifier, seed: int, *tensors: Tensor) -> Tensor:
    x = tensors[0]
    capacity = model.capacity((*x.shape[2:], x.shape[1]))
    frozen, size = model.frozen(long_job=len(x) >= LONG_JOB), choose_chunk_size(len(x), capacity)

    def arguments(start: int) -> tuple:
        rows = torch.arange(start, start + size, device=x.device).clamp(max=len(x) - 1)
        arrays = [to_jax(tensor.detach()[rows].float()) for tensor in tensors]
        key = jax.random.fold_in(jax.random.key(seed), start)
        return frozen, *jax.device_put((key, *arrays), device_of(frozen))

    program = compile_for(function, *arguments(0))
    chunks = map(arguments, range(0, len(x), size))
    results = map_in_order(lambda a: program(*a).block_until_ready(), chunks, capacity.lanes)
    return torch.cat([to_tensor(result) for result in results])[: len(x)].to(x.device, x.dtype)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, model: Classifier, seed: int) -> Tensor:
        context.save_for_backward(x)
        context.model, context.seed = model, seed
        return _in_chunks(_forward, model, seed, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, direction: Tensor) -> tuple[Tensor, None, None]:
        (x,) = context.saved_tensors
        return _in_chunks(_backward, context.model, context.seed, x, direction), None, None


class JaxModule(nn.Module):
    """Maps (N, C, H, W) pixels to logits. It has first derivatives with respect to its input."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        wanted = self.model.input_shape
        if (
            x.ndim != 4
            or not x.is_floating_point()
            or (wanted and (*x.shape[2:], x.shape[1]) != wanted)
        ):
            shape = f"(N, {wanted[2]}, {wanted[0]}, {wanted[1]})" if wanted else "(N, C, H, W)"
            raise ValueError(f"The module takes {shape} floats, not {x.dtype} {tuple(x.shape)}.")
        if not len(x):  # attacks ask this once every image is broken
            classes = self.model.class_count((*x.shape[2:], x.shape[1]))
            return x.sum((1, 2, 3))[:, None].expand(0, classes)
        seed = int(torch.randint(2**31, ())) if self.model.stochastic else 0
        return _Call.apply(x, self.model, seed)


def to_torch(model: Classifier) -> nn.Module:
    """`model` as an `nn.Module` on (N, C, H, W) pixels in [0, 1], with input gradients.

    Tensors cross through DLPack, and the normalisation stays inside. A stochastic model draws
    from PyTorch's random generator.
    """
    if not isinstance(model, Classifier):
        raise TypeError(f"to_torch takes a jaxperturb.Classifier, not {type(model).__name__}.")
    return JaxModule(model).eval()
