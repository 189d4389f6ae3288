"""PixelMask and Meaningful Perturbations. The defaults are the published settings.

In shapes, N counts the images and S the noise samples of each. To replay noise that another
implementation drew, pass `draws`, `fill_draws` and `offsets` whose first axes are (steps, N, S).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.common import Model, gaussian_blur


class MaskResult(NamedTuple):
    """The end of a mask's optimisation.

    Attributes:
        mask: (N, h, w), where 1 keeps the image.
        saliency: (N, H, W), where 1 is important.
        history: The (N, steps) values of the loss and of each of its terms.
        gradient: (N, h, w), the gradient of the last step.
    """

    mask: Tensor
    saliency: Tensor
    history: dict[str, Tensor]
    gradient: Tensor


def _blur(images: Tensor, sigma: float, size: int | None = None) -> Tensor:
    """Blur with a kernel of side `size`, which by default reaches out to 3σ."""
    radius = math.ceil(3 * sigma) if size is None else size // 2
    return gaussian_blur(images, sigma, radius, "reflect")


def optimize_mask(
    mask: Tensor,
    terms_at: Callable[[int], dict[str, Tensor]],
    steps: int,
    lr: float,
    beta2: float,
    decay: float,
    gradient_blur: float = 0,
) -> tuple[dict[str, Tensor], Tensor]:
    """Minimise `terms_at(step)["loss"]` with Adam, changing `mask` in place.

    Returns:
        The history of all terms, and the last gradient.
    """
    optimizer = torch.optim.Adam([mask], lr=lr, betas=(0.9, beta2))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, lr * (1 - decay))
    rows = []
    for step in range(steps):
        terms = terms_at(step)
        optimizer.zero_grad()
        terms["loss"].sum().backward()
        assert mask.grad is not None
        gradient = _blur(mask.grad[:, None], gradient_blur)[:, 0]
        mask.grad = gradient
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            mask.clamp_(0, 1)
        rows.append({name: term.detach() for name, term in terms.items()})
    history = {name: torch.stack([row[name] for row in rows], 1) for name in rows[0]}
    return history, gradient


def log_probabilities(model: Model, batch: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return log p and log(1 − p) of the targets, each (N, S), for (N, S, C, H, W) images."""
    logs = model(batch.flatten(0, 1)).log_softmax(1).unflatten(0, batch.shape[:2])
    index = targets.view(-1, 1, 1).expand(*batch.shape[:2], 1)
    return logs.gather(2, index)[..., 0], logs.scatter(2, index, -math.inf).logsumexp(2)


def _shifted(images: Tensor, offsets: Tensor | None) -> Tensor:
    """Move each image by each of its (N, S, 2) offsets, into (N, S, C, H, W). None gives S = 1."""
    if offsets is None:
        return images[:, None]
    height, width = images.shape[2:]
    margin = int(offsets.abs().max())
    padded = functional.pad(images, [margin] * 4, mode="replicate")
    crops = [
        torch.stack([image[:, y : y + height, x : x + width] for y, x in corners])
        for image, corners in zip(padded, (margin - offsets).tolist(), strict=True)
    ]
    return torch.stack(crops)


