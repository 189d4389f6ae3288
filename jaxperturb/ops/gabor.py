"""The Gabor layer (Pérez, Alfarra, Jeanneret, Bibi, Thabet, Ghanem and Arbeláez, ECCV 2020)."""

from functools import partial
from math import prod
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.ops.conv import conv
from jaxperturb.ops.cpu import activations as lean
from jaxperturb.ops.cpu import planar
from jaxperturb.ops.windows import Pair, Window

# On a CPU, images go through the layer in groups whose filter responses are at most this many.
_RESPONSES = 2**20


def as_pair(value: Any) -> Any:
    """(rows, columns), from that or from one value for both."""
    first, second = (value, value) if isinstance(value, Integral) else value
    return first, second


def rotated_grids(size: Pair, orientations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The angles 2πr/R, and (R, *size) coordinates x′ and y′ of a grid from −1 to 1."""
    angles = 2 * np.pi * np.arange(orientations) / orientations
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    cos, sin = np.cos(angles)[:, None, None], np.sin(angles)[:, None, None]
    grids = angles, x * cos - y * sin, x * sin + y * cos
    return tuple(grid.astype(np.float32) for grid in grids)  # type: ignore[return-value]


def gabor_filters(
    lambdas: ArrayLike,
    psis: ArrayLike,
    sigmas: ArrayLike,
    gammas: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    size: int | Pair,
    orientations: int = 8,
    extra_kernels: int = 0,
) -> Array:
    """A (Q, *size) bank: α·exp(−σ²(x′² + γ²y′²))·cos(λx′ + ψ), for each family and angle.

    It is pure, and works under `jit`, `vmap` and `grad`.

    Args:
        lambdas, psis, sigmas, gammas: One value for each of F families and then E extras.
        alphas: Q = F·orientations + E scales, by default ones.
        extra_kernels: E, the number of families that have the angle 0 only.
    """
    shape = as_pair(size)
    wave, phase, sigma, gamma = parts = [
        jnp.reshape(jnp.asarray(p), (-1, 1, 1, 1)) for p in (lambdas, psis, sigmas, gammas)
    ]
    if len(counts := {len(part) for part in parts}) > 1:
        raise ValueError(f"lambdas, psis, sigmas and gammas differ in length: {sorted(counts)}.")
    if min(*shape, orientations) < 1 or not 0 <= extra_kernels <= len(wave):
        raise ValueError(
            f"A bank of {len(wave)} families cannot have size {size}, {orientations} "
            f"orientations and {extra_kernels} extra kernels."
        )
    _, x, y = (grid[None] for grid in rotated_grids(shape, orientations))
    grid = jnp.exp(-(sigma**2) * (x**2 + gamma**2 * y**2)) * jnp.cos(wave * x + phase)
    families = len(grid) - extra_kernels
    bank = jnp.concatenate([grid[:families].reshape(-1, *shape), grid[families:, 0]])
    if alphas is None:
        return bank
    if jnp.size(alphas) != len(bank):
        raise ValueError(f"There are {jnp.size(alphas)} alphas for {len(bank)} filters.")
    return bank * jnp.reshape(jnp.asarray(alphas), (-1, 1, 1))


def plain_layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """(N, H, W, C) under a (Q, kh, kw) bank, then `bias`, ReLU and a (C·Q, K) `mixing`."""
    channels = x.shape[3]
    filters = jnp.tile(bank.transpose(1, 2, 0)[:, :, None], channels)
    responses = conv(x, filters, window=window, groups=channels)
    if bias is not None:
        responses += jnp.tile(bias, channels)[None, None, None]
    return jnp.tensordot(jax.nn.relu(responses), mixing, 1)


def planar_layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """`plain_layer` on (C, H, W, N), as two matrix products."""
    channels, count = len(x), len(bank)
    taps = planar.unfold_in_two(window, x)
    responses = planar.mix(bank.reshape(count, -1), taps.reshape(bank[0].size, -1))
    responses = lean.activation(jax.nn.relu, True, planar.add_bias(responses, bias))
    matrix = mixing.reshape(channels, count, -1).T.reshape(-1, count * channels)
    return planar.mix(matrix, responses.reshape(-1, *taps.shape[1:]))


def grouped_layer(
    x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window
) -> Array:
    """`plain_layer` for a CPU. The responses are never kept, and never outgrow the caches."""
    count = len(x)
    room = _RESPONSES // (len(mixing) * prod(window.output_size(x.shape[1:3])))
    # Too few images for a vector register do worse than one, whose rows then fill it.
    group = max((n for n in range(8, min(room, count) + 1) if count % n == 0), default=1)

    @jax.checkpoint
    def run(images: Array) -> Array:
        return planar.swap(planar_layer(planar.swap(images), bank, mixing, bias, window))

    y = lax.map(run, x.reshape(-1, group, *x.shape[1:]))
    return y.reshape(count, *y.shape[2:])


def layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """Whichever form suits the device that the caller's program is compiled for."""
    on_cpu, elsewhere = (partial(form, window=window) for form in (grouped_layer, plain_layer))
    return lax.platform_dependent(x, bank, mixing, bias, cpu=on_cpu, default=elsewhere)
