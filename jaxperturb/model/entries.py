"""How the tensors of a PyTorch state dict lie among a graph's weights."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxperturb.types import AnyArray

# A network's tensors in the graph's layout, by name.
Weights = Mapping[str, AnyArray]
# A state dict in PyTorch's layout.
Arrays = dict[str, np.ndarray]
Role = Literal["parameter", "statistic", "constant", "counter"]


class Entry(NamedTuple):
    """The description of one tensor in a state dict.

    Attributes:
        shape: Its shape in PyTorch.
        role: A trained "parameter", a BatchNorm's running "statistic" or its "counter" of batches,
            or a "constant" that training leaves alone.
        axes: PyTorch's axes, in the order that the graph's array has them. Axes that are not
            listed have length 1, and the graph's array lacks them.
    """

    shape: tuple[int, ...]
    role: Role
    axes: tuple[int, ...] = (0,)

    def _permutation(self) -> list[int]:
        dropped = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        return [*self.axes, *dropped]

    def from_torch(self, array: ArrayLike) -> np.ndarray:
        """Convert the tensor from PyTorch's layout to the graph's."""
        moved = np.asarray(array).transpose(self._permutation())
        dtype = np.float32 if moved.dtype.kind == "f" else moved.dtype
        return np.array(moved.reshape(moved.shape[: len(self.axes)]), dtype, order="C")

    def to_torch(self, array: ArrayLike) -> np.ndarray:
        """Convert the tensor from the graph's layout to PyTorch's."""
        permutation = self._permutation()
        with_all_axes = np.asarray(array).reshape([self.shape[axis] for axis in permutation])
        dtype = np.int64 if with_all_axes.dtype == np.int32 else with_all_axes.dtype
        return np.array(with_all_axes.transpose(np.argsort(permutation)), dtype, order="C")
