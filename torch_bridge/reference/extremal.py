"""Extremal perturbations (Fong, Patrick and Vedaldi, 2019), with the published defaults.

A mask's parameters are cells on a lattice, `spacing` pixels apart. Each pixel of the mask is a
smooth maximum over the nearby cells. The mask has a margin around the image.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.common import Model, gaussian_blur

# The blur pyramid runs from the most blurred image at level 0 to the sharp one at this level.
_SHARP_LEVEL = 7
# The inverse temperature of the smooth maximum.
_SHARPNESS = 20


class ExtremalResult(NamedTuple):
    """The (N, H, W) masks, the (N, steps) losses, and the last gradient of the cells."""

    region: Tensor
    loss: Tensor
    gradient: Tensor


def _blur_pyramid(images: Tensor, blur_sigma: float) -> Tensor:
    """Return (N, levels, C, H, W) copies of the images, blurred less and less."""
    sigmas = [blur_sigma * (1 - level / _SHARP_LEVEL) for level in range(_SHARP_LEVEL + 1)]
    levels = [gaussian_blur(images, sigma, math.ceil(4 * sigma), "zeros") for sigma in sigmas]
    return torch.stack(levels, 1)


def _neighbours(count: int, spacing: int, sigma: float, wraps: bool) -> tuple[Tensor, Tensor]:
    """For each position along one axis of the mask, find the nearby cells among `count`.

    Returns:
        Their indices and their signed distances in pixels, each (positions, neighbours). An index
        of `count` stands for the zeros beyond a lattice that does not wrap around.
    """
    radius = 1 + math.ceil(sigma / spacing)
    padding = 1 + math.ceil(2 * sigma / spacing)
    length = count * spacing if wraps else (count + 2 * (padding - radius) - 1) * spacing + 1
    positions = torch.arange(length)[:, None]
    cells = positions // spacing + torch.arange(2 * radius + 1) - padding
    indices = cells % count if wraps else cells.where((cells >= 0) & (cells < count), count)
    return indices, positions - sigma - spacing * cells


def extremal_perturbation(
    model: Model,
    images: Tensor,
    targets: Tensor,
    *,
    area: float = 0.1,
    steps: int = 800,
    lr: float = 0.01,
    area_weight: float = 300,
    growth: float = 1.0035,
    game: str = "preservation",
    spacing: int = 7,
    mask_sigma: float = 21,
    blur_sigma: float = 20,
    border: str = "published",
    start: Tensor | None = None,
) -> ExtremalResult:
    """Find the smooth mask of a fixed area that most affects each image's target logit.

    `start` holds the initial cells, which are all 1 by default.
    """
    count, _, height, width = images.shape
    margin = round(mask_sigma)
    # With an even border, the lattice also covers the margin, and wraps around.
    even_border = border == "even"
    overhang = 2 * margin if even_border else 0
    lattice = math.ceil((height + overhang) / spacing), math.ceil((width + overhang) / spacing)
    cells = images.new_ones(count, *lattice) if start is None else start.clone()
    cells.requires_grad_()

    rows, dy = _neighbours(lattice[0], spacing, mask_sigma, even_border)
    columns, dx = _neighbours(lattice[1], spacing, mask_sigma, even_border)
    distance = torch.hypot(dy[:, None, :, None].float(), dx[None, :, None].float())
    kernel = (-2 * (distance / mask_sigma - 0.5).clamp(min=0).square()).exp().to(images)
    pyramid = _blur_pyramid(images, blur_sigma)
    if even_border:  # undo the darkening by the zeros beyond the image
        pyramid /= _blur_pyramid(torch.ones_like(images[:1]), blur_sigma)

    def masks() -> tuple[Tensor, Tensor]:
        """Return the masks with their margin, and without it."""
        nearby = functional.pad(cells, (0, 1, 0, 1))[:, rows][..., columns].transpose(2, 3)
        values = (nearby * kernel).flatten(3)
        whole = (values * (_SHARPNESS * values).softmax(3)).sum(3)
        return whole, whole[:, margin : margin + height, margin : margin + width]

    def target_logit(mask: Tensor, mirrored: bool) -> Tensor:
        """Blur each pixel as much as the mask says, and return the model's target logit."""
        level = _SHARP_LEVEL * mask[:, None, None].expand(-1, 1, *images.shape[1:])
        floor = level.detach().floor()
        below = pyramid.gather(1, floor.long().clamp(max=_SHARP_LEVEL))
        above = pyramid.gather(1, (floor.long() + 1).clamp(max=_SHARP_LEVEL))
        perturbed = torch.lerp(below, above, level - floor)[:, 0]
        logits = model(perturbed.flip(3) if mirrored else perturbed)
        return logits.gather(1, targets[:, None])[:, 0]

    optimizer = torch.optim.SGD([cells], lr, momentum=0.9, dampening=0.9)
    losses = []
    for step in range(steps):
        whole, region = masks()
        # The area constraint: the sorted values should be zeros, and then enough ones.
        ordered = whole.flatten(1).sort(1).values
        size = ordered.shape[1]
        ones = area * (height * width if even_border else size)
        ideal = torch.arange(size) >= int(size - ones)
        loss = area_weight * growth**step * (ordered - ideal.to(ordered)).square().mean(1)
        mirrored = step % 2 == 0
        if game != "deletion":
            loss = loss - target_logit(region, mirrored)
        if game != "preservation":
            loss = loss + target_logit(1 - region, mirrored)
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
        cells.data.clamp_(0, 1)
        losses.append(loss.detach())
    _, region = masks()
    assert cells.grad is not None
    return ExtremalResult(region.detach(), torch.stack(losses, 1), cells.grad)
