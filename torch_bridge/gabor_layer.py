"""The Gabor layer for users' own PyTorch networks."""

from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from jaxperturb.checks import check_choice, check_count
from jaxperturb.ops.gabor import as_pair, narrow_start
from jaxperturb.types import GaborStart
from torch_bridge.reference import gabor
from torch_bridge.reference.gabor import Sizes

# The limit on families, orientations and extra kernels, which only catches mistakes.
_MAX_COUNT = 2**16

# The layer is one operator, so that a trace shows it whole. PyTorch runs and differentiates it as
# the function below.
torch.library.define(
    "jaxperturb::gabor",
    "(Tensor images, Tensor mixing, Tensor[] parameters, Tensor? bias, Tensor x, Tensor y, "
    "int families, int[] stride, int[] padding) -> Tensor",
)


@torch.library.impl("jaxperturb::gabor", "CompositeImplicitAutograd")
def _gabor(
    images: Tensor,
    mixing: Tensor,
    parameters: list[Tensor],
    bias: Tensor | None,
    x: Tensor,
    y: Tensor,
    families: int,
    stride: Sizes,
    padding: Sizes,
) -> Tensor:
    bank = gabor.filter_bank(parameters, x, y, families)
    responses = gabor.filter_responses(images, bank, bias, stride, padding)
    return functional.conv2d(responses.relu(), mixing)


class GaborLayer(gabor.GaborLayer):
    """The Gabor layer of Pérez et al. (ECCV 2020), which can replace an `nn.Conv2d`.

    It has the authors' arguments and state-dict keys. `convert` turns it into the tuned JAX layer.

    Args:
        in_channels, out_channels: The numbers of channels.
        kernel_size, stride, padding: As in `nn.Conv2d`, each one number or one for each axis. By
            default the stride is 1 and the padding 0.
        kernels: The number of families, each of which is one learnt Gabor function. The default
            is 1.
        extra_kernels: The number of further families that have the angle 0 only. The default is 0.
        orientations: The number of angles at which each family is used. The default is 8.
        bias1: Whether each filter has a bias. The default is False.
        bias2: Whether the 1×1 convolution has one. The default is False.
        relu: Whether a ReLU follows the filters. The default is True. Without it the layer is
            converted as two ordinary convolutions.
        use_alphas: Whether each filter has a learnt scale α. The default is True.
        start: "narrow", the default, starts the filters as slow waves in a narrow envelope.
            "published" draws λ, ψ, σ and γ from N(0, 1), as the authors do.

    Example:
        >>> import torch, torch_bridge as tb
        >>> layer = tb.GaborLayer(3, 16, 5, stride=1, padding=2, kernels=2)
        >>> layer(torch.ones(1, 3, 8, 8)).shape
        torch.Size([1, 16, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        kernels: int = 1,
        extra_kernels: int = 0,
        orientations: int = 8,
        bias1: bool = False,
        bias2: bool = False,
        relu: bool = True,
        use_alphas: bool = True,
        *,
        start: GaborStart = "narrow",
    ) -> None:
        check_count("kernels", kernels, 0 if extra_kernels else 1, _MAX_COUNT)
        check_count("extra_kernels", extra_kernels, 0, _MAX_COUNT)
        check_count("orientations", orientations, 1, _MAX_COUNT)
        check_choice("start", start, get_args(GaborStart))
        if isinstance(padding, str):
            raise ValueError(f"padding is a number, or one for each axis, not {padding!r}.")
        size, strides = as_pair(kernel_size), as_pair(stride)
        super().__init__(
            in_channels,
            out_channels,
            size,
            strides,
            as_pair(padding),
            families=kernels,
            orientations=orientations,
            extra_kernels=extra_kernels,
            bias1=bias1,
            bias2=bias2,
        )
        self.relu = relu
        if not use_alphas:
            ones = torch.ones_like(self.alphas)
            del self.alphas
            self.register_buffer("alphas", ones, persistent=False)
        if start == "narrow":
            narrow = torch.from_numpy(narrow_start(kernels + extra_kernels, size, strides))
            for parameter, values in zip(self.bank_parameters(), narrow, strict=False):
                parameter.detach().copy_(values.view_as(parameter))

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) inputs to (N, out_channels, h, w) outputs."""
        if not self.relu:
            return self.conv1x1(self.responses(images))
        weights = self.conv1x1.weight, self.bank_parameters(), self.bias, self.x, self.y
        y = torch.ops.jaxperturb.gabor(images, *weights, self.families, self.stride, self.padding)
        return y if self.conv1x1.bias is None else y + self.conv1x1.bias[:, None, None]
