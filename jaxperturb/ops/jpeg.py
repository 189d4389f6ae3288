"""What baseline JPEG does to an image, with libjpeg's defaults, as plain arithmetic."""

from io import BytesIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.ops.nonsmooth import straight_through

_BLOCK = 8
# From red, green and blue to luma and the two colour differences (ITU-R BT.601).
_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YCC = np.stack([_LUMA, ([0, 0, 1] - _LUMA) / 1.772, ([1, 0, 0] - _LUMA) / 1.402], 1)
# The orthonormal cosine transform, with a row for each frequency.
_COSINES = np.cos(np.pi * np.outer(np.arange(_BLOCK), np.arange(_BLOCK) + 0.5) / _BLOCK)
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True)


def quantization_steps(quality: int) -> np.ndarray:
    """The (2, 8, 8) steps of luma and of colour that libjpeg takes at this quality."""
    from PIL import Image

    file = BytesIO()
    Image.new("RGB", (_BLOCK, _BLOCK)).save(file, "JPEG", quality=quality)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return np.array([tables[0], tables[1]], np.float32).reshape(2, _BLOCK, _BLOCK)


def _padded(planes: Array, multiple: int) -> Array:
    """Repeat the last row and column of (..., H, W), up to multiples of this."""
    widths = [(0, -length % multiple) for length in planes.shape[-2:]]
    return jnp.pad(planes, [(0, 0)] * (planes.ndim - 2) + widths, "edge")


def _quantized(planes: Array, steps: np.ndarray) -> Array:
    """Round the cosine transform of each block of (N, H, W) levels, which are centred on 0."""
    count, height, width = planes.shape
    padded, cosines = _padded(planes, _BLOCK), np.float32(_COSINES)
    blocks = padded.reshape(count, -1, _BLOCK, padded.shape[2] // _BLOCK, _BLOCK)
    spectra = jnp.einsum("ui,nrics,vs->nrcuv", cosines, blocks, cosines, precision="highest")
    steps = steps[None, None, None]
    spectra = straight_through(spectra, jnp.round(spectra / steps) * steps)
    blocks = jnp.einsum("ui,nrcuv,vs->nrics", cosines, spectra, cosines, precision="highest")
    return blocks.reshape(padded.shape)[:, :height, :width]


def _as_bytes(levels: Array) -> Array:
    """Round and clip levels that are centred on 0. Gradients pass both unchanged."""
    return straight_through(levels, jnp.clip(jnp.round(levels), -128, 127))


def jpeg(images: Array, quality: int) -> Array:
    """Compress and decompress (N, H, W, 1 or 3) pixels. Gradients pass every rounding unchanged.

    Colour is kept at half the resolution (4:2:0).
    """
    count, height, width, channels = images.shape
    luma_steps, colour_steps = quantization_steps(quality)
    levels = _as_bytes(images * 255 - 128)
    if channels == 1:
        return (_as_bytes(_quantized(levels[..., 0], luma_steps))[..., None] + 128) / 255
    planes = _as_bytes(
        jnp.einsum("nhwc,ck->knhw", levels, np.float32(_TO_YCC), precision="highest")
    )
    luma = _as_bytes(_quantized(planes[0], luma_steps))
    even = _padded(planes[1:].reshape(2 * count, height, width), 2)
    halved = even.reshape(2 * count, -1, 2, even.shape[2] // 2, 2).mean((2, 4))
    halved = _as_bytes(_quantized(_as_bytes(halved), colour_steps))
    colour = jax.image.resize(halved, even.shape, "bilinear")[:, :height, :width]
    planes = jnp.concatenate([luma[None], colour.reshape(2, count, height, width)])
    to_rgb = np.float32(np.linalg.inv(_TO_YCC))
    return (_as_bytes(jnp.einsum("knhw,kc->nhwc", planes, to_rgb, precision="highest")) + 128) / 255
