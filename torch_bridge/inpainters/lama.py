"""LaMa (Suvorov et al., WACV 2022), on fast Fourier convolutions (Chi, Jiang and Mu, 2020).

A fast Fourier convolution (FFC) splits its channels into a local part, for ordinary convolutions,
and a global part, which is mixed in the frequency domain. In the parameters' names these are "l"
and "g". They are the names of the published big-lama, so that its checkpoints load as they are.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The local and the global channels.
Parts = tuple[Tensor, Tensor]


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution without padding, so that two layers can share one padded input."""
    return nn.Conv2d(inputs, outputs, size, stride, bias=False)


def _reflect(x: Tensor, margin: int = 1) -> Tensor:
    return functional.pad(x, (margin,) * 4, "reflect")


class _FourierUnit(nn.Module):
    """A 1×1 convolution, BatchNorm and ReLU on the real and imaginary parts of the spectrum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_layer = _conv(2 * width, 2 * width, 1)
        self.bn = nn.BatchNorm2d(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.view_as_real(torch.fft.rfft2(x, norm="ortho"))
        mixed = self.bn(self.conv_layer(spectrum.movedim(-1, 2).flatten(1, 2))).relu()
        spectrum = torch.view_as_complex(mixed.unflatten(1, (-1, 2)).movedim(2, -1).contiguous())
        return torch.fft.irfft2(spectrum, x.shape[2:], norm="ortho")


class _SpectralTransform(nn.Module):
    """The path from the global part to itself: a residual Fourier unit at half the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.conv1 = nn.Sequential(_conv(width, half, 1), nn.BatchNorm2d(half), nn.ReLU())
        self.fu = _FourierUnit(half)
        self.conv2 = _conv(half, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(x)
        return self.conv2(hidden + self.fu(hidden))


class _EncoderLayer(nn.Module):
    """A layer whose input is all local. With a `global_width`, it also starts the global part."""

    def __init__(
        self, inputs: int, local_width: int, global_width: int = 0, *, size: int, stride: int
    ) -> None:
        super().__init__()
        self.margin = size // 2
        self.ffc = nn.ModuleDict({"convl2l": _conv(inputs, local_width, size, stride)})
        self.bn_l = nn.BatchNorm2d(local_width)
        if global_width:
            self.ffc["convl2g"] = _conv(inputs, global_width, size, stride)
            self.bn_g = nn.BatchNorm2d(global_width)

    def forward(self, x: Tensor) -> Tensor | Parts:
        x = _reflect(x, self.margin)
        local_part = self.bn_l(self.ffc["convl2l"](x)).relu()
        if "convl2g" not in self.ffc:
            return local_part
        return local_part, self.bn_g(self.ffc["convl2g"](x)).relu()


class _FourierConvolution(nn.Module):
    """An FFC with BatchNorm and ReLU. Each part of the output sums a path from both inputs."""

    def __init__(self, local_width: int, global_width: int) -> None:
        super().__init__()
        self.ffc = nn.ModuleDict(
            {
                "convl2l": _conv(local_width, local_width),
                "convl2g": _conv(local_width, global_width),
                "convg2l": _conv(global_width, local_width),
                "convg2g": _SpectralTransform(global_width),
            }
        )
        self.bn_l = nn.BatchNorm2d(local_width)
        self.bn_g = nn.BatchNorm2d(global_width)

    def forward(self, parts: Parts) -> Parts:
        local_part, global_part = parts
        padded_local = _reflect(local_part)
        to_local = self.ffc["convl2l"](padded_local) + self.ffc["convg2l"](_reflect(global_part))
        to_global = self.ffc["convl2g"](padded_local) + self.ffc["convg2g"](global_part)
        return self.bn_l(to_local).relu(), self.bn_g(to_global).relu()


class _ResidualBlock(nn.Module):
    def __init__(self, local_width: int, global_width: int) -> None:
        super().__init__()
        self.conv1 = _FourierConvolution(local_width, global_width)
        self.conv2 = _FourierConvolution(local_width, global_width)

    def forward(self, parts: Parts) -> Parts:
        local_change, global_change = self.conv2(self.conv1(parts))
        return parts[0] + local_change, parts[1] + global_change


class _JoinParts(nn.Module):
    def forward(self, parts: Parts) -> Tensor:
        return torch.cat(parts, 1)


class LaMa(nn.Module):
    """Fills the (N, 1, H, W) hole of an (N, C, H, W) image in [0, 1].

    The sides are multiples of 8, and at least 16.
    """

    def __init__(self, channels: int = 3, width: int = 64, blocks: int = 18) -> None:
        super().__init__()
        local_width, global_width = 2 * width, 6 * width
        layers: list[nn.Module] = [
            nn.Identity(),  # keeps the published numbering of the layers
            _EncoderLayer(channels + 1, width, size=7, stride=1),
            _EncoderLayer(width, 2 * width, size=3, stride=2),
            _EncoderLayer(2 * width, 4 * width, size=3, stride=2),
            _EncoderLayer(4 * width, local_width, global_width, size=3, stride=2),
            *(_ResidualBlock(local_width, global_width) for _ in range(blocks)),
            _JoinParts(),
        ]
        for outputs in (4 * width, 2 * width, width):
            upsample = nn.ConvTranspose2d(2 * outputs, outputs, 3, 2, padding=1, output_padding=1)
            layers += [upsample, nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.ReflectionPad2d(3), nn.Conv2d(width, channels, 7), nn.Sigmoid()]
        self.model = nn.Sequential(*layers)

    def forward(self, image: Tensor, hole: Tensor) -> Tensor:
        return self.model(torch.cat([image * (1 - hole), hole], 1))
