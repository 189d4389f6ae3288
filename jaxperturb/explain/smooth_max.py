"""The smooth masks of extremal perturbations, and their area term.

The mask has one parameter for each cell of `step` × `step` pixels. A pixel's value is a smooth
maximum over the parameters near it, each weighted by its distance. Below, a *tap* is one of those
nearby parameters, and a *phase* is a pixel's place within its cell.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, isqrt

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.levels import least_level
from jaxperturb.ops.windows import Pair, ceil_div, total

# The inverse temperature of the softmax.
_COLDNESS = 20


def _in_rows(x: Array) -> Array:
    """Arrange the taps as their square, so that a loop can take one unrolled row at a time."""
    return x.reshape(isqrt(len(x)), -1, *x.shape[1:])


def _softmax_pool(weights: Array, values: Array) -> tuple[Array, Array]:
    """Σ v·softmax(20v) over taps, and its normaliser, where v = weights[tap, phase]·values[tap]."""
    if is_gpu(default_device()):  # where each sum is one kernel that stores none of its terms
        products = weights[:, :, None] * values[:, None]
        odds = jnp.exp(_COLDNESS * products)
        return (products * odds).sum(0) / odds.sum(0), odds.sum(0)

    def add_row(sums: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, None]:
        row_weights, row_values = row
        odds = materialize(jnp.exp(_COLDNESS * row_weights[:, :, None] * row_values[:, None]))
        terms = [w[:, None] * v[None] * e for w, v, e in zip(*row, odds, strict=True)]
        return (sums[0] + total(terms), sums[1] + total(list(odds))), None

    zeros = jnp.zeros((weights.shape[1], values.shape[1]), values.dtype)
    (weighted, normaliser), _ = lax.scan(
        add_row, (zeros, zeros), (_in_rows(weights), _in_rows(values))
    )
    return weighted / normaliser, normaliser


@jax.custom_vjp
def _smooth_max(weights: Array, values: Array) -> Array:
    """(taps, phases) and (taps, cells) to (phases, cells). Only `values` has a gradient."""
    return _softmax_pool(weights, values)[0]


def _forward(weights: Array, values: Array) -> tuple[Array, tuple[Array, ...]]:
    pooled, normaliser = _softmax_pool(weights, values)
    return pooled, (weights, values, pooled, normaliser)


def _backward(kept: tuple[Array, ...], gradient: Array) -> tuple[None, Array]:
    """The custom VJP. It takes the exponentials again, which is faster than storing them."""
    weights, values, pooled, normaliser = kept

    def from_phase(weight: Array, scaled_gradient: Array, offset: Array) -> Array:
        logit = _COLDNESS * weight[:, None] * values
        return scaled_gradient[None] * weight[:, None] * jnp.exp(logit) * (offset[None] + logit)

    phases = materialize((weights.T, gradient / normaliser, 1 - _COLDNESS * pooled))
    if is_gpu(default_device()):
        return None, jax.vmap(from_phase)(*phases).sum(0)
    return None, materialize(total(list(map(from_phase, *phases))))


_smooth_max.defvjp(_forward, _backward)


@dataclass(frozen=True)
class Lattice:
    """Parameters every `step` pixels of an image of `size`, each of which reaches about `sigma`.

    TorchRay's lattice ends at the image's border. A pixel there has fewer middling neighbours, so
    its smooth maximum is a little higher, and the area term takes the corners for the mask before
    the model has had a say. A `periodic` lattice also fills the margin, and its opposite sides
    meet there. Every parameter then has the same neighbourhood.
    """

    size: Pair
    step: int
    sigma: float
    periodic: bool = False

    @property
    def shape(self) -> Pair:
        margins = 2 * round(self.sigma) if self.periodic else 0
        height, width = (ceil_div(side + margins, self.step) for side in self.size)
        return height, width

    @property
    def _taps(self) -> int:
        return 2 * (1 + ceil(self.sigma / self.step)) + 1

    @property
    def _padding(self) -> int:
        return 1 + ceil(2 * self.sigma / self.step)

    @cached_property
    def _weights(self) -> np.ndarray:
        """(taps², step²): how much a parameter counts at each pixel of a cell."""
        places = self.sigma + self.step * (np.arange(self._taps) - self._padding)
        gaps = np.arange(self.step)[None] - places[:, None]
        distance = np.hypot(gaps[:, None, :, None], gaps[None, :, None, :]) / self.sigma
        weights = np.exp(-2 * np.maximum(distance - 0.5, 0) ** 2)
        return weights.reshape(self._taps**2, -1).astype(np.float32)

    def spread(self, parameters: Array) -> Array:
        """The mask, with a margin around the image."""
        taps = self._taps
        if self.periodic:
            padded = jnp.pad(parameters, (self._padding, taps - 1 - self._padding), "wrap")
        else:
            padded = jnp.pad(parameters, self._padding)
        padded = materialize(padded)
        rows, columns = (side - taps + 1 for side in padded.shape)
        views = [padded[i : i + rows, j : j + columns] for i in range(taps) for j in range(taps)]
        values = materialize(jnp.stack(views).reshape(taps**2, -1))
        pooled = _smooth_max(jnp.asarray(self._weights), values)
        cells = pooled.reshape(self.step, self.step, rows, columns).transpose(2, 0, 3, 1)
        whole = cells.reshape(rows * self.step, columns * self.step)
        if self.periodic:
            return whole
        return whole[: len(whole) - self.step + 1, : whole.shape[1] - self.step + 1]

    def fraction_of_spread(self, area: Array, spread: Array) -> Array:
        """What `area_error` needs for `area` of the image. TorchRay counts the margin as image."""
        return area * (self.size[0] * self.size[1] / spread.size) if self.periodic else area

    def crop(self, spread: Array) -> Array:
        """The mask without its margin."""
        margin = round(self.sigma)
        return spread[margin : margin + self.size[0], margin : margin + self.size[1]]


def area_error(mask: Array, area: Array, tie: float = 0.0) -> Array:
    """mean((sort(mask) − r)²), where r is floor(N·(1 − area)) zeros and then ones.

    Entries within `tie` of the boundary share its ones equally.
    """
    values = mask.ravel()
    ones, fixed = jnp.ceil(values.size * area - 1e-3), lax.stop_gradient(values)
    edge = least_level(lambda level: jnp.float32(fixed > level).sum() < ones)
    above, tied = jnp.float32(fixed - edge > tie), jnp.float32(jnp.abs(fixed - edge) <= tie)
    goal = above + tied * (ones - above.sum()) / jnp.maximum(tied.sum(), 1)
    # This is (values − r)² averaged over the tied entries' zeros and ones, where r² = r.
    return (values * (values - 2 * goal) + goal).mean()
