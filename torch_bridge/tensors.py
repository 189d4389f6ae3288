"""Copying tensors, and batches of images, between PyTorch and JAX.

Every function here returns a copy, so neither side sees the other's later changes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxperturb.checks import check_images, round_to_8_bit
from jaxperturb.model.classifier import Classifier, per_channel
from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.types import AnyArray, Images

# One number for all channels, or one for each.
PerChannel = float | Sequence[float] | np.ndarray | torch.Tensor

# Pixels that lie less than half an 8-bit level outside [0, 1] are clipped, whatever their type.
_CLIPPING_MARGIN = 0.5 / 255
# Float32 pipelines differ in the order of their arithmetic, so they get a few times its epsilon.
_LEAST_EPSILON = 4 * torch.finfo(torch.float32).eps
# Unless the channel count is known, an axis longer than this is taken for a height or a width.
_MAX_CHANNELS = 4
# A batch with fewer distinct values than this, such as a blank one, may look 8-bit by chance.
_LEAST_DISTINCT_VALUES = 32


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """Copy a tensor to JAX through DLPack. For a batch of images, see `to_images`.

    Args:
        tensor: Of any shape and strides. It may need gradients, which do not follow it.

    Returns:
        An array with the same shape and values. It is on the tensor's GPU if JAX uses GPUs too,
        and otherwise on JAX's default device.

    Example:
        >>> import torch
        >>> import torch_bridge as tb
        >>> tb.to_jax(torch.arange(3.0))
        Array([0., 1., 2.], dtype=float32)
    """
    card = card_of(tensor)
    # JAX takes only compact strides, and assumes that the memory never changes.
    compact_copy = torch.empty(
        tensor.shape, dtype=tensor.dtype, device=tensor.device if card else "cpu"
    ).copy_(tensor.detach())
    if card:
        with torch.cuda.device(tensor.device):  # PyTorch exports only from its current card
            return jnp.from_dlpack(compact_copy)
    if is_gpu(default_device()):  # DLPack would need JAX's CPU backend, which may be off
        return jax.device_put(_to_numpy(compact_copy))
    return jax.device_put(jnp.from_dlpack(compact_copy), default_device())


def card_of(tensor: torch.Tensor) -> jax.Device | None:
    """Return JAX's device for the tensor's card, or None unless both frameworks use that card."""
    if not (tensor.is_cuda and default_device().platform == "gpu"):
        return None
    cards = jax.local_devices(backend="gpu")
    return next((card for card in cards if card.local_hardware_id == tensor.device.index), None)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # which PyTorch cannot hand to NumPy by itself
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def to_tensor(array: AnyArray) -> torch.Tensor:
    """Copy a JAX array to PyTorch through DLPack. For a batch of images, see `to_batch`.

    Args:
        array: Of any shape.

    Returns:
        A tensor with the same shape and values. It is on the same device if PyTorch has that, and
        otherwise on the CPU.

    Example:
        >>> import jax.numpy as jnp
        >>> import torch_bridge as tb
        >>> tb.to_tensor(jnp.arange(3.0)).cpu()
        tensor([0., 1., 2.])
    """
    if isinstance(array, jax.Array):
        device, *others = array.devices()
        if not others and not is_gpu(device):
            return torch.from_dlpack(array).clone()
        if not others and device.platform == "gpu" and torch.cuda.is_available():
            with torch.cuda.device(device.local_hardware_id):
                tensor = torch.from_dlpack(array).clone()
                # Otherwise XLA could use the array's memory again before the copy is made.
                torch.cuda.current_stream().synchronize()
            return tensor
    on_host = np.array(array)
    if on_host.dtype == jnp.bfloat16:
        return torch.from_numpy(on_host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(on_host)


def to_images(
    batch: torch.Tensor,
    model: Classifier | None = None,
    *,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> np.ndarray:
    """Turn a normalised PyTorch batch, as a DataLoader yields it, into jaxperturb's images.

    This computes `batch * std + mean`, which undoes torchvision's `Normalize`, and moves the
    channels last. It also undoes rounding: pixels just outside [0, 1] are clipped, and an image
    whose pixels are all multiples of 1/255, within the precision of the batch's type, gets exactly
    those. bfloat16 is too coarse to hold 256 levels, so there a pixel may end on a nearby level.

    Args:
        batch: (N, C, H, W) floats of any precision, on any device. It may need gradients.
        model: A Classifier whose mean and std are used. With None, the default, give them below.
        mean: What was subtracted: one number, or one for each channel. None, the default, is 0.
        std: What was divided by: one number, or one for each channel. None, the default, is 1.

    Returns:
        (N, H, W, C) float32 pixels in [0, 1], as a NumPy array.

    Raises:
        ValueError: If the batch is channels-last, if the pixels come out beyond [0, 1], or if the
            batch holds 8-bit pixels that were never normalised. Other wrong values of mean and
            std, which only lower the contrast, cannot be noticed.

    Example:
        >>> import torch
        >>> import torch_bridge as tb
        >>> batch = torch.full((2, 3, 8, 8), -1.0)
        >>> images = tb.to_images(batch, mean=(0.5, 0.75, 1.0), std=0.5)
        >>> images.shape, images[0, 0, 0].tolist()
        ((2, 8, 8, 3), [0.0, 0.25, 0.5])
    """
    means, stds = _normalization(model, mean, std)
    _check_batch_shape(batch, _channel_count(model, means, stds))
    epsilon = max(torch.finfo(batch.dtype).eps, _LEAST_EPSILON)
    values = batch.detach().to("cpu", torch.float32).movedim(1, -1).numpy()
    if not np.isfinite(values).all():
        raise ValueError("The batch holds NaN or infinite values.")
    mean_array, std_array = _channel_arrays(means, stds, values.shape[1:])

    images = np.ascontiguousarray(values * std_array + mean_array)
    low, high = images.min(), images.max()
    margin = max(_CLIPPING_MARGIN, _rounding_error(np.array([[0], [1]]), mean_array, epsilon).max())
    if low < -margin or high > 1 + margin:
        raise ValueError(
            f"With mean {means} and std {stds} the pixels span [{low:.3g}, {high:.3g}], and not "
            "[0, 1]. Pass the mean and std that the batch was normalised with. If it has been "
            "perturbed since, clamp it to valid pixels first."
        )
    images.clip(0, 1, out=images)

    is_8_bit = [_is_8_bit(image, mean_array, epsilon) for image in images]
    is_identity = not mean_array.any() and (std_array == 1).all()
    if not is_identity and not any(is_8_bit) and _are_plain_pixels(values, epsilon):
        raise ValueError(
            f"The batch holds plain 8-bit pixels in [0, 1], so it was not normalised with mean "
            f"{means} and std {stds}. Call to_images(batch) without them."
        )
    images[is_8_bit] = round_to_8_bit(images[is_8_bit])
    return images


def to_batch(
    images: Images,
    model: Classifier | None = None,
    *,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> torch.Tensor:
    """Turn jaxperturb's images into a normalised batch for a PyTorch module.

    This moves the channels first and computes `(pixels - mean) / std`, with the same result as
    torchvision's `ToTensor` and `Normalize`. It is the inverse of `to_images`.

    Args:
        images: (N, H, W, C) floats in [0, 1], or uint8.
        model: A Classifier whose mean and std are used. With None, the default, give them below.
        mean: What to subtract: one number, or one for each channel. None, the default, is 0.
        std: What to divide by: one number, or one for each channel. None, the default, is 1.

    Returns:
        A contiguous (N, C, H, W) float32 tensor on the CPU.

    Example:
        >>> import numpy as np
        >>> import torch_bridge as tb
        >>> batch = tb.to_batch(np.ones((2, 8, 8, 3)), mean=(0.5, 0.75, 1.0), std=0.5)
        >>> batch.shape, batch[0, :, 0, 0]
        (torch.Size([2, 3, 8, 8]), tensor([1.0000, 0.5000, 0.0000]))
    """
    means, stds = _normalization(model, mean, std)
    pixels = check_images(images, None)
    mean_array, std_array = _channel_arrays(means, stds, pixels.shape[1:])
    return torch.from_numpy((pixels - mean_array) / std_array).movedim(-1, 1).contiguous()


def _normalization(
    model: Classifier | None, mean: PerChannel | None, std: PerChannel | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std that the caller gave, either in a model or on their own."""
    if model is None:
        return _as_numbers("mean", mean, default=0), _as_numbers("std", std, default=1)
    if not isinstance(model, Classifier):
        raise TypeError(
            f"model is a jaxperturb.Classifier, not {type(model).__name__}. Without one, pass the "
            "normalisation by name, as mean=... and std=...."
        )
    if mean is not None or std is not None:
        raise TypeError("Pass either a model, which has its own mean and std, or those two.")
    return model.mean, model.std


