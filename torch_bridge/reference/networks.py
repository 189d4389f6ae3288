"""The six networks of the Gabor paper, with its authors' state-dict names."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_bridge.reference.gabor import GaborLayer

Convolution = Callable[..., nn.Module]


def _convolutions(families: Sequence[int], orientations: int) -> Convolution:
    """Makes convolutions in order, of which the first have these many Gabor families."""
    counts: Iterator[int] = chain(families, repeat(0))

    def make(inputs: int, outputs: int, size: int, stride: int, padding: int) -> nn.Module:
        geometry = inputs, outputs, size, stride, padding
        if count := next(counts):
            return GaborLayer(*geometry, families=count, orientations=orientations)
        return nn.Conv2d(*geometry)

    return make


def _classifier(inputs: int, classes: int) -> nn.Sequential:
    hidden = [(nn.Linear(width, 512), nn.ReLU(True), nn.Dropout()) for width in (inputs, 512)]
    return nn.Sequential(*chain(*hidden), nn.Linear(512, classes))


class _Network(nn.Module):
    """Takes pixels in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("std", torch.ones(1, channels, 1, 1))

    def logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits((pixels - self.mean) / self.std)


def _stage(conv: nn.Module, x: Tensor) -> Tensor:
    return functional.max_pool2d(conv(x).relu_(), 2)


class LeNet(_Network):
    def __init__(self, shape: Sequence[int], classes: int, conv: Convolution) -> None:
        super().__init__(shape[2])
        self.conv1, self.conv2 = conv(shape[2], 6, 5, 1, 1), conv(6, 16, 5, 1, 0)
        height, width = (((side - 2) // 2 - 4) // 2 for side in shape[:2])
        self.fc1, self.fc2 = nn.Linear(16 * height * width, 256), nn.Linear(256, 256)
        self.fc3 = nn.Linear(256, classes)

    def logits(self, x: Tensor) -> Tensor:
        x = _stage(self.conv2, _stage(self.conv1, x)).flatten(1)
        return self.fc3(self.fc2(self.fc1(x).relu_()).relu_())


class Madry(_Network):
    def __init__(self, shape: Sequence[int], classes: int, conv: Convolution) -> None:
        super().__init__(shape[2])
        self.conv1, self.conv2 = conv(shape[2], 32, 5, 1, 2), conv(32, 64, 5, 1, 2)
        self.fc1 = nn.Linear(64 * (shape[0] // 4) * (shape[1] // 4), 1024)
        self.fc2 = nn.Linear(1024, classes)

    def logits(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(_stage(self.conv2, _stage(self.conv1, x)).flatten(1)).relu_())


class AlexNet(_Network):
    def __init__(self, shape: Sequence[int], classes: int, conv: Convolution) -> None:
        super().__init__(shape[2])
        self.conv1 = nn.Sequential(conv(shape[2], 96, 11, 4, 5), nn.ReLU(True), nn.MaxPool2d(2))
        self.conv2 = nn.Sequential(conv(96, 256, 5, 1, 2), nn.ReLU(True), nn.MaxPool2d(2))
        widths = (256, 384), (384, 384), (384, 256)
        layers = [(conv(*pair, 3, 1, 1), nn.ReLU(True)) for pair in widths]
        self.conv3 = nn.Sequential(*chain(*layers), nn.MaxPool2d(2))
        height, width = ((side + 3) // 32 for side in shape[:2])
        self.fc = _classifier(256 * height * width, classes)

    def logits(self, x: Tensor) -> Tensor:
        return self.fc(self.conv3(self.conv2(self.conv1(x))).flatten(1))


class _Adapted(_Network):
    """One of torchvision's, whose convolutions at `places` may become Gabor layers."""

    def __init__(self, net: nn.Module, places: Sequence[str], channels: int, conv: Convolution):
        super().__init__(channels)
        self.net = net
        for place in places:
            old = net.get_submodule(place)
            new = conv(old.in_channels, old.out_channels, 3, 1, 1)
            if isinstance(new, GaborLayer):
                net.set_submodule(place, new)

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)


def _first(channels: int, *, bias: bool) -> nn.Conv2d:
    conv = nn.Conv2d(channels, 64, 3, 1, 1, bias=bias)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def _vgg16(shape: Sequence[int], classes: int, conv: Convolution) -> nn.Module:
    import torchvision  # takes a second

    with torch.device("meta"):  # its own classifier has 120 million weights
        net = torchvision.models.vgg16(init_weights=False)
    net.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in net.features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    net.features[0], net.avgpool = _first(shape[2], bias=True), nn.Identity()
    net.classifier = _classifier(512 * (shape[0] // 32) * (shape[1] // 32), classes)
    return _Adapted(net, ["features.0", "features.2", "features.5"], shape[2], conv)


def _resnet18(shape: Sequence[int], classes: int, conv: Convolution) -> nn.Module:
    import torchvision

    net = torchvision.models.resnet18(num_classes=classes)
    net.conv1 = _first(shape[2], bias=False)
    return _Adapted(net, ["conv1", "layer1.0.conv1", "layer1.0.conv2"], shape[2], conv)


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, conv: Convolution):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, 1, 1)
        self.dropout = nn.Dropout(dropout)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs, 3, stride, 1)
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        inner = self.dropout(self.conv1(self.bn1(x).relu_()))
        return self.conv2(self.bn2(inner).relu_()) + self.shortcut(x)


class WideResNet(_Network):
    def __init__(
        self,
        shape: Sequence[int],
        classes: int,
        conv: Convolution,
        depth: int = 28,
        widening: int = 10,
        dropout: float = 0.3,
    ) -> None:
        super().__init__(shape[2])
        self.conv1, width = conv(shape[2], 16, 3, 1, 1), 16
        groups = []
        for base, stride in (16, 1), (32, 2), (64, 2):
            groups.append(nn.Sequential())
            for step in [stride] + [1] * ((depth - 4) // 6 - 1):
                groups[-1].append(_WideBlock(width, base * widening, step, dropout, conv))
                width = base * widening
        self.layer1, self.layer2, self.layer3 = groups
        self.bn1, self.linear = nn.BatchNorm2d(width, momentum=0.9), nn.Linear(width, classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return self.linear(self.bn1(x).relu_().mean((2, 3)))


_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "lenet": LeNet,
    "madry": Madry,
    "alexnet": AlexNet,
    "vgg16": _vgg16,
    "resnet18": _resnet18,
    "wide-resnet": WideResNet,
}


def network(
    name: str,
    input_shape: Sequence[int],
    classes: int,
    families: Sequence[int] = (),
    orientations: int = 8,
    **wide: float,
) -> nn.Module:
    """A network for (H, W, C) pixels. `families` replace its first convolutions, where not 0."""
    return _BUILDERS[name](input_shape, classes, _convolutions(families, orientations), **wide)
