"""Finding, in the PyTorch module, the layer that our Grad-CAM reads by default."""

from collections.abc import Callable

from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.model.grids import Grids
from jaxperturb.model.layers import public_axes
from torch_bridge.reference.grad_cam import CamLayer
from torch_bridge.validation.passes import unwrapped


def default_cam_layer(model: Classifier) -> tuple[str, int, Callable[[Tensor], Tensor]]:
    """Describe Grad-CAM's default layer in PyTorch's terms.

    Returns:
        The submodule's name, which of its calls is meant, and a function that turns its output
        into (N, C, h, w).
    """
    grids = Grids(model)
    layer = grids.default_layer()
    grid = grids.of(layer)
    assert grid is not None and model.input_shape is not None
    image_size = model.input_shape[:2]
    name, _, call = layer.name.partition("@")

    def to_map(output: Tensor) -> Tensor:
        if output.ndim == 4:
            channel_axis = public_axes(layer, image_size)[-1]
            return output.movedim(channel_axis, 1)
        batch_axis = layer.shape.index(1)
        patch_tokens = output.movedim(batch_axis, 0)[:, grid.patches]
        return patch_tokens.unflatten(1, (grid.height, grid.width)).movedim(-1, 1)

    return name, int(call or 0), to_map


def cam_keywords(module: nn.Module, model: Classifier) -> CamLayer:
    """Return the keywords that make a reference read that layer of a `pixel_module`."""
    name, call, to_map = default_cam_layer(model)
    return CamLayer(layer=unwrapped(module).get_submodule(name), call=call, to_map=to_map)
