"""The Gabor layer, with the state-dict names of Pérez et al."""

from math import pi

import torch
from torch import Tensor, nn
from torch.nn import functional


class GaborLayer(nn.Module):
    """Every channel under every filter of a Gabor bank, then ReLU and a 1×1 convolution."""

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
        self.families, self.stride, self.padding = families, stride, padding
        count = families * orientations + extra_kernels
        self.Lambdas, self.psis, self.sigmas, self.gammas_y = (
            nn.Parameter(torch.randn(families + extra_kernels, 1, 1, 1)) for _ in range(4)
        )
        self.alphas = nn.Parameter(torch.randn(count, 1, 1))
        self.bias = nn.Parameter(torch.zeros(count)) if bias1 else None
        self.conv1x1 = nn.Conv2d(inputs * count, outputs, 1, bias=bias2)

        thetas = torch.arange(orientations) * (2 * pi / orientations)
        rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, size)] * 2, indexing="ij")
        turned = torch.complex(columns, rows) * torch.exp(1j * thetas).view(1, -1, 1, 1)
        x, y = turned.real.clone(), turned.imag.clone()
        for name, value in {"thetas": thetas, "x": x, "y": y, "x_sq": x**2, "y_sq": y**2}.items():
            self.register_buffer(name, value)

    def filters(self) -> Tensor:
        envelope = torch.exp(-(self.sigmas**2) * (self.x_sq + self.gammas_y**2 * self.y_sq))
        bank = envelope * torch.cos(self.Lambdas * self.x + self.psis)
        rotated, extra = bank[: self.families].flatten(0, 1), bank[self.families :, 0]
        return self.alphas * torch.cat([rotated, extra])

    def forward(self, images: Tensor) -> Tensor:
        planes = images.flatten(0, 1)[:, None]  # much faster than a grouped convolution
        bank = self.filters()[:, None]
        responses = functional.conv2d(planes, bank, self.bias, self.stride, self.padding).relu_()
        return self.conv1x1(responses.reshape(len(images), -1, *responses.shape[2:]))
