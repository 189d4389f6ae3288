"""The precision of a search. What is reported of its result always comes from full float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeAlias, get_args

import jax

from jaxperturb.ops.backend import full_float32, is_gpu

Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def resolve_precision(chosen: Precision | None, device: jax.Device) -> Precision:
    """Return what a choice comes to on this device. Without one, JAX's own setting decides."""
    if chosen is None and jax.default_matmul_precision.value in ("highest", "float32"):
        return "float32"
    precision = chosen or "tf32"
    return "float32" if precision == "tf32" and not is_gpu(device) else precision


def multiplying_in(precision: Precision | None) -> AbstractContextManager[None]:
    """Trace float32 convolutions and matrix products in this precision. None changes nothing."""
    if precision is None:
        return nullcontext()
    if precision == "float32":
        return full_float32()
    return jax.default_matmul_precision("tensorfloat32")
