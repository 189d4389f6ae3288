"""How much a Gabor filter can amplify a perturbation, and the regulariser that lowers it."""

from collections.abc import Iterable
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import check_choice
from jaxperturb.ops.gabor import as_pair, gabor_filters
from jaxperturb.ops.windows import Pair

Bound = Literal["exact", "l1", "paper"]


def _paper_factor(side: int, rate: Array) -> Array:
    """1 + |X′|·exp(−rate·m²), with X′ the non-zero coordinates and m the least of them."""
    grid = np.abs(np.linspace(-1, 1, side))
    grid = grid[grid > 1e-9]
    return 1 + len(grid) * jnp.exp(-rate * float(grid.min()) ** 2)


def gabor_lipschitz(
    lambdas: ArrayLike,
    psis: ArrayLike,
    sigmas: ArrayLike,
    gammas: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    size: int | Pair,
    orientations: int = 8,
    extra_kernels: int = 0,
    image_size: int | Pair = 32,
    bound: Bound = "exact",
) -> Array:
    """(Q,) L2 Lipschitz constants of the filters that `gabor_filters` makes of these arguments.

    Args:
        image_size: The plane on which "exact" is exact, with circular padding and stride 1. With
            zero padding it is an upper bound for images up to image_size − size + 1.
        bound: "exact" is the largest DFT magnitude. "l1" is safe for any plane. "paper" is
            Theorem 1 of Pérez et al., times |α|; it can be too low for a rotated filter.
    """
    check_choice("bound", bound, get_args(Bound))
    layout = {"orientations": orientations, "extra_kernels": extra_kernels}
    bank = gabor_filters(lambdas, psis, sigmas, gammas, alphas, size=size, **layout)
    if bound == "l1":
        return jnp.abs(bank).sum((1, 2))
    if bound == "exact":
        if np.less(plane := as_pair(image_size), bank.shape[1:]).any():
            raise ValueError(f"image_size {plane} is smaller than the filters, {bank.shape[1:]}.")
        return jnp.abs(jnp.fft.rfft2(bank, plane)).max((1, 2))
    sigma, gamma = (jnp.ravel(jnp.asarray(p)) for p in (sigmas, gammas))
    height, width = bank.shape[1:]
    by_family = _paper_factor(width, sigma**2) * _paper_factor(height, (sigma * gamma) ** 2)
    copies = np.repeat([orientations, 1], [len(sigma) - extra_kernels, extra_kernels])
    scale = 1 if alphas is None else jnp.abs(jnp.ravel(jnp.asarray(alphas)))
    return by_family[np.repeat(np.arange(len(sigma)), copies)] * scale


def sigma_regularizer(sigmas: Iterable[ArrayLike]) -> Array:
    """−mean(σ²) over the families of all the given layers. Training adds β times this."""
    flat = [jnp.ravel(jnp.asarray(layer)) for layer in sigmas]
    return -jnp.square(jnp.concatenate(flat)).mean() if flat else jnp.zeros(())
