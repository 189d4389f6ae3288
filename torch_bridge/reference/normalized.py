"""A PyTorch module that takes pixels, as a Classifier does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalized(nn.Module):
    """`module((pixels - mean) / std)`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, module: nn.Module, mean: float | Sequence[float], std: float | Sequence[float]
    ) -> None:
        super().__init__()
        self.module = module
        like = next(module.parameters(), torch.empty(0))
        self.register_buffer("mean", like.new_tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", like.new_tensor(std).view(1, -1, 1, 1))
        self.training = module.training

    def forward(self, pixels: Tensor) -> Tensor:
        return self.module((pixels - self.mean) / self.std)
