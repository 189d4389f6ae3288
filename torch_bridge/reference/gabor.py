"""The Gabor layer, with the state-dict names of Pérez et al."""

from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional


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
        size: int,
        stride: int = 1,
        padding: int = 0,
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
        axis = torch.linspace(-1, 1, size)
        rows, columns = torch.meshgrid(axis, axis, indexing="ij")
        rotated = torch.complex(columns, rows) * torch.exp(1j * thetas).view(1, -1, 1, 1)
        x, y = rotated.real.clone(), rotated.imag.clone()
        for name, value in {"thetas": thetas, "x": x, "y": y, "x_sq": x**2, "y_sq": y**2}.items():
            self.register_buffer(name, value)

    def filters(self) -> Tensor:
        """Return the (filters, size, size) bank: α · exp(−σ²(x² + γ²y²)) · cos(λx + ψ)."""
        envelope = torch.exp(-(self.sigmas**2) * (self.x_sq + self.gammas_y**2 * self.y_sq))
        bank = envelope * torch.cos(self.Lambdas * self.x + self.psis)
        rotated = bank[: self.families].flatten(0, 1)
        extra = bank[self.families :, 0]
        return self.alphas * torch.cat([rotated, extra])

    def forward(self, images: Tensor) -> Tensor:
        # Each channel becomes an image of its own, which is much faster than a grouped convolution.
        planes = images.flatten(0, 1)[:, None]
        bank = self.filters()[:, None]
        responses = functional.conv2d(planes, bank, self.bias, self.stride, self.padding).relu_()
        return self.conv1x1(responses.reshape(len(images), -1, *responses.shape[2:]))
