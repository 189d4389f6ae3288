"""DeepFill v1 (Yu, Lin, Yang, Shen, Lu and Huang, CVPR 2018).

Its parameters have the names of daa233/generative-inpainting-pytorch, so that the checkpoints of
that project load as they are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# The attention's scores are multiplied by this before the softmax.
_SOFTMAX_SCALE = 10


class _LayerSpec(NamedTuple):
    """One convolution with its activation. A name that ends in "downsample" means stride 2."""

    name: str
    width: int
    size: int = 3
    dilation: int = 1
    upsample: bool = False
    activation: Callable[[Tensor], Tensor] = functional.elu


class _Layer(nn.Module):
    def __init__(self, inputs: int, spec: _LayerSpec) -> None:
        super().__init__()
        stride = 2 if spec.name.endswith("downsample") else 1
        padding = spec.dilation * (spec.size - 1) // 2
        self.conv = nn.Conv2d(inputs, spec.width, spec.size, stride, padding, spec.dilation)
        self.upsample = spec.upsample
        self.activation = spec.activation

    def forward(self, x: Tensor) -> Tensor:
        if self.upsample:
            x = functional.interpolate(x, scale_factor=2)
        return self.activation(self.conv(x))


def _encoder(prefix: str, widths: Sequence[int]) -> list[_LayerSpec]:
    """Layers 1 to 6, which reduce the image to a quarter of its side."""
    suffixes = ["1", "2_downsample", "3", "4_downsample", "5", "6"]
    return [
        _LayerSpec(prefix + suffix, width, size=5 if suffix == "1" else 3)
        for suffix, width in zip(suffixes, widths, strict=True)
    ]


def _dilated(width: int) -> list[_LayerSpec]:
    """Layers 7 to 10, whose dilation doubles from each to the next."""
    dilations = {7: 2, 8: 4, 9: 8, 10: 16}
    return [
        _LayerSpec(f"conv{number}_atrous", width, dilation=dilation)
        for number, dilation in dilations.items()
    ]


def _decoder(prefix: str, width: int, channels: int) -> list[_LayerSpec]:
    """Layers 11 to 17, which return to an image of the full size, in [−1, 1]."""
    return [
        _LayerSpec(f"{prefix}11", 4 * width),
        _LayerSpec(f"{prefix}12", 4 * width),
        _LayerSpec(f"{prefix}13", 2 * width, upsample=True),
        _LayerSpec(f"{prefix}14", 2 * width),
        _LayerSpec(f"{prefix}15", width, upsample=True),
        _LayerSpec(f"{prefix}16", width // 2),
        _LayerSpec(f"{prefix}17", channels, activation=functional.hardtanh),
    ]


class _Generator(nn.Module):
    """Named branches, each a chain of layers, given as (input channels, layers).

    A branch is no `nn.Sequential`, since in the published files all layers are direct children.
    """

    def __init__(self, **branches: tuple[int, list[_LayerSpec]]) -> None:
        super().__init__()
        self.branches: dict[str, list[str]] = {}
        for branch, (inputs, specs) in branches.items():
            self.branches[branch] = [spec.name for spec in specs]
            for spec in specs:
                self.add_module(spec.name, _Layer(inputs, spec))
                inputs = spec.width

    def forward(self, x: Tensor, branch: str) -> Tensor:
        for name in self.branches[branch]:
            x = self.get_submodule(name)(x)
        return x


def _add_diagonal_neighbours(scores: Tensor) -> Tensor:
    """Add to the score of each pair of positions those of the pairs one before and one after."""
    padded = functional.pad(scores, (1, 1, 1, 1))
    return scores + padded[:, :-2, :-2] + padded[:, 2:, 2:]


def _transpose_positions(scores: Tensor, outer: int, inner: int) -> Tensor:
    """Renumber the positions on both axes of the scores from row-major to column-major, or back."""
    return scores.view(-1, outer, inner, outer, inner).permute(0, 2, 1, 4, 3).reshape(scores.shape)


def contextual_attention(features: Tensor, hole: Tensor) -> Tensor:
    """Rebuild the features from their own patches that lie outside each image's hole.

    Args:
        features: (N, C, H / 4, W / 4).
        hole: (N, 1, H, W), one in the hole.
    """
    # Match all 3×3 patches with each other, at half the resolution.
    coarse = features[:, :, ::2, ::2]
    rows, columns = coarse.shape[2:]
    queries = functional.unfold(coarse, 3, padding=1)
    keys = queries / (queries.square() + 1e-4).sum(1, keepdim=True).sqrt()
    # The paper's attention propagation: first from left to right, then from top to bottom.
    scores = _add_diagonal_neighbours(keys.mT @ queries)
    scores = _add_diagonal_neighbours(_transpose_positions(scores, rows, columns))
    scores = _transpose_positions(scores, columns, rows)

    outside_hole = 1 - functional.max_pool2d(hole[:, :, ::8, ::8], 3, 1, 1).flatten(1)[:, :, None]
    weights = torch.softmax(_SOFTMAX_SCALE * scores * outside_hole, 1) * outside_hole
    # Paste 4×4 patches at stride 2, so that four of them overlap at each position.
    values = functional.unfold(features, 4, padding=1, stride=2)
    return functional.fold(values @ weights, features.shape[2:], 4, padding=1, stride=2) / 4


class DeepFill(nn.Module):
    """Fills the (N, 1, H, W) hole of an (N, C, H, W) image in [0, 1]. Sides are multiples of 8.

    A coarse generator makes a first guess. A fine generator refines it in two parallel branches,
    one of dilated convolutions and one with contextual attention.
    """

    def __init__(self, channels: int = 3, width: int = 32) -> None:
        super().__init__()
        inputs = channels + 2  # the image, a plane of ones, and the hole
        narrow, medium, wide = width, 2 * width, 4 * width
        coarse = _encoder("conv", [narrow, medium, medium, wide, wide, wide])
        coarse += _dilated(wide) + _decoder("conv", width, channels)
        self.coarse_generator = _Generator(whole=(inputs, coarse))

        dilated = _encoder("conv", [narrow, narrow, medium, medium, wide, wide]) + _dilated(wide)
        before_attention = _encoder("pmconv", [narrow, narrow, medium, wide, wide, wide])
        before_attention[-1] = before_attention[-1]._replace(activation=functional.relu)
        self.fine_generator = _Generator(
            dilated=(inputs, dilated),
            before_attention=(inputs, before_attention),
            after_attention=(wide, [_LayerSpec("pmconv9", wide), _LayerSpec("pmconv10", wide)]),
            decoder=(2 * wide, _decoder("allconv", width, channels)),
        )

    def stages(self, image: Tensor, hole: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coarse and the fine result, in [−1, 1]."""
        masked = (2 * image - 1) * (1 - hole)
        ones = torch.ones_like(hole)
        coarse = self.coarse_generator(torch.cat([masked, ones, hole], 1), "whole")

        x = torch.cat([coarse * hole + masked, ones, hole], 1)
        features = self.fine_generator(x, "before_attention")
        attended = self.fine_generator(contextual_attention(features, hole), "after_attention")
        dilated = self.fine_generator(x, "dilated")
        return coarse, self.fine_generator(torch.cat([dilated, attended], 1), "decoder")

    def forward(self, image: Tensor, hole: Tensor) -> Tensor:
        _, fine = self.stages(image, hole)
        return (fine + 1) / 2
