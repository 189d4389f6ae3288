"""A PyTorch module that takes pixels, as a Classifier does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalized(nn.Module):
    """Computes `module((pixels - mean) / std)`, with one mean and std, or one for each channel."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, module: nn.Module, mean: float | Sequence[float], std: float | Sequence[float]
    ) -> None:
        super().__init__()
        self.module = module
        weight = next(module.parameters(), torch.empty(0))  # for its type and device
        self.register_buffer("mean", weight.new_tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", weight.new_tensor(std).view(1, -1, 1, 1))
        self.training = module.training

    def forward(self, pixels: Tensor) -> Tensor:
        return self.module((pixels - self.mean) / self.std)
