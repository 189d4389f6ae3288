"""PixelMask and Meaningful Perturbations. The defaults are the published settings.

To replay recorded noise, pass tensors that lead with (steps, images, samples).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Model = Callable[[Tensor], Tensor]


class MaskResult(NamedTuple):
    """(N, h, w) masks, (N, H, W) saliency, (N, steps) terms, and the last step's gradient."""

    mask: Tensor
    saliency: Tensor
    history: dict[str, Tensor]
    gradient: Tensor


def _descend(
    mask: Tensor,
    terms_at: Callable[[int], dict[str, Tensor]],
    steps: int,
    lr: float,
    beta2: float,
    decay: float,
    gradient_blur: float = 0,
) -> tuple[dict[str, Tensor], Tensor]:
    """Move `mask` in place. Returns the history and the last gradient."""
    optimizer = torch.optim.Adam([mask], lr=lr, betas=(0.9, beta2))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, lr * (1 - decay))
    rows = []
    for step in range(steps):
        terms = terms_at(step)
        optimizer.zero_grad()
        terms["loss"].sum().backward()
        mask.grad = _blur(mask.grad[:, None], gradient_blur)[:, 0]  # type: ignore[index]
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            mask.clamp_(0, 1)
        rows.append({name: term.detach() for name, term in terms.items()})
    assert mask.grad is not None
    return {name: torch.stack([row[name] for row in rows], 1) for name in rows[0]}, mask.grad


