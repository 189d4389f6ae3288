"""Extremal perturbations. The defaults are the published settings."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _blurred(images: Tensor, sigma: float) -> Tensor:
    if sigma == 0:
        return images
    radius = math.ceil(4 * sigma)
    taps = torch.arange(-radius, radius + 1).to(images).square().div(-2 * sigma**2).softmax(0)
    planes = functional.conv2d(
        images.flatten(0, 1)[:, None], taps.view(1, 1, -1, 1), padding="same"
    )
    return functional.conv2d(planes, taps.view(1, 1, 1, -1), padding="same").view(images.shape)


def _neighbours(count: int, spacing: int, sigma: float, wraps: bool) -> tuple[Tensor, Tensor]:
    """For each line of the mask and its margin: the nearby parameters, and the gaps to them.

    An index of `count` stands for the zeros beyond a lattice that does not wrap around.
    """
    radius, padding = 1 + math.ceil(sigma / spacing), 1 + math.ceil(2 * sigma / spacing)
    length = count * spacing if wraps else (count + 2 * (padding - radius) - 1) * spacing + 1
    lines = torch.arange(length)[:, None]
    near = lines // spacing + torch.arange(2 * radius + 1) - padding
    index = near % count if wraps else near.where((near >= 0) & (near < count), count)
    return index, lines - sigma - spacing * near


def extremal_perturbation(
    model: Callable[[Tensor], Tensor],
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
) -> tuple[Tensor, Tensor, Tensor]:
    """The (N, H, W) regions, the (N, steps) losses, and the last gradient of the parameters."""
    count, _, height, width = images.shape
    margin, even = round(mask_sigma), border == "even"
    shape = count, *(math.ceil((side + 2 * margin * even) / spacing) for side in (height, width))
    cells = (images.new_ones(shape) if start is None else start.clone()).requires_grad_()
    (rows, down), (columns, right) = (_neighbours(n, spacing, mask_sigma, even) for n in shape[1:])
    distance = torch.hypot(down[:, None, :, None].float(), right[None, :, None].float())
    weights = (-2 * (distance / mask_sigma - 0.5).clamp(min=0).square()).exp().to(images)
    sigmas = [blur_sigma * (1 - level / 7) for level in range(8)]
    pyramid = torch.stack([_blurred(images, sigma) for sigma in sigmas], 1)
    if even:
        pyramid /= torch.stack([_blurred(torch.ones_like(images[:1]), s) for s in sigmas], 1)

    def masks() -> tuple[Tensor, Tensor]:
        near = functional.pad(cells, (0, 1, 0, 1))[:, rows][..., columns].transpose(2, 3)
        values = (near * weights).flatten(3)
        whole = (values * (20 * values).softmax(3)).sum(3)
        return whole, whole[:, margin : margin + height, margin : margin + width]

    def reward(mask: Tensor, mirrored: bool) -> Tensor:
        place = 7 * mask[:, None, None].expand(-1, 1, *images.shape[1:])
        low = place.detach().floor()
        ends = [pyramid.gather(1, (low.long() + k).clamp(max=7)) for k in (0, 1)]
        view = torch.lerp(ends[0], ends[1], place - low)[:, 0]
        return model(view.flip(3) if mirrored else view).gather(1, targets[:, None])[:, 0]

    optimizer, history = torch.optim.SGD([cells], lr, momentum=0.9, dampening=0.9), []
    for step in range(steps):
        whole, region = masks()
        ordered = whole.flatten(1).sort(1)[0]
        size = ordered.shape[1]
        goal = torch.arange(size) >= int(size - area * (height * width if even else size))
        loss = area_weight * growth**step * (ordered - goal.to(ordered)).square().mean(1)
        if game != "deletion":
            loss = loss - reward(region, step % 2 == 0)
        if game != "preservation":
            loss = loss + reward(1 - region, step % 2 == 0)
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
        cells.data.clamp_(0, 1)
        history.append(loss.detach())
    assert cells.grad is not None
    return masks()[1].detach(), torch.stack(history, 1), cells.grad
