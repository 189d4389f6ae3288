"""DeepFill v1 (Yu, Lin, Yang, Shen, Lu and Huang, CVPR 2018).

Its parameters have the names of daa233/generative-inpainting-pytorch, whose files users have.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Spec(NamedTuple):
    name: str
    width: int
    size: int = 3
    dilation: int = 1
    upsample: bool = False
    activation: Callable[[Tensor], Tensor] = functional.elu


class _Layer(nn.Module):
    def __init__(self, inputs: int, spec: _Spec) -> None:
        super().__init__()
        stride = 2 if spec.name.endswith("downsample") else 1
        padding = spec.dilation * (spec.size - 1) // 2
        self.conv = nn.Conv2d(inputs, spec.width, spec.size, stride, padding, spec.dilation)
        self.upsample, self.activation = spec.upsample, spec.activation

    def forward(self, x: Tensor) -> Tensor:
        x = functional.interpolate(x, scale_factor=2) if self.upsample else x
        return self.activation(self.conv(x))


def _encoder(prefix: str, widths: Sequence[int]) -> list[_Spec]:
    ends = ["1", "2_downsample", "3", "4_downsample", "5", "6"]
    return [
        _Spec(prefix + end, width, size=5 if end == "1" else 3)
        for end, width in zip(ends, widths, strict=True)
    ]


def _atrous(width: int) -> list[_Spec]:
    return [_Spec(f"conv{7 + i}_atrous", width, dilation=2 << i) for i in range(4)]


def _decoder(prefix: str, base: int, channels: int) -> list[_Spec]:
    widths = {11: 4 * base, 12: 4 * base, 13: 2 * base, 14: 2 * base, 15: base, 16: base // 2}
    hidden = [_Spec(f"{prefix}{i}", width, upsample=i in (13, 15)) for i, width in widths.items()]
    return [*hidden, _Spec(f"{prefix}17", channels, activation=functional.hardtanh)]


class _Stage(nn.Module):
    """Named chains of layers. All layers are direct children, as in the published files."""

    def __init__(self, **chains: tuple[int, list[_Spec]]) -> None:
        super().__init__()
        self.chains = {name: [spec.name for spec in specs] for name, (_, specs) in chains.items()}
        for inputs, specs in chains.values():
            for spec in specs:
                self.add_module(spec.name, _Layer(inputs, spec))
                inputs = spec.width

    def forward(self, x: Tensor, chain: str) -> Tensor:
        for name in self.chains[chain]:
            x = self.get_submodule(name)(x)
        return x


def _add_diagonal_neighbours(scores: Tensor) -> Tensor:
    padded = functional.pad(scores, (1, 1, 1, 1))
    return scores + padded[:, :-2, :-2] + padded[:, 2:, 2:]


def _flattened_the_other_way(scores: Tensor, outer: int, inner: int) -> Tensor:
    return scores.view(-1, outer, inner, outer, inner).permute(0, 2, 1, 4, 3).reshape(scores.shape)


def contextual_attention(features: Tensor, hole: Tensor) -> Tensor:
    """Rebuild the features from their own patches that lie outside each image's hole."""
    coarse = features[:, :, ::2, ::2]
    rows, columns = coarse.shape[2:]
    queries = functional.unfold(coarse, 3, padding=1)
    keys = queries / (queries.square() + 1e-4).sum(1, keepdim=True).sqrt()
    scores = _add_diagonal_neighbours(keys.mT @ queries)
    scores = _add_diagonal_neighbours(_flattened_the_other_way(scores, rows, columns))
    scores = _flattened_the_other_way(scores, columns, rows)

    valid = 1 - functional.max_pool2d(hole[:, :, ::8, ::8], 3, 1, 1).flatten(1)[:, :, None]
    weights = torch.softmax(10 * scores * valid, 1) * valid
    values = functional.unfold(features, 4, padding=1, stride=2)
    return functional.fold(values @ weights, features.shape[2:], 4, padding=1, stride=2) / 4


class DeepFill(nn.Module):
    """(image in [0, 1], hole) to an image in [0, 1]. Sides are multiples of 8."""

    def __init__(self, channels: int = 3, width: int = 32) -> None:
        super().__init__()
        one, two, four, inputs = width, 2 * width, 4 * width, channels + 2
        coarse = _encoder("conv", [one, two, two, four, four, four]) + _atrous(four)
        self.coarse_generator = _Stage(whole=(inputs, coarse + _decoder("conv", width, channels)))
        *early, last = _encoder("pmconv", [one, one, two, four, four, four])
        self.fine_generator = _Stage(
            dilated=(inputs, _encoder("conv", [one, one, two, two, four, four]) + _atrous(four)),
            features=(inputs, [*early, last._replace(activation=functional.relu)]),
            attended=(four, [_Spec("pmconv9", four), _Spec("pmconv10", four)]),
            joined=(2 * four, _decoder("allconv", width, channels)),
        )

    def stages(self, image: Tensor, hole: Tensor) -> tuple[Tensor, Tensor]:
        """The coarse and the fine result, in [−1, 1]."""
        known, extra = (2 * image - 1) * (1 - hole), [torch.ones_like(hole), hole]
        coarse = self.coarse_generator(torch.cat([known, *extra], 1), "whole")
        x, fine = torch.cat([coarse * hole + known, *extra], 1), self.fine_generator
        attended = fine(contextual_attention(fine(x, "features"), hole), "attended")
        return coarse, fine(torch.cat([fine(x, "dilated"), attended], 1), "joined")

    def forward(self, image: Tensor, hole: Tensor) -> Tensor:
        return (self.stages(image, hole)[1] + 1) / 2
