"""Reading saliency maps in the shapes that other libraries give them, and ranking their pixels."""

from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import to_numpy
from jaxperturb.types import AnyArray, HasArrayMethod

# (N, h, w) numbers; or with channels, as Captum's (N, C, h, w) or our own (N, h, w, C).
Maps: TypeAlias = AnyArray | HasArrayMethod | Sequence[AnyArray | HasArrayMethod]


def check_maps(maps: Maps, images_shape: Sequence[int]) -> np.ndarray:
    """Return maps of any resolution for (N, H, W, C) images as float32 (N, h, w, channels)."""
    count, height, width, channels = images_shape
    array = to_numpy(maps)
    wrong_shape = ValueError(
        f"maps are ({count}, h, w), or have 1 or {channels} channels as (N, C, h, w) or "
        f"(N, h, w, C), not {array.shape}. Sum a layer's channels first."
    )
    if array.ndim not in (3, 4) or len(array) != count or not array.size:
        raise wrong_shape
    if array.dtype.kind not in "biuf":
        raise TypeError(f"maps are numbers, not {array.dtype}.")
    if not np.isfinite(array).all():
        raise ValueError("The maps hold NaN or infinite values.")
    array = array.astype(np.float32, copy=False)
    if array.ndim == 3:
        return array[..., None]
    may_be_first, may_be_last = (array.shape[axis] in (1, channels) for axis in (1, 3))
    is_surely_last = may_be_last and array.shape[1:3] == (height, width)
    if may_be_first and not is_surely_last:
        return np.moveaxis(array, 1, 3)
    if may_be_last:
        return array
    raise wrong_shape


def ranks(saliency: Array) -> Array:
    """Rank the (H, W) pixels from 0, the most salient first. Ties fall in a fixed random order."""
    shuffled = np.random.default_rng(0).permutation(saliency.size)
    order = jnp.asarray(shuffled)[jnp.argsort(-saliency.ravel()[shuffled], stable=True)]
    places = jnp.arange(saliency.size, dtype=jnp.int32)
    return jnp.zeros_like(places).at[order].set(places).reshape(saliency.shape)
