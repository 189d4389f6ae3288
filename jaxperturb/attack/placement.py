"""Where a patch lies on an image: pasting it, drawing a place at random, and its box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.checks import as_pixels, check_number
from jaxperturb.ops.filters import blend
from jaxperturb.ops.nonsmooth import clamp
from jaxperturb.ops.windows import Pair


class Placement(NamedTuple):
    """A patch is scaled, put with its top left at `corner`, and then turned about its centre.

    `corner` is (row, column), and `angle` is in degrees, anticlockwise. Without `angle` and
    `scale`, and at a whole corner, the patch's pixels are copied exactly.
    """

    corner: Array
    angle: Array | None = None
    scale: Array | None = None


def disc(size: Pair) -> Array:
    """The (h, w) mask of the ellipse that touches all four sides."""
    rows, columns = ((2 * jnp.arange(n) + 1) / n - 1 for n in size)
    return (rows[:, None] ** 2 + columns[None] ** 2 <= 1).astype(jnp.float32)


def _copied(layers: Array, corner: Array, size: Pair) -> Array:
    # The margin takes what hangs over the edge; a corner even farther out is clamped into it.
    height, width, depth = layers.shape
    canvas = jnp.zeros((size[0] + 2 * height, size[1] + 2 * width, depth), layers.dtype)
    top, left = jnp.maximum(corner + jnp.array([height, width]), 0).astype(jnp.int32)
    canvas = lax.dynamic_update_slice(canvas, layers, (top, left, jnp.int32(0)))
    return canvas[height:-height, width:-width]


def _warped(layers: Array, placement: Placement, size: Pair) -> Array:
    """Bilinear sampling of the layers at each pixel's centre, with zeros around them."""
    turn = jnp.deg2rad(0.0 if placement.angle is None else placement.angle)
    scale = 1.0 if placement.scale is None else placement.scale
    height, width = layers.shape[:2]
    down = (jnp.arange(size[0]) + 0.5 - placement.corner[0] - scale * height / 2)[:, None]
    right = (jnp.arange(size[1]) + 0.5 - placement.corner[1] - scale * width / 2)[None]
    rows = (down * jnp.cos(turn) + right * jnp.sin(turn)) / scale + (height - 1) / 2
    columns = (right * jnp.cos(turn) - down * jnp.sin(turn)) / scale + (width - 1) / 2

    def sample(layer: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(layer, [rows, columns], order=1)

    return jax.vmap(sample, 2, 2)(layers).astype(layers.dtype)


def _spread(layers: Array, placement: Placement, size: Pair) -> Array:
    """(h, w, D) layers of a patch, as (H, W, D) layers of the image."""
    is_whole = jnp.issubdtype(placement.corner.dtype, jnp.integer)
    if is_whole and placement.angle is None and placement.scale is None:
        return _copied(layers, placement.corner, size)
    return _warped(layers, placement, size)


def cover(mask: Array, placement: Placement, size: Pair) -> Array:
    """(H, W): how much of each pixel the patch hides."""
    return _spread(mask[..., None], placement, size)[..., 0]


def paste(image: Array, patch: Array, mask: Array, placement: Placement) -> Array:
    """One (H, W, C) image with an (h, w, C) patch on it, as opaque as its (h, w) `mask`."""
    size = image.shape[0], image.shape[1]
    colour = _spread(patch * mask[..., None], placement, size)
    return blend(1 - cover(mask, placement, size), image, jnp.zeros((), image.dtype)) + colour


def bounding_box(region: Array) -> Array:
    """(top, left, bottom, right), half-open, of an (H, W) array of booleans. Zeros if empty."""
    rows, columns = region.any(1), region.any(0)
    ends = [len(line) - line[::-1].argmax() for line in (rows, columns)]
    return jnp.where(rows.any(), jnp.stack([rows.argmax(), columns.argmax(), *ends]), 0)


def covered_box(mask: Array, placement: Placement, size: Pair) -> Array:
    """The box of the pixels that the patch covers by at least half."""
    return bounding_box(cover(mask, placement, size) >= 0.5)


def draw_placement(
    key: Array, mask: Array, size: Pair, max_angle: Any = None, scales: Any = None
) -> Placement:
    """A uniform place at which all that `mask` shows is inside the image, as far as it fits."""
    corner_key, angle_key, scale_key = jax.random.split(key, 3)
    angle = scale = None
    if max_angle is not None:
        angle = jax.random.uniform(angle_key, (), jnp.float32, -max_angle, max_angle)
    if scales is not None:
        scale = jax.random.uniform(scale_key, (), jnp.float32, *scales)
    sides = jnp.array(mask.shape) * (1.0 if scale is None else scale)
    reach = sides / 2
    if angle is not None:
        cos, sin = jnp.cos(jnp.deg2rad(angle)), jnp.sin(jnp.deg2rad(angle))
        down, right = (jnp.arange(n) - (n - 1) / 2 for n in mask.shape)
        down, right = down[:, None], right[None]
        turned = jnp.stack([down * cos - right * sin, right * cos + down * sin])
        farthest = jnp.where(mask[None] > 0, jnp.abs(turned), 0).max((1, 2)) + 0.5
        reach = farthest * sides / jnp.array(mask.shape)
    first = jnp.ceil(reach - sides / 2).astype(jnp.int32)
    last = jnp.floor(jnp.array(size) - reach - sides / 2).astype(jnp.int32)
    return Placement(jax.random.randint(corner_key, (2,), first, last + 1, jnp.int32), angle, scale)


def check_moves(sides: Pair, size: Sequence[int], max_angle: Any, scales: Any) -> tuple[Any, Any]:
    """The last arguments of `draw_placement`, each None where it would change nothing."""
    if np.shape(scales) != (2,):
        raise ValueError(f"scales is (least, most), not {scales!r}.")
    least = check_number("The least scale", scales[0], 0.01)
    most = check_number("The largest scale", scales[1], least, min(np.divide(size, sides)))
    angle = check_number("max_angle", max_angle, 0, 180)
    return angle or None, None if least == most == 1 else (least, most)


def check_corners(corners: Any, sides: Pair, shape: Sequence[int]) -> np.ndarray:
    """(N, 2) whole corners, each of which leaves some of the patch on (N, H, W, C) images."""
    array = np.asarray(_per_image("corners", corners, shape[0], (2,)))
    if array.dtype.kind not in "iu":
        raise ValueError("corners are whole numbers: (row, column) of the patch's top left.")
    if (outside := ((array <= np.negative(sides)) | (array >= shape[1:3])).any(1)).any():
        raise ValueError(f"At {array[outside][0].tolist()} the patch lies outside the image.")
    return array.astype(np.int32)


def _per_image(name: str, values: Any, count: int, shape: tuple[int, ...]) -> Any:
    if values is None:
        return None
    if jnp.shape(values := jnp.asarray(values)) not in (shape, (count, *shape)):
        raise ValueError(f"{name} has shape {values.shape}, not {shape} or {(count, *shape)}.")
    return jnp.broadcast_to(values, (count, *shape))


@jax.jit
def _paste_all(images: Array, patches: Array, masks: Array, placements: Placement) -> Array:
    return clamp(jax.vmap(paste)(images, patches, masks, placements))


def apply_patch(
    images: ArrayLike,
    patch: Any,
    corners: ArrayLike,
    *,
    angle: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Array:
    """(N, H, W, C) images with a patch on each. Pure: it checks only shapes.

    Every argument but `images` is one for all, or one for each image. What hangs over an edge is
    cut off.

    Args:
        patch: (h, w, C) pixels, or a `Patch`, which brings its mask.
        corners: (row, column) of the scaled patch's top left, before it is turned.
        angle: Degrees, anticlockwise about the patch's centre.
        scale: The patch's size on the image over its own.
        mask: (h, w) in [0, 1], where 1 is opaque. By default the whole rectangle.
    """
    if hasattr(patch, "pixels"):
        patch, mask = patch.pixels, patch.mask if mask is None else mask
    images, patch = as_pixels(images), as_pixels(patch)
    if images.ndim != 4 or patch.ndim not in (3, 4) or patch.shape[-1] != images.shape[-1]:
        raise ValueError(
            f"Images are (N, H, W, C) and a patch is (h, w, C), not {images.shape} and "
            f"{patch.shape}."
        )
    count, sides = len(images), patch.shape[-3:-1]
    mask = jnp.ones(sides, patch.dtype) if mask is None else as_pixels(mask).astype(patch.dtype)
    placements = Placement(
        _per_image("corners", corners, count, (2,)),
        _per_image("angle", angle, count, ()),
        _per_image("scale", scale, count, ()),
    )
    patches = _per_image("patch", patch, count, patch.shape[-3:])
    return _paste_all(images, patches, _per_image("mask", mask, count, sides), placements)
