"""What the wavelet and shearlet transforms share."""

from dataclasses import dataclass
from math import prod
from numbers import Integral

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.ops.windows import Pair


@dataclass(frozen=True)
class Frame:
    """A linear transform of images of one (H, W) `size`, whose transpose is its exact inverse.

    Its methods are pure, and take one image.
    """

    size: Pair

    def __post_init__(self) -> None:
        if np.shape(self.size) != (2,) or not all(_is_count(side) for side in self.size):
            raise ValueError(f"size is an image's (H, W), not {self.size!r}.")
        object.__setattr__(self, "size", tuple(map(int, self.size)))

    def _check_setting(self, name: str, most: int) -> None:
        value = getattr(self, name)
        if not (_is_count(value) and value <= most):
            raise ValueError(f"{name} is a whole number from 1 to {most}, not {value!r}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one colour's coefficients."""
        raise NotImplementedError

    @property
    def group_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the parts that `split` makes of one colour's coefficients."""
        raise NotImplementedError

    def analyse(self, image: ArrayLike) -> Array:
        """Transform an image.

        Args:
            image: (H, W, C) floats.

        Returns:
            (C, *shape) coefficients.
        """
        raise NotImplementedError

    def synthesise(self, coefficients: ArrayLike) -> Array:
        """Undo `analyse`.

        Args:
            coefficients: (C, *shape) floats.

        Returns:
            The (H, W, C) image.
        """
        raise NotImplementedError

    def blend(self, mask: Array, coefficients: Array, fill: Array) -> Array:
        """Synthesise mask·coefficients + (1 − mask)·fill, with one mask for all colours.

        Args:
            mask: Values of the frame's `shape`.
            coefficients: (C, *shape) floats.
            fill: (C, *shape) floats, or (1, *shape) for all colours.

        Returns:
            The (H, W, C) image.
        """
        # The gradient of a broadcast mask would be a sum that is slow on a CPU.
        masks = jnp.stack([mask] * len(coefficients))
        return self.synthesise(masks * coefficients + (1 - masks) * fill)

    def split(self, coefficients: ArrayLike) -> list[Array]:
        """Take coefficients apart by scale.

        Args:
            coefficients: (C, *shape) floats.

        Returns:
            The (C, h, w) low-pass, and then a (C, directions, h, w) array for each scale, from
            coarse to fine.
        """
        array = self._checked(coefficients)
        ends = np.cumsum([prod(shape) for shape in self.group_shapes])
        parts = jnp.split(array.reshape(len(array), -1), ends[:-1], 1)
        return [p.reshape(-1, *shape) for p, shape in zip(parts, self.group_shapes, strict=True)]

    def _checked(self, coefficients: ArrayLike) -> Array:
        array = jnp.asarray(coefficients)
        if array.shape[1:] != self.shape:
            raise ValueError(f"Each colour has {self.shape} coefficients, not {array.shape[1:]}.")
        return array

    def _planes(self, image: ArrayLike) -> Array:
        """The image as (C, H, W)."""
        array = jnp.asarray(image)
        if array.shape[:-1] != self.size or not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(
                f"The transform takes one (H, W, C) image of floats with the size {self.size}, "
                f"not {array.dtype} {array.shape}."
            )
        return jnp.moveaxis(array, 2, 0)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1