def _log_probabilities(model: Model, batch: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """log p and log(1 − p), each (N, S), from (N, S, C, H, W)."""
    logs = model(batch.flatten(0, 1)).log_softmax(1).unflatten(0, batch.shape[:2])
    index = targets.view(-1, 1, 1).expand(*batch.shape[:2], 1)
    return logs.gather(2, index)[..., 0], logs.scatter(2, index, -math.inf).logsumexp(2)


def _shifted(images: Tensor, offsets: Tensor | None) -> Tensor:
    """(N, S or 1, C, H, W): each image moved by each of its (N, S, 2) offsets."""
    if offsets is None:
        return images[:, None]
    reach, (height, width) = int(offsets.abs().max()), images.shape[2:]
    padded = functional.pad(images, [reach] * 4, mode="replicate")
    crops = [
        torch.stack([image[:, y : y + height, x : x + width] for y, x in corners])
        for image, corners in zip(padded, (reach - offsets).tolist(), strict=True)
    ]
    return torch.stack(crops)


def _offsets(recorded: Tensor | None, step: int, jitter: int, shape: torch.Size) -> Tensor | None:
    if recorded is not None:
        return recorded[step]
    return torch.randint(-jitter, jitter + 1, (*shape[:2], 2)) if jitter else None


def pixel_mask(
    model: Model,
    images: Tensor,
    targets: Tensor,
    *,
    steps: int = 300,
    noise_samples: int = 16,
    lr: float = 0.1,
    beta2: float = 0.999,
    decay: float = 0.0,
    l1: float = 1.0,
    tv: float = 0.0,
    obfuscation: str = "uniform",
    noise_scale: float = 1.0,
    mask_init: float | Tensor = 1.0,
    maximize_label: bool = True,
    gradient_blur: float = 0,
    game: str = "preservation",
    objective: str = "probability",
    jitter: int = 0,
    draws: Tensor | None = None,
    offsets: Tensor | None = None,
) -> MaskResult:
    mask = (images.new_zeros(images[:, 0].shape) + mask_init).requires_grad_()
    mean, std = (
        statistic(images.flatten(1), 1).view(-1, 1, 1, 1, 1)
        for statistic in (torch.mean, torch.std)
    )
    shape = torch.Size((len(images), noise_samples, *images.shape[1:]))
    log_goal = images.new_tensor(-math.inf if game == "deletion" else 0.0)
    if game == "preservation" and not maximize_label:
        with torch.no_grad():
            log_goal, _ = _log_probabilities(model, images[:, None], targets)

    def fill(step: int) -> Tensor:
        if obfuscation == "zeros":
            return images.new_zeros(shape)
        draw = torch.rand if obfuscation == "uniform" else torch.randn
        raw = draw(shape, device=images.device) if draws is None else draws[step]
        return mean + noise_scale * std * (2 * raw - 1 if obfuscation == "uniform" else raw)

    def terms_at(step: int) -> dict[str, Tensor]:
        m = mask[:, None, None]
        z = m * _shifted(images, _offsets(offsets, step, jitter, shape)) + (1 - m) * fill(step)
        # `torch.clamp` passes the gradient on a bound in some versions only.
        inside = z.detach().clamp(0, 1)
        log_p, log_rest = _log_probabilities(model, torch.where(inside == z, z, inside), targets)
        p = log_p.exp()
        if objective == "log":
            distortion = (-log_rest if game == "deletion" else (log_goal - log_p).abs()).mean(1)
        else:
            distortion = (log_goal.exp() - p).square().mean(1)
        size = (mask if game == "preservation" else 1 - mask).abs().mean((1, 2))
        squares = sum(mask.diff(dim=dim).square().sum((1, 2)) for dim in (1, 2))
        roughness = squares / torch.tensor(mask[0].numel())
        loss = distortion + l1 * size + tv * roughness
        return {
            "loss": loss,
            "distortion": distortion,
            "probability": p.mean(1),
            "l1": size,
            "tv": roughness,
        }

    history, gradient = _descend(mask, terms_at, steps, lr, beta2, decay, gradient_blur)
    final = mask.detach()
    return MaskResult(final, final if game == "preservation" else 1 - final, history, gradient)


def _blur(images: Tensor, sigma: float, size: int | None = None) -> Tensor:
    if sigma == 0:
        return images
    radius = math.ceil(3 * sigma) if size is None else size // 2
    taps = torch.arange(-radius, radius + 1).to(images).square().div(-2 * sigma**2).softmax(0)
    planes = functional.pad(images.flatten(0, 1)[:, None], [radius] * 4, mode="reflect")
    planes = functional.conv2d(planes, taps.view(1, 1, -1, 1))
    return functional.conv2d(planes, taps.view(1, 1, 1, -1)).view(images.shape)


def meaningful_perturbation(
    model: Model,
    images: Tensor,
    targets: Tensor,
    *,
    std: float | Tensor = 1.0,
    steps: int = 100,
    noise_samples: int = 1,
    lr: float = 0.2,
    beta2: float = 0.999,
    decay: float = 0.0,
    l1: float = 0.01,
    tv: float = 0.02,
    tv_beta: float = 3.0,
    noise_std: float = 1.0,
    mask_size: int | tuple[int, int] = 28,
    mask_init: float | Tensor = 1.0,
    game: str = "deletion",
    fill: str = "blur",
    blur_sigma: float = 5.0,
    blur_size: int | None = 11,
    mask_blur: float = 0.0,
    objective: str = "probability",
    jitter: int = 0,
    draws: Tensor | None = None,
    fill_draws: Tensor | None = None,
    offsets: Tensor | None = None,
) -> MaskResult:
    """`std` is the model's own, shaped (1, C, 1, 1): the unit of `noise_std`."""
    size = (mask_size, mask_size) if isinstance(mask_size, int) else mask_size
    mask = (images.new_zeros(len(images), *size) + mask_init).requires_grad_()
    shape = torch.Size((len(images), noise_samples, *images.shape[1:]))
    if fill == "blur":
        background = _blur(images, blur_sigma, blur_size)
    else:
        background = images.mean((2, 3), keepdim=True).expand_as(images)
    spread = images.flatten(1).std(1, correction=0).view(-1, 1, 1, 1, 1)

    def upsample(small: Tensor) -> Tensor:
        large = functional.interpolate(small[:, None], images.shape[2:], mode="bilinear")
        return _blur(large, mask_blur)

    def normal(recorded: Tensor | None, step: int) -> Tensor:
        return torch.randn(shape, device=images.device) if recorded is None else recorded[step]

    def terms_at(step: int) -> dict[str, Tensor]:
        m, moves = upsample(mask)[:, None], _offsets(offsets, step, jitter, shape)
        replacement = _shifted(background, moves)
        if fill == "noise":
            replacement = replacement + spread * normal(fill_draws, step)
        z = m * _shifted(images, moves) + (1 - m) * replacement
        log_p, log_rest = _log_probabilities(
            model, z + noise_std * std * normal(draws, step), targets
        )
        p = log_p.exp().mean(1)
        distortion, marked = (p, 1 - mask) if game == "deletion" else (1 - p, mask)
        if objective == "log":
            distortion = -(log_rest if game == "deletion" else log_p).mean(1)
        area, roughness = marked.abs().mean((1, 2)), torch.zeros_like(p)
        for dim in (1, 2):
            jumps = mask.diff(dim=dim).abs()
            powers = torch.where(jumps > 0, jumps, 1).pow(tv_beta) * (jumps > 0)
            roughness = roughness + powers.mean((1, 2))
        loss = distortion + l1 * area + tv * roughness
        return {
            "loss": loss,
            "distortion": distortion,
            "probability": p,
            "l1": area,
            "tv": roughness,
        }

    history, gradient = _descend(mask, terms_at, steps, lr, beta2, decay)
    large = upsample(mask.detach())[:, 0]
    low, high = large.amin((1, 2), keepdim=True), large.amax((1, 2), keepdim=True)
    saliency = (high - large if game == "deletion" else large - low) / (high - low)
    return MaskResult(mask.detach(), saliency.nan_to_num(), history, gradient)
