"""The discrete wavelet transform with Daubechies' filters (Daubechies, 1988) and zero padding."""

from dataclasses import dataclass
from functools import cache
from math import comb, prod

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.ops.frames import Frame
from jaxperturb.ops.windows import Pair

MOST_ORDER, MOST_LEVELS = 10, 16


@cache
def _filters(order: int) -> np.ndarray:
    """The (2, 2·order) low-pass and high-pass, by spectral factorisation."""
    roots = np.roots([comb(order - 1 + k, k) for k in reversed(range(order))]).astype(complex)
    # Each root y = (2 − z − 1/z) / 4 has two z. The filter takes the one inside the circle.
    pairs = [np.roots([1, 4 * y - 2, 1]) for y in roots]
    low = np.real(np.poly([*[-1] * order, *(min(pair, key=abs) for pair in pairs)]))
    low *= np.sqrt(2) / low.sum()
    return np.stack([low, low[::-1] * (-1) ** np.arange(len(low))])


def _halved(length: int, order: int) -> int:
    return (length + 2 * order - 1) // 2


def _analysis_matrix(length: int, order: int) -> np.ndarray:
    """The low-pass rows above the high-pass ones. Its transpose is its left inverse."""
    filters, outputs = _filters(order), np.arange(_halved(length, order))
    taps = np.arange(length) - 2 * outputs[:, None] + 2 * order - 2
    is_in_filter = (taps >= 0) & (taps < 2 * order)
    return np.float32(filters.take(taps, 1, mode="clip") * is_in_filter).reshape(-1, length)


def _on_both_axes(rows: np.ndarray, planes: Array, columns: np.ndarray) -> Array:
    return jnp.einsum("ih,chw,jw->cij", rows, planes, columns, precision="highest")


@dataclass(frozen=True)
class Wavelets(Frame):
    """The wavelet transform of images of one size, as PyWavelets' `wavedec2` in mode "zero".

    Each colour's coefficients are one flat row: the low-pass, and then the horizontal, vertical
    and diagonal details of each level, from coarse to fine.

    Attributes:
        size: The images' (H, W).
        levels: How often the image is halved.
        order: The number of vanishing moments. 1 is Haar's wavelet, and 3 is "db3".

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> wavelets = jp.Wavelets((8, 8), levels=2, order=1)
        >>> image = np.random.default_rng(0).random((8, 8, 3), np.float32)
        >>> coefficients = wavelets.analyse(image)
        >>> [group.shape for group in wavelets.split(coefficients)]
        [(3, 2, 2), (3, 3, 2, 2), (3, 3, 4, 4)]
        >>> np.allclose(wavelets.synthesise(coefficients), image, atol=1e-5)
        True
    """

    levels: int = 5
    order: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_setting("levels", MOST_LEVELS)
        self._check_setting("order", MOST_ORDER)

    def _sizes(self) -> list[Pair]:
        """The image's size, and then that of each level from fine to coarse."""
        sizes = [self.size]
        for _ in range(self.levels):
            height, width = sizes[-1]
            sizes.append((_halved(height, self.order), _halved(width, self.order)))
        return sizes

    @property
    def group_shapes(self) -> list[tuple[int, ...]]:
        coarse_to_fine = self._sizes()[:0:-1]
        return [coarse_to_fine[0], *((3, *size) for size in coarse_to_fine)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(prod, self.group_shapes)),)

    def analyse(self, image: ArrayLike) -> Array:
        low, details = self._planes(image), list[Array]()
        for size in self._sizes()[:-1]:
            rows, columns = (_analysis_matrix(side, self.order) for side in size)
            top, bottom = jnp.split(_on_both_axes(rows, low, columns), 2, 1)
            (low, vertical), (horizontal, diagonal) = jnp.split(top, 2, 2), jnp.split(bottom, 2, 2)
            details = [horizontal, vertical, diagonal, *details]
        return jnp.concatenate([band.reshape(len(band), -1) for band in (low, *details)], 1)

    def synthesise(self, coefficients: ArrayLike) -> Array:
        low, *levels = self.split(coefficients)
        for details, size in zip(levels, self._sizes()[-2::-1], strict=True):
            horizontal, vertical, diagonal = jnp.unstack(details, axis=1)
            rows, columns = (_analysis_matrix(side, self.order).T for side in size)
            low = _on_both_axes(rows, jnp.block([[low, vertical], [horizontal, diagonal]]), columns)
        return jnp.moveaxis(low, 0, 2)
