"""Checks of what users pass in. Values are checked on the host, so only drivers check them."""

from collections.abc import Collection, Sequence
from math import inf, isfinite
from numbers import Integral
from typing import Any

import jax
import numpy as np

# Room for rounding in the user's own arithmetic.
RANGE_TOLERANCE = 1e-5


class NotFiniteError(FloatingPointError, ValueError):
    """The model gives NaN or infinity on one image."""

    def __init__(self, cause: str, image: Any) -> None:
        super().__init__(cause, image)
        self.cause = cause

    def __str__(self) -> str:
        return "{} for image {}.".format(*self.args)


def check_image_shape(shape: Sequence[int], expected: Sequence[int] | None) -> None:
    """`shape` is that of a batch or of one image; `expected` is the model's (H, W, C), if known."""
    shape = tuple(shape)
    if len(shape) < 3:
        raise ValueError(f"Images have shape (N, H, W, C), not {shape}.")
    if expected is not None and shape[-3:] == tuple(expected):
        return
    first, _, last = shape[-3:]
    if first == expected[2] != last if expected else first <= 4 < last:
        raise ValueError(
            f"The images look channels-first: {shape}. jaxperturb takes (N, H, W, C); move the "
            "channels with images.transpose(0, 2, 3, 1), or permute(0, 2, 3, 1) in PyTorch."
        )
    if expected is not None:
        raise ValueError(
            f"The model takes images of (H, W, C) = {tuple(expected)}, not {shape[-3:]}. Fit them "
            "with load_images, or convert the model with another input_shape."
        )


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_images(images: Any, expected: Sequence[int] | None) -> np.ndarray:
    """A float32 (N, H, W, C) array in [0, 1], from floats or uint8."""
    if is_traced(images):
        raise TypeError(
            "This function runs on the host, and cannot be traced. Under jit, vmap or grad, use "
            "model.apply and a method's init and step."
        )
    array = np.asarray(images)
    if array.shape[:1] == (0,):
        raise ValueError("There are no images.")
    if array.dtype.kind in "SUO":
        raise TypeError("Images are an array (N, H, W, C). Read files with load_images first.")
    if array.ndim != 4:
        hint = " For one image, pass image[None]." if array.ndim == 3 else ""
        raise ValueError(f"Images have shape (N, H, W, C), not {array.shape}.{hint}")
    check_image_shape(array.shape, expected)
    if array.dtype == np.uint8:
        return array / np.float32(255)
    if array.dtype.kind in "iub":
        raise TypeError(f"Images are floats in [0, 1] or uint8, not {array.dtype}.")
    array = array.astype(np.float32, copy=False)
    low, high = array.min(), array.max()
    if not (isfinite(low) and isfinite(high)):
        raise ValueError("The images hold NaN or infinite values.")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        cause = (
            "They look already normalised; pass plain pixels, since the model normalises by itself."
            if low < -RANGE_TOLERANCE
            else "If they run to 255, divide by 255 or pass them as uint8."
        )
        raise ValueError(f"Pixels must lie in [0, 1], but span [{low:.3g}, {high:.3g}]. {cause}")
    return array


def is_8_bit(pixels: np.ndarray) -> np.ndarray:
    """For each image, whether a PNG can hold it."""
    levels = pixels.reshape(len(pixels), -1) * 255
    return np.abs(levels - np.rint(levels)).max(1) < 1e-4


def round_to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """In NumPy, so that the bits are those that a file gives, whatever XLA makes of `/`."""
    return np.rint(pixels * 255) / np.float32(255)


def as_pixels(images: Any) -> jax.Array:
    """Floats, from floats or uint8 that may be traced."""
    images = jax.numpy.asarray(images)
    return images.astype(np.float32) / 255 if images.dtype == np.uint8 else images


def check_logits(logits: Any, head: Any) -> np.ndarray:
    logits = np.asarray(logits)
    if not (usable := np.isfinite(logits.max(1))).all():
        raise NotFiniteError("The model's logits are NaN or infinite", usable.argmin())
    head.check_logits(logits)
    return logits


def check_per_image(name: str, values: Any, count: int) -> np.ndarray:
    """One value for each image, from that or from one value for all."""
    array = np.asarray(values)
    if array.shape not in ((), (count,)):
        raise ValueError(f"{name} has shape {array.shape}, but there are {count} images.")
    return np.broadcast_to(array, (count,))


def check_ids(ids: Any, count: int) -> np.ndarray:
    array = np.arange(count) if ids is None else check_per_image("ids", ids, count)
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32:
        raise ValueError("ids are whole numbers from 0 to 2**32 - 1.")
    return array.astype(np.uint32)


def typed_key(key: Any) -> jax.Array:
    """From keys of either of JAX's styles, or from a seed."""
    if isinstance(key, Integral):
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


def check_key(key: Any) -> jax.Array:
    key = typed_key(key)
    if key.shape:
        raise ValueError(f"key is one key, not {key.shape} of them; images differ by their ids.")
    return key


def check_count(name: str, value: Any, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} is a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any, least: float = 0, most: float = inf) -> float:
    return float(check_numbers(name, value, least, most, rank=0))


def check_numbers(
    name: str, value: Any, least: float = 0, most: float = inf, rank: int = 1
) -> np.ndarray:
    """A number, or a list of them."""
    array = np.asarray(value)
    if (
        array.ndim > rank
        or array.dtype.kind not in "iuf"
        or not (np.isfinite(array) & (least <= array) & (array <= most)).all()
    ):
        bounds = f"of at least {least:g}" if most == inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} is a number {bounds}, not {value!r}.")
    return array


def check_boxes(owner: str, boxes: Any, order: str = "x0, y0, x1, y1") -> np.ndarray:
    """(K, 4) from one box or a list. `order` names the corners, the nearer one first."""
    try:
        corners = np.asarray(boxes, np.float64)
    except (TypeError, ValueError):
        corners = np.array(np.nan)
    is_misshapen = corners.size and (corners.ndim > 2 or corners.shape[-1:] != (4,))
    if is_misshapen or not np.isfinite(corners).all():
        raise ValueError(f"The boxes of {owner} are not lists of four numbers: {order}.")
    corners = corners.reshape(-1, 4)
    if len(backwards := corners[(corners[:, 2:] < corners[:, :2]).any(1)]):
        raise ValueError(
            f"The box {backwards[0].tolist()} of {owner} ends before it starts. A box is two "
            f"corners ({order}), not a corner and a size."
        )
    return corners


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + rest or "nothing"
