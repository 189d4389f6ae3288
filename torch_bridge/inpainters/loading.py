"""`load_inpainter`: an inpainting network by path, or as a module, converted."""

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


class _AsVector(nn.Module):
    """What `convert` takes: the hole as the image's last channel, and one vector out."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inpainter = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        image = x[:, :-1]
        filled = self.inpainter(image, x[:, -1:])
        if not isinstance(filled, torch.Tensor) or filled.shape != image.shape:
            raise ConversionError(
                f"An inpainter returns one tensor of the image's shape, {tuple(image.shape)}, not "
                f"{getattr(filled, 'shape', type(filled).__name__)}."
            )
        return filled.permute(0, 2, 3, 1).flatten(1).clamp(0, 1)


def load_inpainter(
    source: PathLike | nn.Module, *, multiple: int = 8, trust_code: bool = False
) -> Inpainter:
    """An inpainter for `remove_patch`. It is converted at its first use on each image size.

    Args:
        source: DeepFill v1's or LaMa's checkpoint, `config.yaml` or folder. Or a module that
            takes an (N, C, H, W) image in [0, 1], zero in the hole, and an (N, 1, H, W) hole of
            ones, and returns the image in [0, 1]. The module is copied.
        multiple: Images are padded until their sides are multiples of this.
        trust_code: Open formats that can run code, such as the TorchScript `big-lama.pt`.
    """
    is_module = isinstance(source, nn.Module)
    module = deepcopy(source) if is_module else read_network(Path(source), trust_code=trust_code)  # type: ignore[arg-type]
    network_for = partial(convert, _AsVector(module))  # type: ignore[arg-type]
    return Inpainter(network_for, multiple=check_count("multiple", multiple, 1, 1024))
