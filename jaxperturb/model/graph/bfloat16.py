"""Running any operator on activations that are stored in bfloat16."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxperturb.types import PyTree

# The prefix of such an operator's name.
BFLOAT16 = "bfloat16_"
# These multiply in bfloat16, and the hardware adds up in float32.
PRODUCTS = ("conv", "blocked_conv", "conv_transpose", "linear", "einsum")
# These round at most once, so float32 would give the same values.
_EXACT = (
    *("relu", "gpu_relu", "gpu_hardtanh", "max_pool", "unrolled_max_pool", "add"),
    *("reshape", "transpose", "broadcast", "slice", "concatenate", "pad"),
)


def _cast(value: PyTree, dtype: DTypeLike) -> PyTree:
    """Cast an array of floats. Python's numbers, indices and booleans stay as they are."""
    is_floats = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
    return value.astype(dtype) if is_floats else value


def in_bfloat16(
    name: str, operator: Callable[..., Array], *inputs: PyTree, is_output: bool, **settings: object
) -> Array:
    """Run an operator, and return bfloat16 unless the result is an output of the graph.

    Norms, sums and curved activations compute in float32. XLA fuses the casts into them.
    """
    is_narrow = name in (*PRODUCTS, *_EXACT) and not is_output
    working_type = jnp.bfloat16 if is_narrow else jnp.float32
    result = operator(*(_cast(value, working_type) for value in inputs), **settings)
    return result if is_output else _cast(result, jnp.bfloat16)