def _offsets(recorded: Tensor | None, step: int, jitter: int, shape: torch.Size) -> Tensor | None:
    """Return one step's (N, S, 2) offsets: recorded ones, random ones, or None for no jitter."""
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
    """Optimise a mask with a value for each pixel, which blends the image with noise."""
    mask = (images.new_zeros(images[:, 0].shape) + mask_init).requires_grad_()
    mean = images.flatten(1).mean(1).view(-1, 1, 1, 1, 1)
    std = images.flatten(1).std(1).view(-1, 1, 1, 1, 1)
    shape = torch.Size((len(images), noise_samples, *images.shape[1:]))
    # The log of the probability that the target should have: 0, 1, or that of the whole image.
    log_goal = images.new_tensor(-math.inf if game == "deletion" else 0.0)
    if game == "preservation" and not maximize_label:
        with torch.no_grad():
            log_goal, _ = log_probabilities(model, images[:, None], targets)

    def fill(step: int) -> Tensor:
        """Return what replaces the image where the mask is 0."""
        if obfuscation == "zeros":
            return images.new_zeros(shape)
        draw = torch.rand if obfuscation == "uniform" else torch.randn
        noise = draw(shape, device=images.device) if draws is None else draws[step]
        if obfuscation == "uniform":
            noise = 2 * noise - 1
        return mean + noise_scale * std * noise

    def terms_at(step: int) -> dict[str, Tensor]:
        keep = mask[:, None, None]
        shifts = _offsets(offsets, step, jitter, shape)
        blend = keep * _shifted(images, shifts) + (1 - keep) * fill(step)
        # A clamp with a gradient of 1 on the bounds, which only some versions of PyTorch have.
        clamped = blend.detach().clamp(0, 1)
        blend = torch.where(clamped == blend, blend, clamped)
        log_p, log_not_p = log_probabilities(model, blend, targets)
        p = log_p.exp()
        if objective != "log":
            distortion = (log_goal.exp() - p).square().mean(1)
        elif game == "deletion":
            distortion = (-log_not_p).mean(1)
        else:
            distortion = (log_goal - log_p).abs().mean(1)
        marked = mask if game == "preservation" else 1 - mask
        area = marked.abs().mean((1, 2))
        squared_jumps = sum(mask.diff(dim=dim).square().sum((1, 2)) for dim in (1, 2))
        variation = squared_jumps / torch.tensor(mask[0].numel())
        return {
            "loss": distortion + l1 * area + tv * variation,
            "distortion": distortion,
            "probability": p.mean(1),
            "l1": area,
            "tv": variation,
        }

    history, gradient = optimize_mask(mask, terms_at, steps, lr, beta2, decay, gradient_blur)
    final = mask.detach()
    saliency = final if game == "preservation" else 1 - final
    return MaskResult(final, saliency, history, gradient)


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
    """Optimise a coarse mask, which is upsampled and blends the image with a background.

    `std` is that of the model's normalisation, shaped (1, C, 1, 1). It is the unit of `noise_std`.
    """
    size = (mask_size, mask_size) if isinstance(mask_size, int) else mask_size
    mask = (images.new_zeros(len(images), *size) + mask_init).requires_grad_()
    shape = torch.Size((len(images), noise_samples, *images.shape[1:]))
    if fill == "blur":
        background = _blur(images, blur_sigma, blur_size)
    else:
        background = images.mean((2, 3), keepdim=True).expand_as(images)
    image_std = images.flatten(1).std(1, correction=0).view(-1, 1, 1, 1, 1)

    def upsample(coarse: Tensor) -> Tensor:
        fine = functional.interpolate(coarse[:, None], images.shape[2:], mode="bilinear")
        return _blur(fine, mask_blur)

    def normal(recorded: Tensor | None, step: int) -> Tensor:
        return torch.randn(shape, device=images.device) if recorded is None else recorded[step]

    def terms_at(step: int) -> dict[str, Tensor]:
        keep = upsample(mask)[:, None]
        shifts = _offsets(offsets, step, jitter, shape)
        replacement = _shifted(background, shifts)
        if fill == "noise":
            replacement = replacement + image_std * normal(fill_draws, step)
        blend = keep * _shifted(images, shifts) + (1 - keep) * replacement
        noisy = blend + noise_std * std * normal(draws, step)
        log_p, log_not_p = log_probabilities(model, noisy, targets)
        p = log_p.exp().mean(1)
        if game == "deletion":
            distortion = -log_not_p.mean(1) if objective == "log" else p
            marked = 1 - mask
        else:
            distortion = -log_p.mean(1) if objective == "log" else 1 - p
            marked = mask
        area = marked.abs().mean((1, 2))
        variation = torch.zeros_like(p)
        for dim in (1, 2):
            jumps = mask.diff(dim=dim).abs()
            # Jumps of 0 are left out, since the power's gradient there is infinite if tv_beta < 1.
            powers = torch.where(jumps > 0, jumps, 1).pow(tv_beta) * (jumps > 0)
            variation = variation + powers.mean((1, 2))
        return {
            "loss": distortion + l1 * area + tv * variation,
            "distortion": distortion,
            "probability": p,
            "l1": area,
            "tv": variation,
        }

    history, gradient = optimize_mask(mask, terms_at, steps, lr, beta2, decay)
    fine = upsample(mask.detach())[:, 0]
    low, high = fine.amin((1, 2), keepdim=True), fine.amax((1, 2), keepdim=True)
    saliency = (high - fine if game == "deletion" else fine - low) / (high - low)
    return MaskResult(mask.detach(), saliency.nan_to_num(), history, gradient)
