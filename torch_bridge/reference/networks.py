"""The six networks of the Gabor paper, with its authors' state-dict names.

In each, `shape` is the input's (H, W, C), and `conv` makes the layers that may be Gabor layers.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_bridge.reference.gabor import GaborLayer

# Makes a layer from its input and output channels, kernel size, stride and padding.
ConvFactory = Callable[[int, int, int, int, int], nn.Module]


def _conv_factory(families: Sequence[int], orientations: int) -> ConvFactory:
    """Return a factory whose n-th layer has `families[n]` Gabor families, or is a convolution."""
    counts: Iterator[int] = chain(families, repeat(0))

    def make(inputs: int, outputs: int, size: int, stride: int, padding: int) -> nn.Module:
        geometry = inputs, outputs, size, stride, padding
        if count := next(counts):
            return GaborLayer(*geometry, families=count, orientations=orientations)
        return nn.Conv2d(*geometry)

    return make


def _classifier(inputs: int, classes: int) -> nn.Sequential:
    """Return the fully connected head of AlexNet and VGG16."""
    return nn.Sequential(
        nn.Linear(inputs, 512),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(512, 512),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Linear(512, classes),
    )


class _Network(nn.Module):
    """A network that takes pixels in [0, 1], and keeps its normalisation in its state dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, channels, 1, 1))
        self.register_buffer("std", torch.ones(1, channels, 1, 1))

    def logits(self, x: Tensor) -> Tensor:
        """Run the network on normalised images."""
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits((pixels - self.mean) / self.std)


def _conv_relu_pool(conv: nn.Module, x: Tensor) -> Tensor:
    return functional.max_pool2d(conv(x).relu_(), 2)


