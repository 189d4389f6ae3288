"""The Gabor layer as a Flax NNX module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.checks import check_count
from jaxperturb.gabor.lipschitz import Bound, gabor_lipschitz
from jaxperturb.ops import gabor
from jaxperturb.ops.windows import Pair, Window

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        "GaborLayer needs Flax, and a JAX that Flax supports. The extra `flax` installs both."
    ) from error

_MOST = 2**16


class GaborLayer(nnx.Module):
    """Stands in for a 2-D `nnx.Conv`: each channel under a Gabor bank, ReLU, a 1×1 convolution.

    The first five arguments are those of `nnx.Conv`.

    Args:
        padding: "SAME", "VALID", a number, or a number or (before, after) for each axis.
        families: The Gabor functions that are learnt, each at `orientations` angles.
        extra_kernels: More families, at the angle 0 only.
        filter_bias: A bias for each filter, before the ReLU (the authors' `bias1`).
        use_bias: A bias for each output (their `bias2`).
        plain: Use XLA's own convolution on a CPU too. That is slower, but `jax.jvp` needs it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Pair,
        strides: int | Pair = 1,
        *,
        padding: str | int | Sequence[int | Pair] = "SAME",
        families: int = 1,
        orientations: int = 8,
        extra_kernels: int = 0,
        filter_bias: bool = False,
        use_bias: bool = False,
        plain: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("families", families, 0 if extra_kernels else 1, _MOST)
        check_count("orientations", orientations, 1, _MOST)
        check_count("extra_kernels", extra_kernels, 0, _MOST)
        if isinstance(padding, str) and padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f'padding is "SAME", "VALID" or numbers, not {padding!r}.')
        self.in_features, self.out_features = in_features, out_features
        self.kernel_size, self.strides = gabor.as_pair(kernel_size), gabor.as_pair(strides)
        self.plain = plain
        self.orientations, self.extra_kernels = orientations, extra_kernels
        self.padding = (
            padding
            if isinstance(padding, str)
            else tuple(map(gabor.as_pair, gabor.as_pair(padding)))
        )

        count = families * orientations + extra_kernels
        self.lambdas, self.psis, self.sigmas, self.gammas, self.alphas = (
            nnx.Param(jax.random.normal(rngs.params(), (length,)))
            for length in [families + extra_kernels] * 4 + [count]
        )
        limit = (in_features * count) ** -0.5
        uniform = partial(jax.random.uniform, minval=-limit, maxval=limit)
        self.mixing = nnx.Param(uniform(rngs.params(), (in_features * count, out_features)))
        self.filter_bias = nnx.Param(jnp.zeros(count)) if filter_bias else None
        self.bias = nnx.Param(uniform(rngs.params(), (out_features,))) if use_bias else None

    def _of_bank(self, function: Any, **more: Any) -> Array:
        parameters = self.lambdas, self.psis, self.sigmas, self.gammas, self.alphas
        layout = {"orientations": self.orientations, "extra_kernels": self.extra_kernels}
        return function(*(p[...] for p in parameters), size=self.kernel_size, **layout, **more)

    def filters(self) -> Array:
        """(Q, *kernel_size), from the parameters as they are now."""
        return self._of_bank(gabor.gabor_filters)

    def lipschitz(self, image_size: int | Pair = 32, bound: Bound = "exact") -> Array:
        """(Q,) constants of the filters. See `gabor_lipschitz`."""
        return self._of_bank(gabor_lipschitz, image_size=image_size, bound=bound)

    def __call__(self, x: Array) -> Array:
        """(..., H, W, in_features) to (..., h, w, out_features)."""
        if x.ndim < 3 or x.shape[-1] != self.in_features:
            raise ValueError(f"The layer takes (..., H, W, {self.in_features}), not {x.shape}.")
        padding: Any = self.padding
        if isinstance(padding, str):
            padding = lax.padtype_to_pads(x.shape[-3:-1], self.kernel_size, self.strides, padding)
        window = Window(self.kernel_size, self.strides, tuple(padding))
        bias = None if self.filter_bias is None else self.filter_bias[...]
        batch = x.reshape(-1, *x.shape[-3:]).astype(jnp.result_type(x, self.mixing[...]))
        form = gabor.plain_layer if self.plain else gabor.layer
        y = form(batch, self.filters(), self.mixing[...], bias, window)
        if self.bias is not None:
            y += self.bias[...][None, None, None]
        return y.reshape(*x.shape[:-3], *y.shape[1:])
