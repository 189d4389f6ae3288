"""An undecimated, periodic shearlet transform, defined in the Fourier domain.

It has the bands of ShearLab (Kutyniok, Lim and Reisenhofer, 2016), and Meyer's windows as in the
FFST (Häuser and Steidl, 2014). Their squares sum to 1 at any size, which makes the inverse exact.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.frames import Frame
from jaxperturb.ops.windows import Pair, total

MOST_SCALES = 6


def _smooth_step(t: np.ndarray) -> np.ndarray:
    """Meyer's rise from 0 to 1. Its values at t and 1 − t sum to 1."""
    t = t.clip(0, 1)
    return t**4 * (35 - 84 * t + 70 * t**2 - 20 * t**3)


def _direction_count(scale: int) -> int:
    return 8 * 2 ** (scale // 2)


@lru_cache(maxsize=4)
def _spectra(size: Pair, scales: int) -> np.ndarray:
    """Each band's real filter, at the (H, W // 2 + 1) frequencies of a real FFT."""
    down, across = np.meshgrid(*(2 * np.fft.fftfreq(side) for side in size), indexing="ij")
    radius = np.maximum(abs(down), abs(across))
    # The slope, continued through the second cone. It has a period of 4.
    is_flat = abs(across) >= abs(down)
    ratio = np.where(is_flat, down, across) / np.where(radius, np.where(is_flat, across, down), 1)
    slope = np.where(is_flat, ratio, 2 - ratio)

    edges = [_smooth_step(1.5 * 2 ** (scales - scale) * radius - 1) for scale in range(scales)]
    passed = [*(np.cos(np.pi / 2 * edge) ** 2 for edge in edges), np.ones(size)]
    powers = [passed[0]]
    for scale in range(scales):
        count, ring = _direction_count(scale), passed[scale + 1] - passed[scale]
        for direction in range(count):
            offset = (count / 4 * slope - direction + count / 2) % count - count / 2
            powers.append(ring * _smooth_step(1 - abs(offset)))
    # Only a filter that is even gives real coefficients. These are, but for the highest frequency.
    mirrored = np.roll(np.flip(powers, (1, 2)), 1, (1, 2))
    even = ((np.stack(powers) + mirrored) / 2).clip(0)
    return np.sqrt(even[..., : size[1] // 2 + 1]).astype(np.float32)


@dataclass(frozen=True)
class Shearlets(Frame):
    """The shearlet transform of images of one size. It is a Parseval frame, so it keeps energy.

    Each colour has (bands, H, W) coefficients: the low-pass, and then the directions of each scale
    from coarse to fine. Four scales have 8, 8, 16 and 16 directions, which makes 49 bands.

    Attributes:
        size: The images' (H, W).
        scales: The number of octaves above the low-pass.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> shearlets = jp.Shearlets((9, 12), scales=2)
        >>> image = np.random.default_rng(0).random((9, 12, 3), np.float32)
        >>> shearlets.analyse(image).shape
        (3, 17, 9, 12)
        >>> np.allclose(shearlets.synthesise(shearlets.analyse(image)), image, atol=1e-5)
        True
    """

    scales: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("scales", MOST_SCALES)

    @property
    def group_shapes(self) -> list[tuple[int, ...]]:
        return [self.size, *((_direction_count(s), *self.size) for s in range(self.scales))]

    @property
    def shape(self) -> tuple[int, ...]:
        return 1 + sum(map(_direction_count, range(self.scales))), *self.size

    def analyse(self, image: ArrayLike) -> Array:
        spectrum = jnp.fft.rfft2(self._planes(image))
        return jnp.fft.irfft2(spectrum[:, None] * _spectra(self.size, self.scales)[None], self.size)

    def synthesise(self, coefficients: ArrayLike) -> Array:
        bands = jnp.fft.rfft2(self._checked(coefficients))
        spectrum = (bands * _spectra(self.size, self.scales)[None]).sum(1)
        return jnp.moveaxis(jnp.fft.irfft2(spectrum, self.size), 0, 2)

    def blend(self, mask: Array, coefficients: Array, fill: Array) -> Array:
        if is_gpu(default_device()):
            return super().blend(mask, coefficients, fill)
        return _blend_by_band(self, mask, self._checked(coefficients), fill)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blend_by_band(frame: Shearlets, mask: Array, coefficients: Array, fill: Array) -> Array:
    """`blend`, with one band at a time in the CPU's cache."""
    spectra = jnp.asarray(_spectra(frame.size, frame.scales))

    def add_band(band: Array, total: Array) -> Array:
        kept = mask[band][None]
        mixed = kept * coefficients[:, band] + (1 - kept) * fill[:, band]
        return total + spectra[band][None] * jnp.fft.rfft2(mixed)

    zeros = jnp.zeros(
        (len(coefficients), *spectra.shape[1:]), jnp.result_type(mask, coefficients, fill, 1j)
    )
    spectrum = lax.fori_loop(0, len(mask), add_band, zeros)
    return jnp.moveaxis(jnp.fft.irfft2(spectrum, frame.size), 0, 2)


def _blend_forward(frame: Shearlets, *arrays: Array) -> tuple[Array, tuple[Array, ...]]:
    return _blend_by_band(frame, *arrays), arrays


def _blend_backward(frame: Shearlets, arrays: tuple[Array, ...], gradient: Array) -> tuple:
    """The transpose of the synthesis is the analysis."""
    mask, coefficients, fill = arrays
    spectra = jnp.asarray(_spectra(frame.size, frame.scales))
    spectrum = jnp.fft.rfft2(jnp.moveaxis(gradient, 2, 0))

    def of_band(band: Array) -> tuple[Array, Array, Array]:
        slope, kept = jnp.fft.irfft2(spectra[band][None] * spectrum, frame.size), mask[band][None]
        of_mask = total(list(slope * (coefficients[:, band] - fill[:, band])))
        of_fill = (1 - kept) * (slope if len(fill) > 1 else slope.sum(0, keepdims=True))
        return of_mask, kept * slope, of_fill

    of_mask, *others = lax.map(of_band, jnp.arange(len(mask)))
    return of_mask, *(other.swapaxes(0, 1) for other in others)


_blend_by_band.defvjp(_blend_forward, _blend_backward)
