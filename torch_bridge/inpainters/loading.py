"""`load_inpainter`: converting an inpainting network, from a file or a module."""

from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from torch import nn

from jaxperturb import Inpainter
from jaxperturb.checks import check_count
from jaxperturb.io.files import PathLike
from torch_bridge.conversion.convert import convert
from torch_bridge.errors import ConversionError
from torch_bridge.inpainters.files import read_network

_MAX_MULTIPLE = 1024


class _AsClassifier(nn.Module):
    """Gives an inpainter the form that `convert` takes: one image in, and one vector out.

    The hole is the input's last channel, and the "logits" are the filled image's pixels.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inpainter = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        image, hole = x[:, :-1], x[:, -1:]
        filled = self.inpainter(image, hole)
        if not isinstance(filled, torch.Tensor) or filled.shape != image.shape:
            raise ConversionError(
                f"An inpainter returns one tensor of the image's shape, {tuple(image.shape)}, not "
                f"{getattr(filled, 'shape', type(filled).__name__)}."
            )
        return filled.permute(0, 2, 3, 1).flatten(1).clamp(0, 1)


def load_inpainter(
    source: PathLike | nn.Module, *, multiple: int = 8, trust_code: bool = False
) -> Inpainter:
    """Load an inpainting network for `fill_holes` and `remove_patch`.

    Args:
        source: The checkpoint, `config.yaml` or folder of DeepFill v1 or of LaMa. Or a module,
            which is copied. It takes an (N, C, H, W) image in [0, 1] that is zero in the hole, and
            an (N, 1, H, W) mask that is one in the hole, and returns the image in [0, 1].
        multiple: Images are padded until their sides are multiples of this, by default of 8.
        trust_code: Also open formats that can run code, such as the TorchScript `big-lama.pt`.
            By default they are refused.

    Returns:
        An Inpainter. It converts the network at its first use on each image size.

    Example:
        >>> import numpy as np, torch, jaxperturb as jp, torch_bridge as tb
        >>> class PaintGrey(torch.nn.Module):
        ...     def forward(self, image, hole):
        ...         return image + 0.5 * hole
        >>> inpainter = tb.load_inpainter(PaintGrey())
        >>> white, diagonal = np.ones((1, 16, 16, 3)), np.eye(16)
        >>> jp.fill_holes(white, diagonal, inpainter)[0, 0, :3, 0].tolist()
        [0.5, 1.0, 1.0]
    """
    if isinstance(source, nn.Module):
        module = deepcopy(source)
    else:
        module = read_network(Path(source), trust_code=trust_code)
    multiple = check_count("multiple", multiple, 1, _MAX_MULTIPLE)
    return Inpainter(partial(convert, _AsClassifier(module)), multiple=multiple)
