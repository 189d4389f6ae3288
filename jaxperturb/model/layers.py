"""Named layers: finding one, and laying out its activations."""

from collections.abc import Sequence
from difflib import get_close_matches
from math import log

from jax import Array

from jaxperturb.model.graph import Layer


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
