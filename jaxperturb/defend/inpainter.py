"""An inpainting network for images of any size."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import as_pixels, check_images, is_traced
from jaxperturb.defend.fill import smooth_fill
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.devices import Footprint, capacity, default_device

# DeepFill's attention holds (pixels / 64)² scores, several times over: 1 GB each at this size.
MAX_PIXELS = 1024 * 1024


def paint(network: Classifier, images: Array, holes: Array) -> Array:
    """All that `Inpainter.network` draws for (N, H, W, C) images and (N, H, W) holes. Pure."""
    count, height, width, channels = images.shape
    rows, columns, _ = network.input_shape or ()
    stacked = jnp.concatenate([jnp.where(holes[..., None], 0, images), holes[..., None]], 3)
    padded = jnp.pad(
        stacked, ((0, 0), (0, rows - height), (0, columns - width), (0, 0)), "symmetric"
    )
    return network.apply(padded).reshape(count, rows, columns, channels)[:, :height, :width]


def inpaint(network: Classifier | None, images: Array, holes: Array) -> Array:
    """`paint` with the known pixels back bit for bit, or without a network `smooth_fill`."""
    if network is None:
        return jax.vmap(smooth_fill)(images, holes)
    return jnp.where(holes[..., None], paint(network, images, holes), images)


@jax.jit
def _inpaint_chunk(network: Classifier | None, chunk: tuple[Array, Array]) -> Array:
    return inpaint(network, *chunk)


class Inpainter:
    """A network for `fill_holes` and `remove_patch`. `torch_bridge.load_inpainter` makes one.

    Args:
        network_for: From (H, W, C + 1) to a Classifier of that `input_shape`. It takes the image,
            zero in the hole, with the hole as a last channel, and returns the H·W·C pixels.
        multiple: Images are mirrored at the bottom and right until their sides are multiples of
            this, and at least twice this.
    """

    def __init__(self, network_for: Callable[[tuple[int, ...]], Classifier], multiple: int = 8):
        self._network_for, self._multiple = lru_cache(maxsize=4)(network_for), multiple

    def network(self, image_shape: Sequence[int]) -> Classifier:
        """The pytree that `inpaint` takes, for images of this (H, W, C)."""
        height, width, channels = image_shape
        if height * width > MAX_PIXELS:
            raise ValueError(
                f"An inpainter takes up to {MAX_PIXELS:,} pixels, not {height} × {width}."
            )
        sides = (
            max(2, ceil_div(side, self._multiple)) * self._multiple for side in (height, width)
        )
        with jax.ensure_compile_time_eval():
            return self._network_for((*sides, channels + 1))


def fill_holes(images: Any, holes: Any, inpainter: Inpainter | None = None) -> Array:
    """(N, H, W, C) images, filled wherever the (N, H, W) or (H, W) `holes` are not 0.

    By default with a smooth blend of the surroundings, which needs no weights. Under `jit`,
    `vmap` and `grad` it checks only shapes.
    """
    traced = is_traced(images, holes)
    pixels: Any = as_pixels(images) if traced else check_images(images, None)
    if np.shape(holes) not in (pixels.shape[:3], pixels.shape[1:3]):
        raise ValueError(f"holes has shape {np.shape(holes)}, but the images {pixels.shape}.")
    xp = jnp if traced else np
    rows = pixels, xp.broadcast_to(xp.asarray(holes) != 0, pixels.shape[:3])
    network = inpainter.network(pixels.shape[1:]) if inpainter else None
    if traced:
        return inpaint(network, *rows)
    if network is None:
        lanes = capacity(default_device(), Footprint(0, 8 * pixels[0].nbytes))
    else:
        network, lanes = network.frozen(), network.capacity(network.input_shape or ())
    return jax.device_put(map_chunks(_inpaint_chunk, network, rows, lanes))
