"""`to_torch`: a Classifier as a PyTorch module, for tools that take only those."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.inputs import check_model
from jaxperturb.ops.noise import sample_keys
from jaxperturb.runtime.chunks import map_chunks, take_chunk
from jaxperturb.runtime.compilation import Jitted, Programs
from jaxperturb.runtime.devices import Capacity, device_of
from jaxperturb.runtime.memory import within_memory
from jaxperturb.runtime.schedule import plan
from torch_bridge.tensors import card_of, to_jax, to_tensor


def to_torch(model: Classifier) -> nn.Module:
    """Wrap a Classifier as a PyTorch module, for tools such as Foolbox and Captum.

    The module has first derivatives with respect to its input, and no parameters. Tensors on a GPU
    stay there, and cross through DLPack. A stochastic model takes its seed from PyTorch's random
    generator, and its backward pass sees the same noise as its forward pass.

    Args:
        model: Any Classifier. Its normalisation stays inside.

    Returns:
        A module in eval mode that maps (N, C, H, W) pixels in [0, 1] to (N, classes) logits.

    Example:
        >>> import jaxperturb as jp
        >>> import torch
        >>> import torch_bridge as tb
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> x = torch.ones(1, 3, 8, 8, requires_grad=True)
        >>> logits = tb.to_torch(model)(x)
        >>> logits[0, 1].backward()
        >>> logits.tolist(), x.grad[0, :, 0, 0].tolist()
        ([[8.0, 8.0, 8.0]], [0.0, 0.125, 0.0])
    """
    check_model(model)
    return JaxModule(model).eval()


class JaxModule(nn.Module):
    """The module that `to_torch` returns."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        _check_input(x, self.model.input_shape)
        if len(x) == 0:  # An attack passes no images once it has succeeded on all of them.
            class_count = self.model.class_count(_image_shape(x))
            return x.sum((1, 2, 3))[:, None].expand(0, class_count)
        seed = int(torch.randint(2**31, ())) if self.model.stochastic else 0
        return _JaxFunction.apply(x, self.model, seed)


def _image_shape(x: Tensor) -> tuple[int, int, int]:
    _, channels, height, width = x.shape
    return height, width, channels


def _check_input(x: Tensor, input_shape: tuple[int, ...] | None) -> None:
    is_float_batch = x.ndim == 4 and x.is_floating_point()
    if is_float_batch and input_shape in (None, _image_shape(x)):
        return
    height, width, channels = input_shape or ("H", "W", "C")
    raise ValueError(
        f"The module takes (N, {channels}, {height}, {width}) floats, not {x.dtype} "
        f"{tuple(x.shape)}."
    )


class _JaxFunction(torch.autograd.Function):
    """Connects the model's forward and backward pass in JAX to PyTorch's autograd."""

    @staticmethod
    def forward(context: Any, x: Tensor, model: Classifier, seed: int) -> Tensor:
        context.save_for_backward(x)
        context.model = model
        context.seed = seed
        return _run(_forward, model, seed, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, logit_gradients: Tensor) -> tuple[Tensor, None, None]:
        (x,) = context.saved_tensors
        return _run(_backward, context.model, context.seed, x, logit_gradients), None, None


def _logits(model: Classifier, key: Array, ids: Array, x: Array) -> Array:
    # An image's noise follows from its place in the batch, and so is the same in both passes.
    return model.apply(x.transpose(0, 2, 3, 1), sample_keys(key, ids))


@jax.jit
def _forward(shared: tuple[Classifier, Array], chunk: tuple[Array, Array]) -> Array:
    return _logits(*shared, *chunk)


@jax.jit
def _backward(shared: tuple[Classifier, Array], chunk: tuple[Array, Array, Array]) -> Array:
    """This repeats the forward pass, so that only one chunk's activations are held at a time."""
    ids, x, logit_gradients = chunk
    _, pull_back = jax.vjp(lambda x: _logits(*shared, ids, x), x)
    return pull_back(logit_gradients)[0]


def _crosses_by_dlpack(x: Tensor) -> bool:
    """Host tensors go through NumPy instead, where a new batch size needs no compilation."""
    return card_of(x) is not None


def _map_on_device(function: Jitted, shared: tuple, arrays: tuple, estimate: Capacity) -> Array:
    """Like `map_chunks`, for arrays that are on the model's device and stay there."""
    count, chunks = len(arrays[0]), list[Array]()

    def remaining_chunks(capacity: Capacity) -> Iterator[Array]:
        size = plan(count, 1, capacity).chunk
        starts = range(sum(map(len, chunks)), count, size)
        parts = ((take_chunk(arrays, start, size),) for start in starts)
        return Programs(capacity).in_turn(function, (shared,), parts)

    for chunk in within_memory(estimate._replace(lanes=1, devices=()), remaining_chunks):
        chunks.append(chunk.block_until_ready())
    return jnp.concatenate(chunks)[:count]


def _run(function: Jitted, model: Classifier, seed: int, x: Tensor, *others: Tensor) -> Tensor:
    """Run `_forward` or `_backward` in chunks. The result has the type and device of `x`."""
    frozen = model.frozen(long_job=len(x) >= LONG_JOB)
    device = device_of(frozen)
    shared = frozen, jax.device_put(jax.random.key(seed), device)
    capacity = model.capacity(_image_shape(x))
    ids = np.arange(len(x), dtype=np.uint32)
    tensors = [tensor.detach().float() for tensor in (x, *others)]
    if _crosses_by_dlpack(x):
        arrays = jax.device_put((ids, *map(to_jax, tensors)), device)
        result = to_tensor(_map_on_device(function, shared, arrays, capacity))
    else:
        arrays = (ids, *(tensor.numpy(force=True) for tensor in tensors))
        result = torch.from_numpy(map_chunks(function, shared, arrays, capacity))
    return result.to(x.device, x.dtype)
