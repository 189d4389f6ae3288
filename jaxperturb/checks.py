"""Checks of what users pass in. They need concrete values, so they run on the host."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf, isfinite
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxperturb.types import Ids, Images, Key

# Room for rounding in the user's own arithmetic.
RANGE_TOLERANCE = 1e-5
# An axis of at most this length is taken for channels, where the model does not say.
_MOST_CHANNELS = 4
# How a large batch's check is split among threads.
_MAX_THREADS = 8
_BYTES_PER_THREAD = 2**23
_NAMES_IN_MESSAGE = 4


class NotFiniteError(FloatingPointError, ValueError):
    """The model gives NaN or infinity on one image."""

    def __init__(self, cause: str, image: int | np.integer) -> None:
        super().__init__(cause, image)
        self.cause = cause

    def __str__(self) -> str:
        return "{} for image {}.".format(*self.args)


class EightBit(np.ndarray):
    """uint8 pixels. The type tells them from a user's other bytes, which must stay as they are."""


def is_traced(*trees: object) -> bool:
    """Whether any of these values is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def without_tensors(values: Any) -> Any:
    """Replace a PyTorch tensor, or each one in a list, by a NumPy array. Other values stay.

    NumPy cannot read a tensor that needs gradients, lies on a GPU or is bfloat16.
    """
    if isinstance(values, list | tuple):
        return [without_tensors(value) for value in values]
    if not hasattr(values, "requires_grad"):
        return values
    tensor = values.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def to_numpy(values: object) -> np.ndarray:
    """`np.asarray`, which also reads any PyTorch tensor."""
    return np.asarray(without_tensors(values))


def _looks_channels_first(shape: Sequence[int], expected: Sequence[int] | None) -> bool:
    first, _, last = shape[-3:]
    if expected is None:
        return first <= _MOST_CHANNELS < last
    channels = expected[2]
    return first == channels and last != channels


def check_image_shape(shape: Sequence[int], expected: Sequence[int] | None) -> None:
    """Check the shape of a batch or of one image. `expected` is the model's (H, W, C), if known."""
    shape = tuple(shape)
    if len(shape) < 3:
        raise ValueError(f"Images have shape (N, H, W, C), not {shape}.")
    if expected is not None and shape[-3:] == tuple(expected):
        return
    if _looks_channels_first(shape, expected):
        raise ValueError(
            f"The images look channels-first: {shape}. jaxperturb takes (N, H, W, C). Move the "
            "channels with images.transpose(0, 2, 3, 1). For a normalised PyTorch batch, use "
            "torch_bridge.to_images(batch, model)."
        )
    if expected is not None:
        raise ValueError(
            f"The model takes images of (H, W, C) = {tuple(expected)}, not {shape[-3:]}. Fit them "
            "with load_images, or convert the model with another input_shape."
        )