def _as_numbers(name: str, values: PerChannel | None, default: float) -> tuple[float, ...]:
    if isinstance(values, torch.Tensor):
        values = values.flatten().tolist()  # NumPy cannot read a tensor on a GPU.
    return per_channel(name, default if values is None else values, None)


def _channel_arrays(
    means: Sequence[float], stds: Sequence[float], image_shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and std as float32 arrays, checked against the channels of an (H, W, C) image."""
    return (
        np.array(per_channel("mean", means, image_shape), np.float32),
        np.array(per_channel("std", stds, image_shape), np.float32),
    )


def _channel_count(
    model: Classifier | None, means: Sequence[float], stds: Sequence[float]
) -> int | None:
    """How many channels the batch should have, or None if the arguments do not say."""
    if model is not None and model.input_shape:
        return model.input_shape[2]
    count = max(len(means), len(stds))
    return count if count > 1 else None


def _check_batch_shape(batch: torch.Tensor, channels: int | None) -> None:
    """Check that `batch` is a tensor of (N, C, H, W) floats."""
    if not isinstance(batch, torch.Tensor):
        raise TypeError(f"The batch is an (N, C, H, W) tensor, not a {type(batch).__name__}.")
    if not batch.is_floating_point():
        raise TypeError(f"The batch is floats, not {batch.dtype}. Divide 8-bit pixels by 255.")
    shape = tuple(batch.shape)
    if len(shape) != 4:
        hint = " For one image, pass batch[None]." if len(shape) == 3 else ""
        raise ValueError(f"The batch has shape (N, C, H, W), not {shape}.{hint}")
    if 0 in shape:
        raise ValueError(f"The batch is empty: its shape is {shape}.")
    if shape[1] == channels:
        return
    if shape[3] == channels or shape[3] <= _MAX_CHANNELS < shape[1]:
        raise ValueError(
            f"The batch looks channels-last: {shape}. to_images takes (N, C, H, W); move the "
            "channels with batch.permute(0, 3, 1, 2)."
        )


def _rounding_error(pixels: np.ndarray, mean: np.ndarray | float, epsilon: float) -> np.ndarray:
    """A bound on how far each pixel moves when it is normalised in a type with this epsilon.

    Five numbers are rounded: the pixel, the mean, their difference, the std and the quotient.
    """
    return epsilon / 2 * (np.abs(pixels) + np.abs(mean) + 3 * np.abs(pixels - mean))


def _is_8_bit(image: np.ndarray, mean: np.ndarray | float, epsilon: float) -> bool:
    """Whether every pixel is a multiple of 1/255, apart from the rounding of its normalisation."""
    distance = np.abs(image - round_to_8_bit(image))
    return bool((distance <= _rounding_error(image, mean, epsilon)).all())


def _are_plain_pixels(values: np.ndarray, epsilon: float) -> bool:
    """Whether a batch surely holds 8-bit pixels in [0, 1], as `ToTensor` alone leaves them."""
    return (
        values.min() >= 0
        and values.max() <= 1
        and all(_is_8_bit(image, 0, epsilon) for image in values)
        and len(np.unique(values)) >= _LEAST_DISTINCT_VALUES
    )
