"""The Gabor layer, which becomes one node so that it gets the tuned kernels."""

import numpy as np
import torch

from jaxperturb.ops.gabor import rotated_grids
from jaxperturb.ops.windows import Window
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import reshape_operand
from torch_bridge.conversion.lowering.patches import Sizes, as_pair
from torch_bridge.conversion.lowering.registry import LOWERINGS
from torch_bridge.conversion.lowering.spatial import apply_window


def _gabor(
    b: Builder,
    images: Value,
    mixing: Operand,
    parameters: list[Operand],
    bias: Operand | None,
    x: torch.Tensor,
    y: torch.Tensor,
    families: int,
    stride: Sizes,
    padding: Sizes,
) -> Value:
    """Lower the operator of `torch_bridge.GaborLayer`. `parameters` are λ, ψ, σ, γ and α."""
    _, orientations, height, width = x.shape
    _, *usual_grids = rotated_grids((height, width), orientations)
    grids = torch.cat([x, y]).float().cpu()
    if not np.allclose(grids, usual_grids, atol=1e-2):
        raise NotLowerable("has other buffers x and y than the Gabor layer's usual grid")
    top, left = as_pair(padding)
    window = Window((height, width), as_pair(stride), ((top, top), (left, left)))
    weights = [b.weight(reshape_operand(b, mixing, mixing.shape[:2]), (1, 0))]
    weights += [b.weight(tensor) for tensor in (*parameters, bias) if tensor is not None]
    bank_shape = {"orientations": orientations, "extra_kernels": parameters[0].shape[0] - families}
    return apply_window(b, "gabor", images, mixing.shape[0], window, *weights, **bank_shape)


LOWERINGS["jaxperturb.gabor"] = _gabor
