"""Finding a layer by its name, and converting its activations between two layouts.

The *stored* layout is how the model holds a layer's output while it runs (`Layer.order`). The
*public* layout is what `Classifier.activations` returns: the batch axis first, and feature maps
channels-last.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from math import log

from jax import Array

from jaxperturb.model.graph import Layer


def find_layer(name: str, layers: Sequence[Layer]) -> Layer:
    """Return the layer with this name, or raise a ValueError that suggests similar names."""
    for layer in layers:
        if layer.name == name:
            return layer
    similar = get_close_matches(str(name), [layer.name for layer in layers])
    hint = f"Close: {', '.join(similar)}. " if similar else ""
    raise ValueError(
        f"The model has no layer {name!r}. {hint}model.layers() lists them; a module that "
        "computes nothing, or returns several tensors, is not among them."
    )


def _aspect_ratio_error(size: Sequence[int], image_size: Sequence[int]) -> float:
    """How far the aspect ratio of a (height, width) is from the image's, on a log scale."""
    return abs(log(size[0] / size[1] * image_size[1] / image_size[0]))


def _is_channels_first(layer: Layer, image_size: Sequence[int]) -> bool:
    """Tell an (N, C, H, W) output from an (N, H, W, C) one, since modules return both."""
    if len(layer.shape) != 4:
        return False
    innermost_axis = layer.order[-1] if layer.order else None
    if innermost_axis == 1 and layer.shape[3] > 1:
        return True  # A converted convolution stores its channels innermost.
    # Otherwise the height and width are the pair of axes that has the image's aspect ratio.
    error_if_first = _aspect_ratio_error(layer.shape[2:4], image_size)
    error_if_last = _aspect_ratio_error(layer.shape[1:3], image_size)
    if error_if_first == error_if_last:
        return innermost_axis != 3
    return error_if_first < error_if_last


def public_axes(layer: Layer, image_size: Sequence[int]) -> list[int]:
    """The axes of `layer.shape` in the order of the public layout, without the batch axis."""
    axes = [0, 2, 3, 1] if _is_channels_first(layer, image_size) else list(range(len(layer.shape)))
    # The batch axis is the first of size 1. There is none if the model has merged it into another.
    batch_axis = next((axis for axis in axes[:2] if layer.shape[axis] == 1), None)
    return [axis for axis in axes if axis != batch_axis]


def public_shape(layer: Layer, image_size: Sequence[int]) -> tuple[int, ...]:
    """The shape of one image's activations in the public layout."""
    return tuple(layer.shape[axis] for axis in public_axes(layer, image_size))


def _reorder_axes(
    batch: Array, layer: Layer, old_order: Sequence[int], new_order: Sequence[int]
) -> Array:
    """Transpose a batch of the layer's outputs. Either order may leave out axes of size 1."""
    old_axes = [axis for axis in old_order if layer.shape[axis] != 1]
    new_axes = [axis for axis in new_order if layer.shape[axis] != 1]
    batch = batch.reshape(len(batch), *(layer.shape[axis] for axis in old_axes))
    batch = batch.transpose(0, *(1 + old_axes.index(axis) for axis in new_axes))
    return batch.reshape(len(batch), *(layer.shape[axis] for axis in new_order))


def from_stored(value: Array, layer: Layer, image_size: Sequence[int]) -> Array:
    """Convert a batch of the layer's outputs from the stored layout to the public one."""
    return _reorder_axes(value, layer, layer.order, public_axes(layer, image_size))


def to_stored(activation: Array, layer: Layer, image_size: Sequence[int]) -> Array:
    """Convert a batch of the layer's outputs from the public layout to the stored one."""
    return _reorder_axes(activation, layer, public_axes(layer, image_size), layer.order)
