"""WaveletX and ShearletX. The defaults are the published settings.

Coefficients are lists of (..., C, bands, h, w) tensors, with the low-pass first.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.common import Model
from torch_bridge.reference.masks import MaskResult, log_probabilities, optimize_mask


class _Wavelets:
    """db3 with zero padding, by strided convolutions."""

    def __init__(self, images: Tensor, levels: int) -> None:
        a = math.sqrt(10)
        b = math.sqrt(5 + 2 * a)
        taps = [1 + a + b, 5 + a + 3 * b, 10 - 2 * a + 2 * b]
        taps += [10 - 2 * a - 2 * b, 5 + a - 3 * b, 1 + a - b]
        low = images.new_tensor(taps) / (16 * math.sqrt(2))
        high = low.flip(0) * images.new_tensor([1, -1] * 3)
        pairs = (low, low), (high, low), (low, high), (high, high)
        self.filters = torch.stack([torch.outer(*pair) for pair in pairs])[:, None]
        self.sizes = [tuple(images.shape[2:])]
        for _ in range(levels):
            self.sizes.append(tuple((side + 5) // 2 for side in self.sizes[-1]))

    def analyse(self, images: Tensor) -> list[Tensor]:
        low, details = images.flatten(0, 1)[:, None], list[Tensor]()
        for _ in self.sizes[1:]:
            bands = functional.conv2d(functional.pad(low, [4, 5, 4, 5]), self.filters, stride=2)
            low, details = bands[:, :1], [bands[:, 1:], *details]
        return [part.unflatten(0, images.shape[:2]) for part in (low, *details)]

    def synthesise(self, parts: list[Tensor]) -> Tensor:
        low, *levels = (part.flatten(0, -4) for part in parts)
        for details, (height, width) in zip(levels, self.sizes[-2::-1], strict=True):
            low = functional.conv_transpose2d(torch.cat([low, details], 1), self.filters, stride=2)
            low = low[..., 4 : 4 + height, 4 : 4 + width]
        return low[:, 0].unflatten(0, parts[0].shape[:-3])

    def statistics(self, part: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(part, (-4, -3, -2, -1), correction=0, keepdim=True)


def _meyer(t: Tensor) -> Tensor:
    t = t.clamp(0, 1)
    return 35 * t**4 - 84 * t**5 + 70 * t**6 - 20 * t**7


class _Shearlets:
    """A Parseval frame with ShearLab's bands."""

    def __init__(self, images: Tensor, scales: int) -> None:
        self.size = images.shape[2:]
        axes = [2 * torch.fft.fftfreq(side, dtype=torch.float64) for side in self.size]
        y, x = torch.meshgrid(*axes, indexing="ij")
        angle = torch.where(x.abs() >= y.abs(), y / x, 2 - x / y).nan_to_num(0)
        radius = torch.maximum(x.abs(), y.abs()) * 1.5 * 2**scales
        lows = [(math.pi / 2 * _meyer(radius / 2**j - 1)).cos() ** 2 for j in range(scales)]
        bands = lows[:1]
        for j, (inner, outer) in enumerate(zip(lows, [*lows[1:], torch.ones_like(x)], strict=True)):
            n = 2 << j // 2
            distances = [(n * angle - k + 2 * n).remainder(4 * n) - 2 * n for k in range(4 * n)]
            bands += [(outer - inner) * _meyer(1 - distance.abs()) for distance in distances]
        power = torch.stack(bands)
        negated = power[:, -torch.arange(len(x))][:, :, -torch.arange(len(x.T))]
        filters = ((power + negated) / 2).clamp(0).sqrt()
        self.filters = filters[..., : self.size[1] // 2 + 1].to(images)

    def analyse(self, images: Tensor) -> list[Tensor]:
        return [torch.fft.irfft2(torch.fft.rfft2(images)[:, :, None] * self.filters, self.size)]

    def synthesise(self, parts: list[Tensor]) -> Tensor:
        return torch.fft.irfft2((torch.fft.rfft2(parts[0]) * self.filters).sum(-3), self.size)

    def statistics(self, part: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(part.mean(-4, keepdim=True), (-2, -1), correction=0, keepdim=True)


def frame_mask(
    model: Model,
    images: Tensor,
    targets: Tensor,
    *,
    l1: float,
    spatial: float,
    levels: int | None = None,
    scales: int | None = None,
    steps: int = 300,
    noise_samples: int = 16,
    lr: float = 0.1,
    mask_init: float | Tensor = 1.0,
    objective: str = "probability",
    draws: Tensor | None = None,
) -> MaskResult:
    """Optimise a flat mask on `levels` of wavelets, or else on `scales` of shearlets.

    `draws` are (steps, N, S, colours, ...) in [0, 1). The result's saliency is the masked image.
    """
    frame = _Wavelets(images, levels) if levels else _Shearlets(images, scales or 4)
    parts = [part[:, None] for part in frame.analyse(images)]  # with an axis for the samples
    greys = [part.mean(2, keepdim=True) for part in parts]
    statistics = [frame.statistics(part) for part in parts]
    shapes = [part.shape[3:] for part in parts]
    counts = [shape.numel() for shape in shapes]
    mask = (images.new_zeros(len(images), sum(counts)) + mask_init).requires_grad_()
    noise_shape = len(images), noise_samples, images.shape[1] if levels else 1, sum(counts)

    def split(flat: Tensor) -> list[Tensor]:
        return [p.unflatten(-1, s) for p, s in zip(flat.split(counts, -1), shapes, strict=True)]

    def masked(coefficients: list[Tensor]) -> Tensor:
        masks = split(mask[:, None, None])
        return frame.synthesise([m * c for m, c in zip(masks, coefficients, strict=True)])

    def terms_at(step: int) -> dict[str, Tensor]:
        noise = torch.rand(noise_shape, device=mask.device) if draws is None else draws[step]
        replaced = zip(split(mask[:, None, None]), split(noise.flatten(3)), statistics, strict=True)
        fills = [(1 - m) * (mean - std + 2 * std * u) for m, u, (std, mean) in replaced]
        # The synthesis is linear, so the image's part is made once for all samples.
        batch = (masked(parts) + frame.synthesise(fills)).clamp(0, 1)
        log_p, _ = log_probabilities(model, batch, targets)
        distortion = (-log_p if objective == "log" else (1 - log_p.exp()).square()).mean(1)
        area, energy = mask.abs().mean(1), masked(greys).clamp(0, 1).flatten(1).mean(1)
        loss = distortion + l1 * area + spatial * energy
        return {"loss": loss, "probability": log_p.exp().mean(1), "l1": area, "spatial": energy}

    history, gradient = optimize_mask(mask, terms_at, steps, lr, 0.999, 0)
    picture = masked(parts)[:, 0].detach().clamp(0, 1)
    picture /= picture.amax((1, 2, 3), keepdim=True)
    return MaskResult(mask.detach(), picture, history, gradient)
