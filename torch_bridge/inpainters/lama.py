"""LaMa (Suvorov et al., WACV 2022), on fast Fourier convolutions (Chi, Jiang and Mu, 2020).

Its parameters have the names of the published big-lama, whose files users have.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

Parts = tuple[Tensor, Tensor]


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Without padding, so that two layers can share one padded input."""
    return nn.Conv2d(inputs, outputs, size, stride, bias=False)


def _reflect(x: Tensor, margin: int = 1) -> Tensor:
    return functional.pad(x, (margin,) * 4, "reflect")


class _Fourier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_layer, self.bn = _conv(2 * width, 2 * width, 1), nn.BatchNorm2d(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.view_as_real(torch.fft.rfft2(x, norm="ortho"))
        mixed = self.bn(self.conv_layer(spectrum.movedim(-1, 2).flatten(1, 2))).relu()
        spectrum = torch.view_as_complex(mixed.unflatten(1, (-1, 2)).movedim(2, -1).contiguous())
        return torch.fft.irfft2(spectrum, x.shape[2:], norm="ortho")


class _Spectral(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.conv1 = nn.Sequential(_conv(width, half, 1), nn.BatchNorm2d(half), nn.ReLU())
        self.fu, self.conv2 = _Fourier(half), _conv(half, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(x)
        return self.conv2(hidden + self.fu(hidden))


class _Down(nn.Module):
    """One layer on the way in. The last also starts the global part."""

    def __init__(self, inputs: int, local: int, wide: int = 0, *, size: int, stride: int) -> None:
        super().__init__()
        self.ffc = nn.ModuleDict({"convl2l": _conv(inputs, local, size, stride)})
        self.bn_l, self.margin = nn.BatchNorm2d(local), size // 2
        if wide:
            self.ffc["convl2g"] = _conv(inputs, wide, size, stride)
            self.bn_g = nn.BatchNorm2d(wide)

    def forward(self, x: Tensor) -> Tensor | Parts:
        x = _reflect(x, self.margin)
        local = self.bn_l(self.ffc["convl2l"](x)).relu()
        if "convl2g" not in self.ffc:
            return local
        return local, self.bn_g(self.ffc["convl2g"](x)).relu()


class _Exchange(nn.Module):
    """The local and the global part each hear from both."""

    def __init__(self, local: int, wide: int) -> None:
        super().__init__()
        paths = {"l2l": (local, local), "l2g": (local, wide), "g2l": (wide, local)}
        convs = {f"conv{path}": _conv(*ends) for path, ends in paths.items()}
        self.ffc = nn.ModuleDict({**convs, "convg2g": _Spectral(wide)})
        self.bn_l, self.bn_g = nn.BatchNorm2d(local), nn.BatchNorm2d(wide)

    def forward(self, parts: Parts) -> Parts:
        local, wide = _reflect(parts[0]), parts[1]
        to_local = self.ffc["convl2l"](local) + self.ffc["convg2l"](_reflect(wide))
        to_wide = self.ffc["convl2g"](local) + self.ffc["convg2g"](wide)
        return self.bn_l(to_local).relu(), self.bn_g(to_wide).relu()


class _Residual(nn.Module):
    def __init__(self, local: int, wide: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _Exchange(local, wide), _Exchange(local, wide)

    def forward(self, parts: Parts) -> Parts:
        local, wide = self.conv2(self.conv1(parts))
        return parts[0] + local, parts[1] + wide


class _Join(nn.Module):
    def forward(self, parts: Parts) -> Tensor:
        return torch.cat(parts, 1)


class LaMa(nn.Module):
    """(image in [0, 1], hole) to an image in [0, 1]. Sides are multiples of 8, from 16."""

    def __init__(self, channels: int = 3, width: int = 64, blocks: int = 18) -> None:
        super().__init__()
        local, wide = 2 * width, 6 * width
        layers: list[nn.Module] = [
            nn.Identity(),  # keeps the published numbering
            _Down(channels + 1, width, size=7, stride=1),
            _Down(width, 2 * width, size=3, stride=2),
            _Down(2 * width, 4 * width, size=3, stride=2),
            _Down(4 * width, local, wide, size=3, stride=2),
            *(_Residual(local, wide) for _ in range(blocks)),
            _Join(),
        ]
        for outputs in (4 * width, 2 * width, width):
            up = nn.ConvTranspose2d(2 * outputs, outputs, 3, 2, padding=1, output_padding=1)
            layers += [up, nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.ReflectionPad2d(3), nn.Conv2d(width, channels, 7), nn.Sigmoid()]
        self.model = nn.Sequential(*layers)

    def forward(self, image: Tensor, hole: Tensor) -> Tensor:
        return self.model(torch.cat([image * (1 - hole), hole], 1))
