"""The filters of a network's Gabor layers."""

from jax import Array

from jaxperturb.gabor.builder import FAMILY_PARAMETERS
from jaxperturb.model.entries import Weights
from jaxperturb.model.network import Network
from jaxperturb.ops.gabor import gabor_filters


def family_filters(network: Network, weights: Weights, layer: str) -> Array:
    """Compute a Gabor layer's (families, orientations, height, width) filters, without extras."""
    _, orientations, height, width = network.all_entries[f"{layer}.x"].shape
    lambdas, psis, sigmas, gammas = (weights[f"{layer}.{name}"] for name in FAMILY_PARAMETERS)
    alphas = weights.get(f"{layer}.alphas")
    # A family has a filter at every angle, and an extra kernel has one.
    lacking = 0 if alphas is None else lambdas.size * orientations - alphas.size
    extra_kernels = lacking // max(orientations - 1, 1)
    bank_shape = {"orientations": orientations, "extra_kernels": extra_kernels}
    bank = gabor_filters(lambdas, psis, sigmas, gammas, alphas, size=(height, width), **bank_shape)
    return bank[: len(bank) - extra_kernels].reshape(-1, orientations, height, width)
