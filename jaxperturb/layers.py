"""Named layers: finding one, laying out its activations, and seeing them as a grid."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from math import log, prod, sqrt
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxperturb.graph import Layer

# Class, distillation and register tokens come before the patches.
_MOST_PREFIX_TOKENS = 8


class Grid(NamedTuple):
    """Where a layer's positions lie on the image, after `prefix` tokens that lie nowhere."""

    height: int
    width: int
    prefix: int = 0


def find_layer(name: str, layers: Sequence[Layer]) -> Layer:
    for layer in layers:
        if layer.name == name:
            return layer
    near = get_close_matches(str(name), [layer.name for layer in layers])
    hint = f"Close: {', '.join(near)}. " * bool(near)
    raise ValueError(
        f"The model has no layer {name!r}. {hint}model.layers() lists them; a module that "
        "computes nothing, or returns several tensors, is not among them."
    )


def _distortion(size: Sequence[int], image_size: Sequence[int]) -> float:
    return abs(log(size[0] / size[1] * image_size[1] / image_size[0]))


def _is_channels_first(layer: Layer, image_size: Sequence[int]) -> bool:
    """Modules return feature maps both ways round. Rows and columns have the image's shape."""
    if len(layer.shape) != 4:
        return False
    if layer.order[-1:] == (1,) and layer.shape[3] > 1:
        return True  # as a convolution leaves it
    first, last = (_distortion(layer.shape[at : at + 2], image_size) for at in (2, 1))
    return first < last or (first == last and layer.order[-1:] != (3,))


def public_axes(layer: Layer, image_size: Sequence[int]) -> list[int]:
    """The axes of `layer.shape`, as activations show them behind the batch axis."""
    axes = [0, 2, 3, 1] if _is_channels_first(layer, image_size) else list(range(len(layer.shape)))
    # The batch axis is the first of size 1, unless the model has merged it into another.
    batch = [axis for axis in axes[:2] if layer.shape[axis] == 1][:1]
    return [axis for axis in axes if axis not in batch]


def public_shape(layer: Layer, image_size: Sequence[int]) -> tuple[int, ...]:
    return tuple(layer.shape[axis] for axis in public_axes(layer, image_size))


def _rearranged(x: Array, layer: Layer, source: Sequence[int], goal: Sequence[int]) -> Array:
    source, moved = ([axis for axis in axes if layer.shape[axis] != 1] for axes in (source, goal))
    x = x.reshape(len(x), *(layer.shape[axis] for axis in source))
    x = x.transpose(0, *(1 + source.index(axis) for axis in moved))
    return x.reshape(len(x), *(layer.shape[axis] for axis in goal))


def from_stored(value: Array, layer: Layer, image_size: Sequence[int]) -> Array:
    return _rearranged(value, layer, layer.order, public_axes(layer, image_size))


def to_stored(activation: Array, layer: Layer, image_size: Sequence[int]) -> Array:
    return _rearranged(activation, layer, public_axes(layer, image_size), layer.order)


def find_grid(layer: Layer, image_size: Sequence[int]) -> Grid | None:
    """For a feature map (h, w, C) or tokens (T, C) that cover the image."""
    shape = public_shape(layer, image_size)
    if len(shape) == 3 and len(layer.shape) == 4:
        return Grid(*shape[:2]) if prod(shape[:2]) > 1 else None
    if len(shape) != 2 or len(layer.order) != 2 or layer.order[0] > layer.order[1]:
        return None
    for prefix in range(min(_MOST_PREFIX_TOKENS + 1, shape[0] - 1)):
        patches = shape[0] - prefix
        # A strided layer rounds each side up or down, so try the grids around the exact one.
        exact = sqrt(patches * image_size[0] / image_size[1])
        for height in {max(1, int(np.floor(exact))), int(np.ceil(exact))}:
            width = patches // height
            skew = abs(height * image_size[1] - width * image_size[0])
            if height * width == patches and skew < max(image_size):
                return Grid(height, width, prefix)
    return None


def _is_called(layer: Layer, pattern: str) -> bool:
    return bool(re.search(pattern, f"{layer.kind} {layer.name.rpartition('.')[2]}", re.IGNORECASE))


def default_layer(layers: Sequence[Layer], image_size: Sequence[int]) -> Layer:
    """The last layer that is a grid, and whose positions still reach the logits."""
    grids = ((layer, grid) for layer in reversed(layers) if (grid := find_grid(layer, image_size)))
    if (found := next(grids, None)) is None:
        raise ValueError("The model has no layer with a grid of positions, as Grad-CAM needs.")
    last, grid = found
    if not grid.prefix:
        return last
    # The head reads the class token, which sees the patches last in the final attention.
    end = max(
        (i for i, layer in enumerate(layers) if _is_called(layer, "attention|attn")), default=0
    )
    norms = [n for n in layers[:end] if _is_called(n, r"norm|\bln") and n.shape == last.shape]
    if not norms:
        raise ValueError(
            "The model has a class token, but no norm layer is known before its last attention. "
            "Choose the layer that feeds that attention, with layer=."
        )
    return norms[-1]
