"""Names for the types that many functions take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np

# An array on the host or on a device. Results are built in NumPy, and returned as JAX arrays.
AnyArray: TypeAlias = jax.Array | np.ndarray
# Arrays in any nest of tuples, lists, dicts and registered classes. Python has no type for that.
PyTree: TypeAlias = Any
# What `json.load` returns and `json.dump` takes.
Json: TypeAlias = Any


class HasArrayInterface(Protocol):
    """What NumPy can read through `__array_interface__`, such as a PIL image."""

    @property
    def __array_interface__(self) -> Mapping[str, object]: ...


class HasArrayMethod(Protocol):
    """What NumPy can read through `__array__`, such as a PyTorch tensor."""

    def __array__(self) -> np.ndarray: ...


_Readable: TypeAlias = HasArrayInterface | HasArrayMethod
# (N, H, W, C) floats in [0, 1] or uint8, as an array, a tensor or a list; or PIL images.
Images: TypeAlias = AnyArray | _Readable | Sequence[_Readable]
# Class indices or names: one for all images, or one for each.
Classes: TypeAlias = int | str | Sequence[int | str] | AnyArray | HasArrayMethod
# Classes, or the rows of labels or values that a multi-label model or a regression takes.
Labels: TypeAlias = Classes | float | Sequence[float] | Sequence[Sequence[float]]
# A JAX random key, or a seed.
Key: TypeAlias = jax.Array | int
# A whole number below 2**32 for each image, which selects its random numbers.
Ids: TypeAlias = Sequence[int] | AnyArray
# Called with the work that is done, and the work in all.
Progress: TypeAlias = Callable[[float, float], None]
# How a Gabor layer's filters start: from `ops.gabor.narrow_start`, or from the authors' N(0, 1).
GaborStart: TypeAlias = Literal["narrow", "published"]
