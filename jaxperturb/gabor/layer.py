"""The Gabor layer as a Flax NNX module."""

from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxperturb.checks import check_choice, check_count
from jaxperturb.gabor.lipschitz import Bound, gabor_lipschitz
from jaxperturb.ops import gabor
from jaxperturb.ops.windows import Pair, Window
from jaxperturb.types import GaborStart

# The limit on families, orientations and extra kernels, which only catches mistakes.
_MAX_COUNT = 2**16


class GaborLayer(nnx.Module):
    """The Gabor layer of Pérez et al. (ECCV 2020), which can replace a 2-D `nnx.Conv`.

    Each input channel is convolved with a bank of Q = families · orientations + extra_kernels
    learnt Gabor filters (see `gabor_filters`). A ReLU and a 1×1 convolution follow.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: The filters' side, or their (height, width).
        strides: One stride, or one for each axis. The default is 1.
        padding: "SAME" (the default), "VALID", a number, or for each axis a number or
            (before, after).
        families: The number of Gabor functions that are learnt. The default is 1.
        orientations: The number of angles at which each family is used. The default is 8.
        extra_kernels: The number of further families that have the angle 0 only. The default is 0.
        filter_bias: Whether each filter has a bias before the ReLU (the authors' `bias1`). The
            default is False.
        use_bias: Whether each output has a bias (the authors' `bias2`). The default is False.
        plain: Whether to use XLA's own convolution on a CPU too. That is slower, but `jax.jvp`
            needs it. The default is False.
        start: "narrow", the default, starts the filters as slow waves in a narrow envelope.
            "published" draws λ, ψ, σ and γ from N(0, 1), as the authors do.
        rngs: The random streams that initialise the parameters.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxperturb as jp
        >>> layer = jp.GaborLayer(3, 16, 5, families=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 8, 8, 16)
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
        start: GaborStart = "narrow",
        rngs: nnx.Rngs,
    ) -> None:
        check_count("families", families, 0 if extra_kernels else 1, _MAX_COUNT)
        check_count("orientations", orientations, 1, _MAX_COUNT)
        check_count("extra_kernels", extra_kernels, 0, _MAX_COUNT)
        check_choice("start", start, get_args(GaborStart))
        self.in_features = in_features
        self.out_features = out_features
        self.kernel_size = gabor.as_pair(kernel_size)
        self.strides = gabor.as_pair(strides)
        self.plain = plain
        self.orientations = orientations
        self.extra_kernels = extra_kernels
        self.padding = _check_padding(padding)

        filter_count = families * orientations + extra_kernels
        limit = (in_features * filter_count) ** -0.5  # as in PyTorch's 1×1 convolution

        def normal(length: int) -> nnx.Param:
            return nnx.Param(jax.random.normal(rngs.params(), (length,)))

        def uniform(*shape: int) -> nnx.Param:
            return nnx.Param(jax.random.uniform(rngs.params(), shape, minval=-limit, maxval=limit))

        self.lambdas = normal(families + extra_kernels)
        self.psis = normal(families + extra_kernels)
        self.sigmas = normal(families + extra_kernels)
        self.gammas = normal(families + extra_kernels)
        if start == "narrow":
            narrow = gabor.narrow_start(families + extra_kernels, self.kernel_size, self.strides)
            self.lambdas, self.psis, self.sigmas, self.gammas = map(nnx.Param, jnp.array(narrow))
        self.alphas = normal(filter_count)
        self.mixing = uniform(in_features * filter_count, out_features)
        self.filter_bias = nnx.Param(jnp.zeros(filter_count)) if filter_bias else None
        self.bias = uniform(out_features) if use_bias else None

    def _bank_parameters(self) -> tuple[Array, Array, Array, Array, Array]:
        return (
            self.lambdas[...],
            self.psis[...],
            self.sigmas[...],
            self.gammas[...],
            self.alphas[...],
        )

    def filters(self) -> Array:
        """Compute the filter bank from the current parameters.

        Returns:
            (Q, *kernel_size) filters.

        Example:
            >>> from flax import nnx
            >>> import jaxperturb as jp
            >>> jp.GaborLayer(3, 16, 5, families=2, rngs=nnx.Rngs(0)).filters().shape
            (16, 5, 5)
        """
        return gabor.gabor_filters(
            *self._bank_parameters(),
            size=self.kernel_size,
            orientations=self.orientations,
            extra_kernels=self.extra_kernels,
        )

    def lipschitz(self, image_size: int | Pair = 32, bound: Bound = "exact") -> Array:
        """Compute the L2 Lipschitz constant of each filter. See `gabor_lipschitz`.

        Args:
            image_size: The image's side, or its (H, W), for the "exact" bound. The default is 32.
            bound: "exact" (the default), "l1" or "paper".

        Returns:
            (Q,) constants.

        Example:
            >>> from flax import nnx
            >>> import jaxperturb as jp
            >>> jp.GaborLayer(3, 16, 5, families=2, rngs=nnx.Rngs(0)).lipschitz().shape
            (16,)
        """
        return gabor_lipschitz(
            *self._bank_parameters(),
            size=self.kernel_size,
            orientations=self.orientations,
            extra_kernels=self.extra_kernels,
            image_size=image_size,
            bound=bound,
        )

    def _window(self, image_size: Sequence[int]) -> Window:
        if isinstance(self.padding, str):
            rows, columns = lax.padtype_to_pads(
                image_size, self.kernel_size, self.strides, self.padding
            )
        else:
            rows, columns = self.padding
        return Window(self.kernel_size, self.strides, (rows, columns))

    def __call__(self, x: Array) -> Array:
        """Map (..., H, W, in_features) inputs to (..., h, w, out_features) outputs."""
        if x.ndim < 3 or x.shape[-1] != self.in_features:
            raise ValueError(f"The layer takes (..., H, W, {self.in_features}), not {x.shape}.")
        filter_bias = None if self.filter_bias is None else self.filter_bias[...]
        batch = x.reshape(-1, *x.shape[-3:]).astype(jnp.result_type(x, self.mixing[...]))
        forward = gabor.plain_layer if self.plain else gabor.layer
        window = self._window(x.shape[-3:-1])
        y = forward(batch, self.filters(), self.mixing[...], filter_bias, window)
        if self.bias is not None:
            y += self.bias[...][None, None, None]
        return y.reshape(*x.shape[:-3], *y.shape[1:])


def _check_padding(padding: str | int | Sequence[int | Pair]) -> str | tuple[Pair, Pair]:
    """Return the padding's name, or (before, after) for the rows and for the columns."""
    if not isinstance(padding, str):
        rows, columns = gabor.as_pair(padding)
        return gabor.as_pair(rows), gabor.as_pair(columns)
    if padding.upper() not in ("SAME", "VALID"):
        raise ValueError(f'padding is "SAME", "VALID" or numbers, not {padding!r}.')
    return padding
