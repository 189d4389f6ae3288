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


def _paper_factor(side: int, decay: Array) -> Array:
    """Return one axis's factor in the paper's Theorem 1, which is 1 + n·exp(−decay·m²).

    n is the number of non-zero coordinates on that axis of the grid, and m is the smallest.
    """
    coordinates = np.abs(np.linspace(-1, 1, side))
    nonzero = coordinates[coordinates > 1e-9]
    return 1 + len(nonzero) * jnp.exp(-decay * float(nonzero.min()) ** 2)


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
    """Compute the L2 Lipschitz constant of the convolution with each filter of a Gabor bank.

    The bank is the one that `gabor_filters` makes. It has Q = F · orientations + E filters, from
    F families and E extra kernels.

    Args:
        lambdas: (F + E,) spatial frequencies λ.
        psis: (F + E,) phases ψ.
        sigmas: (F + E,) values of σ. The Gaussian envelope narrows as σ grows.
        gammas: (F + E,) aspect ratios γ.
        alphas: (Q,) scales α. The default, None, is all ones.
        size: The filters' side, or their (height, width).
        orientations: The number of angles in a family. The default is 8.
        extra_kernels: E, the number of families that have the angle 0 only. The default is 0.
        image_size: The side, or the (H, W), of the images on which the "exact" bound is exact,
            with circular padding and stride 1. With zero padding it is an upper bound for images
            of up to image_size − size + 1. The default is 32.
        bound: "exact" (the default) is the largest magnitude of the filter's DFT. "l1" is the sum
            of the filter's magnitudes, which is safe for any image size. "paper" is Theorem 1 of
            Pérez et al., times |α|, which can be too low for a rotated filter.

    Returns:
        (Q,) constants.

    Example:
        With all parameters at zero, a 3×3 filter is nine ones.

        >>> import jaxperturb as jp
        >>> print(jp.gabor_lipschitz(0.0, 0.0, 0.0, 0.0, size=3, orientations=2))
        [9. 9.]
    """
    check_choice("bound", bound, get_args(Bound))
    bank = gabor_filters(
        lambdas,
        psis,
        sigmas,
        gammas,
        alphas,
        size=size,
        orientations=orientations,
        extra_kernels=extra_kernels,
    )
    if bound == "l1":
        return jnp.abs(bank).sum((1, 2))
    if bound == "exact":
        image_size = as_pair(image_size)
        if np.less(image_size, bank.shape[1:]).any():
            raise ValueError(
                f"image_size {image_size} is smaller than the filters, {bank.shape[1:]}."
            )
        return jnp.abs(jnp.fft.rfft2(bank, image_size)).max((1, 2))

    sigma = jnp.ravel(jnp.asarray(sigmas))
    gamma = jnp.ravel(jnp.asarray(gammas))
    height, width = bank.shape[1:]
    family_bounds = _paper_factor(width, sigma**2) * _paper_factor(height, (sigma * gamma) ** 2)
    filters_per_family = np.repeat([orientations, 1], [len(sigma) - extra_kernels, extra_kernels])
    family_of_filter = np.repeat(np.arange(len(sigma)), filters_per_family)
    scale = 1 if alphas is None else jnp.abs(jnp.ravel(jnp.asarray(alphas)))
    return family_bounds[family_of_filter] * scale


def sigma_regularizer(sigmas: Iterable[ArrayLike]) -> Array:
    """Compute the paper's regulariser, −mean(σ²). Training adds β times this to the loss.

    It rewards a large σ, which narrows the filters and so lowers their Lipschitz constants.

    Args:
        sigmas: For each Gabor layer, the array of its families' σ.

    Returns:
        A scalar, whose mean is over all families of all the layers. Without layers it is 0.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> float(jp.sigma_regularizer([np.array([1.0, 2.0]), np.array([4.0])]))
        -7.0
    """
    flat = [jnp.ravel(jnp.asarray(layer)) for layer in sigmas]
    if not flat:
        return jnp.zeros(())
    return -jnp.square(jnp.concatenate(flat)).mean()