class LeNet(_Network):
    def __init__(self, shape: Sequence[int], classes: int, conv: ConvFactory) -> None:
        super().__init__(shape[2])
        self.conv1 = conv(shape[2], 6, 5, 1, 1)
        self.conv2 = conv(6, 16, 5, 1, 0)
        height, width = (((side - 2) // 2 - 4) // 2 for side in shape[:2])
        self.fc1 = nn.Linear(16 * height * width, 256)
        self.fc2 = nn.Linear(256, 256)
        self.fc3 = nn.Linear(256, classes)

    def logits(self, x: Tensor) -> Tensor:
        x = _conv_relu_pool(self.conv2, _conv_relu_pool(self.conv1, x)).flatten(1)
        return self.fc3(self.fc2(self.fc1(x).relu_()).relu_())


class Madry(_Network):
    """The MNIST network of Madry et al."""

    def __init__(self, shape: Sequence[int], classes: int, conv: ConvFactory) -> None:
        super().__init__(shape[2])
        self.conv1 = conv(shape[2], 32, 5, 1, 2)
        self.conv2 = conv(32, 64, 5, 1, 2)
        self.fc1 = nn.Linear(64 * (shape[0] // 4) * (shape[1] // 4), 1024)
        self.fc2 = nn.Linear(1024, classes)

    def logits(self, x: Tensor) -> Tensor:
        x = _conv_relu_pool(self.conv2, _conv_relu_pool(self.conv1, x)).flatten(1)
        return self.fc2(self.fc1(x).relu_())


class AlexNet(_Network):
    def __init__(self, shape: Sequence[int], classes: int, conv: ConvFactory) -> None:
        super().__init__(shape[2])
        self.conv1 = nn.Sequential(
            conv(shape[2], 96, 11, 4, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )
        self.conv2 = nn.Sequential(conv(96, 256, 5, 1, 2), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.conv3 = nn.Sequential()
        for inputs, outputs in (256, 384), (384, 384), (384, 256):
            self.conv3.extend([conv(inputs, outputs, 3, 1, 1), nn.ReLU(inplace=True)])
        self.conv3.append(nn.MaxPool2d(2))
        height, width = ((side + 3) // 32 for side in shape[:2])
        self.fc = _classifier(256 * height * width, classes)

    def logits(self, x: Tensor) -> Tensor:
        return self.fc(self.conv3(self.conv2(self.conv1(x))).flatten(1))


class _TorchvisionNetwork(_Network):
    """A network of torchvision's, whose convolutions with these `names` may become Gabor layers."""

    def __init__(self, net: nn.Module, names: Sequence[str], channels: int, conv: ConvFactory):
        super().__init__(channels)
        self.net = net
        for name in names:
            old = net.get_submodule(name)
            assert isinstance(old, nn.Conv2d)
            new = conv(old.in_channels, old.out_channels, 3, 1, 1)
            if isinstance(new, GaborLayer):
                net.set_submodule(name, new)

    def logits(self, x: Tensor) -> Tensor:
        return self.net(x)


def _init_like_torchvision(conv: nn.Conv2d) -> None:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)


def _stem(channels: int, *, bias: bool) -> nn.Conv2d:
    """Return a first convolution that suits small images with any number of channels."""
    conv = nn.Conv2d(channels, 64, 3, 1, 1, bias=bias)
    _init_like_torchvision(conv)
    return conv


def _vgg16(shape: Sequence[int], classes: int, conv: ConvFactory) -> nn.Module:
    import torchvision  # only here, since importing it takes a second

    # On the meta device nothing is allocated. The classifier that is replaced below would have
    # 120 million weights.
    with torch.device("meta"):
        net = torchvision.models.vgg16(init_weights=False)
    net.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    for layer in net.features:
        if isinstance(layer, nn.Conv2d):
            _init_like_torchvision(layer)
    net.features[0] = _stem(shape[2], bias=True)
    net.avgpool = nn.Identity()
    net.classifier = _classifier(512 * (shape[0] // 32) * (shape[1] // 32), classes)
    return _TorchvisionNetwork(net, ["features.0", "features.2", "features.5"], shape[2], conv)


def _resnet18(shape: Sequence[int], classes: int, conv: ConvFactory) -> nn.Module:
    import torchvision

    net = torchvision.models.resnet18(num_classes=classes)
    net.conv1 = _stem(shape[2], bias=False)
    return _TorchvisionNetwork(net, ["conv1", "layer1.0.conv1", "layer1.0.conv2"], shape[2], conv)


class _WideBlock(nn.Module):
    """A residual block with BatchNorm and ReLU before each convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, conv: ConvFactory):
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv(inputs, outputs, 3, 1, 1)
        self.dropout = nn.Dropout(dropout)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs, 3, stride, 1)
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
        conv: ConvFactory,
        depth: int = 28,
        widening: int = 10,
        dropout: float = 0.3,
    ) -> None:
        super().__init__(shape[2])
        blocks_in_group = (depth - 4) // 6

        def group(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            blocks = nn.Sequential(_WideBlock(inputs, outputs, stride, dropout, conv))
            for _ in range(blocks_in_group - 1):
                blocks.append(_WideBlock(outputs, outputs, 1, dropout, conv))
            return blocks

        self.conv1 = conv(shape[2], 16, 3, 1, 1)
        self.layer1 = group(16, 16 * widening, stride=1)
        self.layer2 = group(16 * widening, 32 * widening, stride=2)
        self.layer3 = group(32 * widening, 64 * widening, stride=2)
        self.bn1 = nn.BatchNorm2d(64 * widening, momentum=0.9)
        self.linear = nn.Linear(64 * widening, classes)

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
    **options: float,
) -> nn.Module:
    """Build a network with random weights. The arguments are those of `jaxperturb.GaborNetwork`.

    `families[n]` turns the n-th convolution into a Gabor layer, unless it is 0. The `options` are
    the wide ResNet's `depth`, `widening` and `dropout`.
    """
    return _BUILDERS[name](input_shape, classes, _conv_factory(families, orientations), **options)
