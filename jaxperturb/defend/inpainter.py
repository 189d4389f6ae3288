"""Filling holes in images of any size, with an inpainting network or without one."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import as_pixels, check_images, is_traced
from jaxperturb.defend.fill import smooth_fill
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.backend import default_device
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.devices import Footprint, capacity
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import AnyArray, HasArrayMethod, Images

# DeepFill's attention holds several arrays of (pixels / 64)² scores, each 1 GB at this size.
MAX_PIXELS = 1024 * 1024
# The smooth fill needs the memory of about this many copies of an image.
_SMOOTH_FILL_COPIES = 8


def paint(network: Classifier, images: Array, holes: Array) -> Array:
    """Run an `Inpainter.network` on (N, H, W, C) images and (N, H, W) holes. This is pure.

    It returns the network's whole output, in which the pixels outside the holes change too.
    """
    count, height, width, channels = images.shape
    rows, columns, _ = network.input_shape or ()
    stacked = jnp.concatenate([jnp.where(holes[..., None], 0, images), holes[..., None]], 3)
    padded = jnp.pad(
        stacked, ((0, 0), (0, rows - height), (0, columns - width), (0, 0)), "symmetric"
    )
    return network.apply(padded).reshape(count, rows, columns, channels)[:, :height, :width]


def inpaint(network: Classifier | None, images: Array, holes: Array) -> Array:
    """Fill the holes with the network, or smoothly if it is None. Other pixels stay bit for bit."""
    if network is None:
        return jax.vmap(smooth_fill)(images, holes)
    return jnp.where(holes[..., None], paint(network, images, holes), images)


@jax.jit
def _inpaint_chunk(network: Classifier | None, chunk: tuple[Array, Array]) -> Array:
    return inpaint(network, *chunk)


class Inpainter:
    """An inpainting network, for `fill_holes` and `remove_patch`.

    `torch_bridge.load_inpainter` makes one from DeepFill, LaMa or any PyTorch module.

    Args:
        network_for: Takes a shape (H, W, C + 1), and returns a Classifier with that `input_shape`.
            Its input is the image with zeros in the hole, and the hole's mask as a last channel.
            Its "logits" are the H·W·C pixels of the filled image.
        multiple: Images are mirrored at the bottom and right until their sides are multiples of
            this, and at least twice this. The default is 8.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> def paint_white(x):
        ...     return (x[..., :3] + x[..., 3:]).reshape(len(x), -1)
        >>> inpainter = jp.Inpainter(lambda shape: jp.Classifier(paint_white, input_shape=shape))
        >>> filled = jp.fill_holes(np.zeros((1, 4, 4, 3)), np.eye(4), inpainter)
        >>> filled[0, 1, :, 0].tolist()
        [0.0, 1.0, 0.0, 0.0]
    """

    def __init__(
        self, network_for: Callable[[tuple[int, ...]], Classifier], multiple: int = 8
    ) -> None:
        self._network_for = lru_cache(maxsize=4)(network_for)
        self._multiple = multiple

    def __repr__(self) -> str:
        return f"Inpainter(multiple={self._multiple})"

    def network(self, image_shape: Sequence[int]) -> Classifier:
        """Return the network for images of this (H, W, C), as the pytree that `inpaint` takes."""
        height, width, channels = image_shape
        if height * width > MAX_PIXELS:
            raise ValueError(
                f"An inpainter takes up to {MAX_PIXELS:,} pixels, not {height} × {width}."
            )
        padded_size = [
            max(2, ceil_div(side, self._multiple)) * self._multiple for side in (height, width)
        ]
        # The network is cached, so it must not hold tracers of a caller's `jit`.
        with jax.ensure_compile_time_eval():
            return self._network_for((*padded_size, channels + 1))


def fill_holes(
    images: Images, holes: AnyArray | HasArrayMethod, inpainter: Inpainter | None = None
) -> Array:
    """Fill holes in images from their surroundings.

    It also works under `jit`, `vmap` and `grad`, where it checks only the shapes.

    Args:
        images: (N, H, W, C) pixels in [0, 1], or uint8.
        holes: (N, H, W) masks, or one (H, W) mask for all images. Pixels that are not 0 are filled.
        inpainter: The network that fills them. The default, None, is a smooth blend of the
            surroundings, which needs no weights.

    Returns:
        (N, H, W, C) images in [0, 1]. The pixels outside the holes are unchanged, bit for bit.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> images = np.full((1, 4, 4, 3), 0.25)
        >>> images[0, 1, 2] = 1
        >>> filled = jp.fill_holes(images, holes=images[..., 0] == 1)
        >>> round(float(filled[0, 1, 2, 0]), 3)
        0.25
    """
    traced = is_traced(images, holes)
    pixels = as_pixels(images) if traced else check_images(images, None)
    xp: ModuleType = jnp if traced else np
    masks = xp.asarray(holes) != 0
    if masks.shape not in (pixels.shape[:3], pixels.shape[1:3]):
        raise ValueError(f"holes has shape {masks.shape}, but the images {pixels.shape}.")
    masks = xp.broadcast_to(masks, pixels.shape[:3])
    network = inpainter.network(pixels.shape[1:]) if inpainter else None
    if traced:
        return inpaint(network, jnp.asarray(pixels), masks)
    if network is None:
        footprint = Footprint(0, _SMOOTH_FILL_COPIES * pixels[0].nbytes)
        device_capacity = capacity(default_device(), footprint)
    else:
        device_capacity = network.capacity(network.input_shape or ())
        network = network.frozen()
    return as_jax(map_chunks(_inpaint_chunk, network, (pixels, masks), device_capacity))