def _largest(values: np.ndarray) -> np.uint32:
    """Return the maximum. One core would keep a card waiting, so several share a large array."""
    threads = min(_MAX_THREADS, values.nbytes // _BYTES_PER_THREAD, len(values))
    if threads < 2:
        return values.max()
    with ThreadPoolExecutor(threads) as executor:
        return np.max(list(executor.map(np.max, np.array_split(values, threads))))


def _check_range(pixels: np.ndarray) -> None:
    # Read as integers, the floats from 0 to 1 come before all others. That takes one pass, not two.
    if _largest(pixels.view(np.uint32)) <= np.float32(1).view(np.uint32):
        return
    low, high = pixels.min(), pixels.max()
    if not (isfinite(low) and isfinite(high)):
        raise ValueError("The images hold NaN or infinite values.")
    if low < -RANGE_TOLERANCE:
        cause = (
            "They look already normalised. Pass plain pixels, since the model normalises by "
            "itself; torch_bridge.to_images undoes a normalisation."
        )
    elif high > 1 + RANGE_TOLERANCE:
        cause = "If they run to 255, divide by 255 or pass them as uint8."
    else:
        return
    raise ValueError(f"Pixels must lie in [0, 1], but span [{low:.3g}, {high:.3g}]. {cause}")


def check_images(images: Images, expected: Sequence[int] | None) -> np.ndarray:
    """Return floats or uint8 as a float32 (N, H, W, C) array in [0, 1], or say why they are not."""
    return as_floats(check_compact_images(images, expected))


def check_compact_images(images: Images, expected: Sequence[int] | None) -> np.ndarray:
    """Like `check_images`, but uint8 is returned as `EightBit`, which is a quarter of the size."""
    if is_traced(images):
        raise TypeError(
            "This function runs on the host, and cannot be traced. Under jit, vmap or grad, use "
            "model.apply and a method's init and step."
        )
    array = to_numpy(images)
    if array.shape[:1] == (0,):
        raise ValueError("There are no images.")
    if array.dtype.kind in "SUO":
        raise TypeError("Images are an array (N, H, W, C). Read files with load_images first.")
    if array.ndim != 4:
        hint = " For one image, pass image[None]." if array.ndim == 3 else ""
        raise ValueError(f"Images have shape (N, H, W, C), not {array.shape}.{hint}")
    check_image_shape(array.shape, expected)
    if array.dtype == np.uint8:
        return array.view(EightBit)
    if array.dtype.kind in "iub":
        raise TypeError(f"Images are floats in [0, 1] or uint8, not {array.dtype}.")
    array = array.astype(np.float32, copy=False)
    _check_range(array)
    return array


def as_floats(pixels: object) -> np.ndarray:
    """Return checked pixels, which are floats or uint8, as floats on the host."""
    array = np.asarray(pixels)
    return array / np.float32(255) if array.dtype == np.uint8 else array


def levels_to_pixels(levels: jax.Array) -> jax.Array:
    """Divide uint8 by 255. A table gives NumPy's quotients, which XLA may round differently."""
    return jnp.take(as_floats(np.arange(256, dtype=np.uint8)), levels, mode="clip")


def is_8_bit(pixels: np.ndarray) -> np.ndarray:
    """For each image, whether a PNG can hold it."""
    if pixels.dtype == np.uint8:
        return np.ones(len(pixels), bool)
    levels = pixels.reshape(len(pixels), -1) * 255
    return np.abs(levels - np.rint(levels)).max(1) < 1e-4


def round_to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Round as a PNG would. NumPy divides, since XLA may round the quotient differently."""
    return np.rint(pixels * 255) / np.float32(255)


def as_pixels(images: object) -> jax.Array:
    """Return floats or uint8, which may be traced, as floats. The values are not checked."""
    array = jnp.asarray(without_tensors(images))
    return array.astype(np.float32) / 255 if array.dtype == np.uint8 else array


def check_per_image(name: str, values: object, count: int) -> np.ndarray:
    """Return one value for each image, from that or from one value for all."""
    array = to_numpy(values)
    if array.shape not in ((), (count,)):
        raise ValueError(f"{name} has shape {array.shape}, but there are {count} images.")
    return np.broadcast_to(array, (count,))


def check_ids(ids: Ids | None, count: int) -> np.ndarray:
    """Return each image's id as uint32. By default it is the image's position."""
    array = np.arange(count) if ids is None else check_per_image("ids", ids, count)
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32:
        raise ValueError("ids are whole numbers from 0 to 2**32 - 1.")
    return array.astype(np.uint32)


def typed_key(key: Key) -> jax.Array:
    """Return typed keys, from a seed or from keys in either of JAX's two styles."""
    if isinstance(key, int | np.integer):
        # JAX would drop all but the last 32 bits of a seed, or not, depending on `jax_enable_x64`.
        high, low = divmod(check_count("A seed", key, -(2**31), 2**64 - 1), 2**32)
        first = jax.random.key(np.uint32(low))
        return jax.random.fold_in(first, np.uint32(high)) if high > 0 else first
    dtype = getattr(key, "dtype", np.float32)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype != np.uint32:
        raise TypeError(f"key is a JAX random key or a whole number, not {key!r}.")
    return jax.random.wrap_key_data(key)


def check_key(key: Key) -> jax.Array:
    """Return the one typed key of a call."""
    key = typed_key(key)
    if key.shape:
        raise ValueError(f"key is one key, not {key.shape} of them; images differ by their ids.")
    return key


def check_count(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} is a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_number(name: str, value: object, least: float = 0, most: float = inf) -> float:
    return float(check_numbers(name, value, least, most, rank=0))


def check_numbers(
    name: str, value: object, least: float = 0, most: float = inf, rank: int = 1
) -> np.ndarray:
    """Return finite numbers within the bounds, as an array of at most `rank` axes."""
    array = to_numpy(value)
    is_numeric = array.ndim <= rank and array.dtype.kind in "iuf"
    if not (is_numeric and (np.isfinite(array) & (least <= array) & (array <= most)).all()):
        bounds = f"of at least {least:g}" if most == inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} is a number {bounds}, not {value!r}.")
    return array


def check_boxes(owner: str, boxes: object, order: str = "x0, y0, x1, y1") -> np.ndarray:
    """Return one box or a list of them as (K, 4). `order` names the four numbers, for errors."""
    not_boxes = ValueError(f"The boxes of {owner} are not lists of four numbers: {order}.")
    try:
        corners = np.asarray(without_tensors(boxes), np.float64)
    except (TypeError, ValueError):
        raise not_boxes from None
    is_misshapen = corners.size and (corners.ndim > 2 or corners.shape[-1:] != (4,))
    if is_misshapen or not np.isfinite(corners).all():
        raise not_boxes
    corners = corners.reshape(-1, 4)
    backwards = corners[(corners[:, 2:] < corners[:, :2]).any(1)]
    if len(backwards):
        raise ValueError(
            f"The box {backwards[0].tolist()} of {owner} ends before it starts. A box is two "
            f"corners ({order}), not a corner and a size."
        )
    return corners


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")


def some(names: Sequence[str]) -> str:
    """List the first few names for a message, and count the others."""
    if not names:
        return "nothing"
    shown, hidden = ", ".join(names[:_NAMES_IN_MESSAGE]), len(names) - _NAMES_IN_MESSAGE
    return f"{shown} and {hidden} more" if hidden > 0 else shown
