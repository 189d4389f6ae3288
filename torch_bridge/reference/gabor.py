"""The Gabor layer, with the state-dict names of Pérez et al."""

from collections.abc import Sequence
from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional

# One number for both axes, or one for each.
Sizes = int | Sequence[int]


def filter_bank(parameters: Sequence[Tensor], x: Tensor, y: Tensor, families: int) -> Tensor:
    """Return the (filters, height, width) bank: α · exp(−σ²(x² + γ²y²)) · cos(λx + ψ)."""
    lambdas, psis, sigmas, gammas, alphas = parameters
    bank = torch.exp(-(sigmas**2) * (x**2 + gammas**2 * y**2)) * torch.cos(lambdas * x + psis)
    return alphas * torch.cat([bank[:families].flatten(0, 1), bank[families:, 0]])


def filter_responses(
    images: Tensor, bank: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes
) -> Tensor:
    """Convolve each of the C channels with each of the Q filters, which gives C·Q channels."""
    # Each channel becomes an image of its own, which is much faster than a grouped convolution.
    planes = images.flatten(0, 1)[:, None]
    responses = functional.conv2d(planes, bank[:, None], bias, stride, padding)
    return responses.reshape(images.shape[0], -1, *responses.shape[2:])


class GaborLayer(nn.Module):
    """Convolves each channel with every filter of a Gabor bank, then applies ReLU and a 1×1 conv.

    Args:
        inputs, outputs: The numbers of channels.
        size, stride, padding: As in `nn.Conv2d`.
        families: The number of learned Gabor functions, each of which is used at every orientation.
        orientations: The number of rotations, evenly spread over a full turn.
        extra_kernels: The number of further Gabor functions, which are not rotated.
        bias1: Whether the Gabor filters have a bias.
        bias2: Whether the 1×1 convolution has one.
    """

    # The coordinates of a filter's pixels at each orientation, and their squares.
    x: Tensor
    y: Tensor
    x_sq: Tensor
    y_sq: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        *,
        families: int,
        orientations: int = 8,
        extra_kernels: int = 0,
        bias1: bool = False,
        bias2: bool = False,
    ) -> None:
        super().__init__()
        self.families = families
        self.stride = stride
        self.padding = padding
        filter_count = families * orientations + extra_kernels
        self.Lambdas, self.psis, self.sigmas, self.gammas_y = (
            nn.Parameter(torch.randn(families + extra_kernels, 1, 1, 1)) for _ in range(4)
        )
        self.alphas = nn.Parameter(torch.randn(filter_count, 1, 1))
        self.bias = nn.Parameter(torch.zeros(filter_count)) if bias1 else None
        self.conv1x1 = nn.Conv2d(inputs * filter_count, outputs, 1, bias=bias2)

        thetas = torch.arange(orientations) * (2 * pi / orientations)
        sides = size if isinstance(size, Sequence) else (size, size)
        axes = [torch.linspace(-1, 1, side) for side in sides]
        rows, columns = torch.meshgrid(axes, indexing="ij")
        rotated = torch.complex(columns, rows) * torch.exp(1j * thetas).view(1, -1, 1, 1)
        x, y = rotated.real.clone(), rotated.imag.clone()
        for name, value in {"thetas": thetas, "x": x, "y": y, "x_sq": x**2, "y_sq": y**2}.items():
            self.register_buffer(name, value)

    def bank_parameters(self) -> list[Tensor]:
        """Return λ, ψ, σ, γ and α."""
        return [self.Lambdas, self.psis, self.sigmas, self.gammas_y, self.alphas]

    def filters(self) -> Tensor:
        """Return the (filters, height, width) bank."""
        return filter_bank(self.bank_parameters(), self.x, self.y, self.families)

    def responses(self, images: Tensor) -> Tensor:
        """Return what the filters give, before the ReLU."""
        return filter_responses(images, self.filters(), self.bias, self.stride, self.padding)

    def forward(self, images: Tensor) -> Tensor:
        return self.conv1x1(self.responses(images).relu())
