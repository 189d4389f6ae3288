"""Placing a patch on an image: pasting it, drawing a random place, and finding its box.

Here `size` is always an image's (H, W), and a patch is (h, w, C) with an (h, w) opacity `mask`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.checks import as_pixels, check_number
from jaxperturb.ops.filters import blend
from jaxperturb.ops.nonsmooth import clamp
from jaxperturb.ops.windows import Pair
from jaxperturb.types import AnyArray, HasArrayMethod, Images

# One (row, column) for all images, or one for each.
Corners: TypeAlias = ArrayLike | Sequence[float] | Sequence[Sequence[float]]


@runtime_checkable
class MaskedPatch(Protocol):
    """A patch that brings its own mask, such as a `Patch`."""

    @property
    def pixels(self) -> Array: ...

    @property
    def mask(self) -> Array: ...


class Placement(NamedTuple):
    """Where a patch goes: it is scaled, moved to `corner`, and then rotated about its centre.

    With a corner of integers and no angle or scale, the patch's pixels are copied exactly.

    Attributes:
        corner: (row, column) of the scaled patch's top left.
        angle: The rotation in degrees, anticlockwise. None is no rotation.
        scale: The factor on the patch's size. None is no scaling.
    """

    corner: Array
    angle: Array | None = None
    scale: Array | None = None


def disc(size: Pair) -> Array:
    """Return the mask of a round patch: the ellipse that touches all four sides of `size`."""
    rows, columns = ((2 * jnp.arange(side) + 1) / side - 1 for side in size)
    return (rows[:, None] ** 2 + columns[None] ** 2 <= 1).astype(jnp.float32)


def _copy_to_canvas(channels: Array, corner: Array, size: Pair) -> Array:
    # A margin takes what hangs over the edge. A corner even farther out is clamped into it.
    height, width, depth = channels.shape
    canvas = jnp.zeros((size[0] + 2 * height, size[1] + 2 * width, depth), channels.dtype)
    top, left = jnp.maximum(corner + jnp.array([height, width]), 0).astype(jnp.int32)
    canvas = lax.dynamic_update_slice(canvas, channels, (top, left, jnp.int32(0)))
    return canvas[height:-height, width:-width]


def _warp_to_canvas(channels: Array, placement: Placement, size: Pair) -> Array:
    """Sample the patch bilinearly at the centre of each of the image's pixels."""
    radians = jnp.deg2rad(0.0 if placement.angle is None else placement.angle)
    scale = 1.0 if placement.scale is None else placement.scale
    height, width = channels.shape[:2]
    # Each pixel's offset from the patch's centre, and then its coordinates within the patch.
    down = (jnp.arange(size[0]) + 0.5 - placement.corner[0] - scale * height / 2)[:, None]
    right = (jnp.arange(size[1]) + 0.5 - placement.corner[1] - scale * width / 2)[None]
    rows = (down * jnp.cos(radians) + right * jnp.sin(radians)) / scale + (height - 1) / 2
    columns = (right * jnp.cos(radians) - down * jnp.sin(radians)) / scale + (width - 1) / 2

    def sample(channel: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(channel, [rows, columns], order=1)

    return jax.vmap(sample, 2, 2)(channels).astype(channels.dtype)


def _to_canvas(channels: Array, placement: Placement, size: Pair) -> Array:
    """Place a patch's (h, w, D) colours or mask on an (H, W, D) canvas of zeros."""
    is_on_pixel_grid = jnp.issubdtype(placement.corner.dtype, jnp.integer)
    if is_on_pixel_grid and placement.angle is None and placement.scale is None:
        return _copy_to_canvas(channels, placement.corner, size)
    return _warp_to_canvas(channels, placement, size)


def cover(mask: Array, placement: Placement, size: Pair) -> Array:
    """Return an (H, W) map of how much of each pixel the patch hides, from 0 to 1."""
    return _to_canvas(mask[..., None], placement, size)[..., 0]


def paste(image: Array, patch: Array, mask: Array, placement: Placement) -> Array:
    """Paste a patch on one (H, W, C) image, as opaquely as its `mask` says."""
    size = image.shape[0], image.shape[1]
    colour = _to_canvas(patch * mask[..., None], placement, size)
    return blend(1 - cover(mask, placement, size), image, jnp.zeros((), image.dtype)) + colour


def bounding_box(region: Array) -> Array:
    """Return the half-open (top, left, bottom, right) of an (H, W) boolean mask, or four zeros."""
    rows, columns = region.any(1), region.any(0)
    bottom, right = (len(line) - line[::-1].argmax() for line in (rows, columns))
    return jnp.where(rows.any(), jnp.stack([rows.argmax(), columns.argmax(), bottom, right]), 0)


def covered_box(mask: Array, placement: Placement, size: Pair) -> Array:
    """Return the box of the pixels that the patch hides by at least half."""
    return bounding_box(cover(mask, placement, size) >= 0.5)


def _rotated_extent(mask: Array, angle: Array) -> Array:
    """Return how far the visible part of a rotated patch reaches from its centre, on each axis."""
    cos, sin = jnp.cos(jnp.deg2rad(angle)), jnp.sin(jnp.deg2rad(angle))
    down, right = (jnp.arange(side) - (side - 1) / 2 for side in mask.shape)
    down, right = down[:, None], right[None]
    rotated = jnp.stack([down * cos - right * sin, right * cos + down * sin])
    return jnp.where(mask[None] > 0, jnp.abs(rotated), 0).max((1, 2)) + 0.5


def draw_placement(
    key: Array,
    mask: Array,
    size: Pair,
    max_angle: float | None = None,
    scales: tuple[float, float] | None = None,
) -> Placement:
    """Draw a placement uniformly, with the visible part of the patch inside the image if it fits.

    The angle is within ±`max_angle` degrees, and the scale is between the two `scales`. None means
    no rotation, or no scaling.
    """
    corner_key, angle_key, scale_key = jax.random.split(key, 3)
    angle = scale = None
    if max_angle is not None:
        angle = jax.random.uniform(angle_key, (), jnp.float32, -max_angle, max_angle)
    if scales is not None:
        scale = jax.random.uniform(scale_key, (), jnp.float32, *scales)
    sides = jnp.array(mask.shape) * (1.0 if scale is None else scale)
    extent = sides / 2
    if angle is not None:
        extent = _rotated_extent(mask, angle) * sides / jnp.array(mask.shape)
    first = jnp.ceil(extent - sides / 2).astype(jnp.int32)
    last = jnp.floor(jnp.array(size) - extent - sides / 2).astype(jnp.int32)
    corner = jax.random.randint(corner_key, (2,), first, last + 1, jnp.int32)
    return Placement(corner, angle, scale)


def check_rotation_and_scale(
    sides: Pair, size: Sequence[int], max_angle: float, scales: Sequence[float]
) -> tuple[float | None, tuple[float, float] | None]:
    """Check the rotation and scaling of a patch of (h, w) `sides`.

    Returns:
        `max_angle` and `scales` for `draw_placement`. Each is None if it would change nothing.
    """
    if np.shape(scales) != (2,):
        raise ValueError(f"scales is (least, most), not {scales!r}.")
    largest_that_fits = min(np.divide(size, sides))
    smallest = check_number("The least scale", scales[0], 0.01)
    largest = check_number("The largest scale", scales[1], smallest, largest_that_fits)
    angle = check_number("max_angle", max_angle, 0, 180)
    is_unscaled = smallest == largest == 1
    return angle or None, None if is_unscaled else (smallest, largest)


def check_corners(corners: Corners, sides: Pair, shape: Sequence[int]) -> np.ndarray:
    """Return (N, 2) integer corners, each leaving some of the patch on (N, H, W, C) images."""
    array = np.asarray(_per_image("corners", corners, shape[0], (2,)))
    if array.dtype.kind not in "iu":
        raise ValueError("corners are whole numbers: (row, column) of the patch's top left.")
    is_outside = ((array <= np.negative(sides)) | (array >= shape[1:3])).any(1)
    if is_outside.any():
        raise ValueError(f"At {array[is_outside][0].tolist()} the patch lies outside the image.")
    return array.astype(np.int32)


def _per_image(name: str, values: Corners, count: int, shape: tuple[int, ...]) -> Array:
    """Broadcast one value of this `shape`, or one for each image, to (count, *shape)."""
    array = jnp.asarray(values)
    if array.shape not in (shape, (count, *shape)):
        raise ValueError(f"{name} has shape {array.shape}, not {shape} or {(count, *shape)}.")
    return jnp.broadcast_to(array, (count, *shape))


@jax.jit
def _paste_all(images: Array, patches: Array, masks: Array, placements: Placement) -> Array:
    return clamp(jax.vmap(paste)(images, patches, masks, placements))


def apply_patch(
    images: Images,
    patch: MaskedPatch | AnyArray | HasArrayMethod,
    corners: Corners,
    *,
    angle: ArrayLike | Sequence[float] | None = None,
    scale: ArrayLike | Sequence[float] | None = None,
    mask: ArrayLike | None = None,
) -> Array:
    """Paste a patch on each image. What hangs over an edge is cut off.

    It is pure, so it works under `jit`, `vmap` and `grad`, and it checks only the shapes. Every
    argument but `images` is either one value for all images, or has a leading axis of N.

    Args:
        images: (N, H, W, C) pixels in [0, 1], or uint8.
        patch: (h, w, C) pixels, or a `Patch`, which brings its mask.
        corners: (row, column) of the scaled patch's top left, before it is rotated.
        angle: Degrees, anticlockwise about the patch's centre. The default, None, is no rotation.
        scale: The factor on the patch's size. The default, None, is no scaling.
        mask: (h, w) in [0, 1], where 1 is opaque. The default, None, is the mask of a `Patch`, or
            else the whole rectangle.

    Returns:
        (N, H, W, C) images in [0, 1].

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> patched = jp.apply_patch(np.zeros((1, 3, 4, 1)), np.ones((2, 2, 1)), corners=(0, 1))
        >>> print(patched[0, :, :, 0])
        [[0. 1. 1. 0.]
         [0. 1. 1. 0.]
         [0. 0. 0. 0.]]
    """
    if isinstance(patch, MaskedPatch):
        if mask is None:
            mask = patch.mask
        patch = patch.pixels
    batch, pixels = as_pixels(images), as_pixels(patch)
    if batch.ndim != 4 or pixels.ndim not in (3, 4) or pixels.shape[-1] != batch.shape[-1]:
        raise ValueError(
            f"Images are (N, H, W, C) and a patch is (h, w, C), not {batch.shape} and "
            f"{pixels.shape}."
        )
    count = len(batch)
    sides = pixels.shape[-3:-1]
    mask = jnp.ones(sides, pixels.dtype) if mask is None else as_pixels(mask).astype(pixels.dtype)
    placements = Placement(
        _per_image("corners", corners, count, (2,)),
        None if angle is None else _per_image("angle", angle, count, ()),
        None if scale is None else _per_image("scale", scale, count, ()),
    )
    patches = _per_image("patch", pixels, count, pixels.shape[-3:])
    return _paste_all(batch, patches, _per_image("mask", mask, count, sides), placements)
