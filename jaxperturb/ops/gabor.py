"""The Gabor layer (Pérez, Alfarra, Jeanneret, Bibi, Thabet, Ghanem and Arbeláez, ECCV 2020).

A *family* is one Gabor function, with parameters λ, ψ, σ and γ. The *bank* holds each family's
filter at several angles.
"""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.ops.conv import conv
from jaxperturb.ops.cpu.gabor import grouped_layer
from jaxperturb.ops.windows import Pair, Window

T = TypeVar("T")
# The λ of `narrow_start` lie evenly below this, and its σ times the stride on the grid is this.
_FASTEST_FIRST_WAVE = 2.0
_FIRST_SIGMA_PER_STRIDE = 1.5


def as_pair(value: int | Sequence[T]) -> tuple[int | T, int | T]:
    """Return two values as a tuple. One whole number stands for both."""
    if isinstance(value, int | Integral):
        return value, value
    first, second = value
    return first, second


def rotated_grids(size: Pair, orientations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return R angles 2πr/R, and the coordinates x′ and y′ of a grid that is turned by each.

    The grid runs from −1 to 1 along both axes. x′ and y′ have the shape (R, *size).
    """
    angles = 2 * np.pi * np.arange(orientations) / orientations
    y, x = np.meshgrid(np.linspace(-1, 1, size[0]), np.linspace(-1, 1, size[1]), indexing="ij")
    cos, sin = np.cos(angles)[:, None, None], np.sin(angles)[:, None, None]
    rotated_x = x * cos - y * sin
    rotated_y = x * sin + y * cos
    return angles.astype(np.float32), rotated_x.astype(np.float32), rotated_y.astype(np.float32)


def narrow_start(families: int, size: Pair, stride: Pair) -> np.ndarray:
    """Return (4, families) first values of λ, ψ, σ and γ: slow waves in a narrow envelope.

    The envelope falls to a tenth one stride from the centre. Networks that start so are more robust
    than most of those that start from the authors' N(0, 1).
    """
    lambdas = _FASTEST_FIRST_WAVE * (np.arange(families) + 0.5) / families
    sigma = _FIRST_SIGMA_PER_STRIDE * (max(size) - 1) / 2 / max(stride)
    return np.stack(np.broadcast_arrays(lambdas, 0, sigma, 1)).astype(np.float32)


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
    """Build a bank of Gabor filters: α·exp(−σ²(x′² + γ²y′²))·cos(λx′ + ψ).

    x′ and y′ are the coordinates of a grid from −1 to 1, turned by the angle 2πr/R. Each of F
    families of parameters gives a filter at all R angles. Each of E extra families gives one, at
    the angle 0. The function is pure, and works under `jit`, `vmap` and `grad`.

    Args:
        lambdas: (F + E,) angular frequencies λ of the wave. The extra families come last.
        psis: (F + E,) phases ψ of the wave.
        sigmas: (F + E,) inverse widths σ of the Gaussian envelope.
        gammas: (F + E,) aspect ratios γ of the envelope.
        alphas: (F·R + E,) scales α, one for each filter. The default, None, stands for ones.
        size: The filters' (height, width), or one number for both.
        orientations: R, the number of angles. The default is 8.
        extra_kernels: E, the number of extra families. The default is 0.

    Returns:
        (F·R + E, height, width) filters, ordered by family and then by angle.

    Example:
        >>> import jaxperturb as jp
        >>> bank = jp.gabor_filters(lambdas=3.0, psis=0.0, sigmas=1.0, gammas=1.0, size=3)
        >>> bank.shape
        (8, 3, 3)
        >>> [round(value, 2) for value in bank[0, 1].tolist()]  # the first filter's middle row
        [-0.36, 1.0, -0.36]
    """
    shape = as_pair(size)
    parameters = [
        jnp.reshape(jnp.asarray(values), (-1, 1, 1, 1))
        for values in (lambdas, psis, sigmas, gammas)
    ]
    lengths = {len(values) for values in parameters}
    if len(lengths) > 1:
        raise ValueError(f"lambdas, psis, sigmas and gammas differ in length: {sorted(lengths)}.")
    (families,) = lengths
    if min(*shape, orientations) < 1 or not 0 <= extra_kernels <= families:
        raise ValueError(
            f"A bank of {families} families cannot have size {size}, {orientations} "
            f"orientations and {extra_kernels} extra kernels."
        )

    frequency, phase, sigma, gamma = parameters
    _, x, y = rotated_grids(shape, orientations)
    x, y = x[None], y[None]
    envelope = jnp.exp(-(sigma**2) * (x**2 + gamma**2 * y**2))
    filters = envelope * jnp.cos(frequency * x + phase)  # (families, orientations, *shape)
    first_extra = families - extra_kernels
    bank = jnp.concatenate([filters[:first_extra].reshape(-1, *shape), filters[first_extra:, 0]])
    if alphas is None:
        return bank
    if jnp.size(alphas) != len(bank):
        raise ValueError(f"There are {jnp.size(alphas)} alphas for {len(bank)} filters.")
    return bank * jnp.reshape(jnp.asarray(alphas), (-1, 1, 1))


def plain_layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """Convolve each channel with each filter, then apply a bias, ReLU and a 1×1 convolution.

    Args:
        x: (N, H, W, C) inputs.
        bank: (Q, kh, kw) filters.
        mixing: (C·Q, K) weights of the 1×1 convolution.
        bias: (Q,) values, one for each filter, or None for no bias.
        window: The geometry of the convolution with the bank.

    Returns:
        (N, h, w, K) outputs.
    """
    channels = x.shape[3]
    filters = jnp.tile(bank.transpose(1, 2, 0)[:, :, None], channels)
    responses = conv(x, filters, window=window, groups=channels)
    if bias is not None:
        responses += jnp.tile(bias, channels)[None, None, None]
    return jnp.tensordot(jax.nn.relu(responses), mixing, 1)


def layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """Compute `plain_layer`, in its faster CPU form if the program is compiled for a CPU."""
    on_cpu = partial(grouped_layer, window=window)
    elsewhere = partial(plain_layer, window=window)
    return lax.platform_dependent(x, bank, mixing, bias, cpu=on_cpu, default=elsewhere)
