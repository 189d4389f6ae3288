"""What several references share."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

# A function from (N, C, H, W) pixels in [0, 1] to (N, classes) logits.
Model = Callable[[Tensor], Tensor]


def gaussian_blur(
    images: Tensor, sigma: float, radius: int, border: Literal["zeros", "reflect"]
) -> Tensor:
    """Blur each channel of (N, C, H, W) images, with a kernel of side 2·radius + 1."""
    if sigma == 0:
        return images
    offsets = torch.arange(-radius, radius + 1).to(images)
    kernel = offsets.square().div(-2 * sigma**2).softmax(0)
    planes = images.flatten(0, 1)[:, None]
    padding = "same"
    if border == "reflect":
        planes = functional.pad(planes, [radius] * 4, mode="reflect")
        padding = "valid"
    planes = functional.conv2d(planes, kernel.view(1, 1, -1, 1), padding=padding)
    return functional.conv2d(planes, kernel.view(1, 1, 1, -1), padding=padding).view(images.shape)
