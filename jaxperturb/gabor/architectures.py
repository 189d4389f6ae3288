"""The six networks of the Gabor paper. Layers have the names of the authors' state dicts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxperturb.gabor.builder import Builder
from jaxperturb.model.graph import INPUT


class Hyperparameters(NamedTuple):
    """What an architecture leaves open. Only the wide ResNet reads the last three."""

    classes: int
    depth: int
    widening: int
    dropout: float


def _fully_connected(
    net: Builder, x: str, names: Sequence[str], width: int, classes: int, dropout: float = 0
) -> None:
    """End the network with linear layers of these names. All but the last have `width` outputs."""
    for name in names[:-1]:
        x = net.dropout(net.relu(net.linear(name, x, width)), dropout)
    net.linear(names[-1], x, classes)


def _lenet(net: Builder, hyper: Hyperparameters) -> None:
    x = net.max_pool(net.relu(net.conv("conv1", INPUT, 6, size=5, padding=1)))
    x = net.max_pool(net.relu(net.conv("conv2", x, 16, size=5, padding=0)))
    _fully_connected(net, x, ["fc1", "fc2", "fc3"], 256, hyper.classes)


def _madry(net: Builder, hyper: Hyperparameters) -> None:
    x = net.max_pool(net.relu(net.conv("conv1", INPUT, 32, size=5)))
    x = net.max_pool(net.relu(net.conv("conv2", x, 64, size=5)))
    _fully_connected(net, x, ["fc1", "fc2"], 1024, hyper.classes)


def _alexnet(net: Builder, hyper: Hyperparameters) -> None:
    x = net.max_pool(net.relu(net.conv("conv1.0", INPUT, 96, size=11, stride=4)))
    x = net.max_pool(net.relu(net.conv("conv2.0", x, 256, size=5)))
    for index, width in enumerate((384, 384, 256)):
        x = net.relu(net.conv(f"conv3.{2 * index}", x, width))
    x = net.max_pool(x)
    _fully_connected(net, x, ["fc.0", "fc.3", "fc.6"], 512, hyper.classes, dropout=0.5)


def _vgg16(net: Builder, hyper: Hyperparameters) -> None:
    x = INPUT
    index = 0  # in torchvision's `features`, where each ReLU and each pool has a number too
    for width, convolutions in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(convolutions):
            x = net.relu(net.conv(f"net.features.{index}", x, width, kaiming=True))
            index += 2
        x = net.max_pool(x)
        index += 1
    names = ["net.classifier.0", "net.classifier.3", "net.classifier.6"]
    _fully_connected(net, x, names, 512, hyper.classes, dropout=0.5)


def _stride(group: int, block: int) -> int:
    """In a ResNet, the first block of each group after the first halves the resolution."""
    return 2 if group > 1 and block == 0 else 1


def _resnet18(net: Builder, hyper: Hyperparameters) -> None:
    def conv_norm(conv: str, norm: str, x: str, width: int, size: int = 3, stride: int = 1) -> str:
        x = net.conv(conv, x, width, size, stride, bias=False, kaiming=True)
        return net.batch_norm(norm, x)

    x = net.relu(conv_norm("net.conv1", "net.bn1", INPUT, 64))
    x = net.max_pool(x, size=3, padding=1)
    for group, width in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            name = f"net.layer{group}.{block}"
            stride = _stride(group, block)
            branch = net.relu(conv_norm(f"{name}.conv1", f"{name}.bn1", x, width, stride=stride))
            branch = conv_norm(f"{name}.conv2", f"{name}.bn2", branch, width)
            if stride > 1:
                downsample = f"{name}.downsample"
                x = conv_norm(f"{downsample}.0", f"{downsample}.1", x, width, size=1, stride=stride)
            x = net.name_layer(name, "BasicBlock", net.relu(net.node("add", branch, x)))
    net.linear("net.fc", net.global_average_pool(x), hyper.classes)


def _wide_resnet(net: Builder, hyper: Hyperparameters) -> None:
    x = net.conv("conv1", INPUT, 16)
    for group, base_width in enumerate((16, 32, 64), 1):
        width = base_width * hyper.widening
        for block in range((hyper.depth - 4) // 6):
            name = f"layer{group}.{block}"
            stride = _stride(group, block)
            branch = net.conv(f"{name}.conv1", net.relu(net.batch_norm(f"{name}.bn1", x)), width)
            branch = net.relu(net.batch_norm(f"{name}.bn2", net.dropout(branch, hyper.dropout)))
            branch = net.conv(f"{name}.conv2", branch, width, stride=stride)
            if net.shapes[branch] != net.shapes[x]:
                x = net.conv(f"{name}.shortcut.0", x, width, size=1, stride=stride)
            x = net.name_layer(name, "WideBlock", net.node("add", branch, x))
    x = net.relu(net.batch_norm("bn1", x, momentum=0.9))
    net.linear("linear", net.global_average_pool(x), hyper.classes)


class Architecture(NamedTuple):
    """One of the paper's networks.

    Attributes:
        build: Adds its layers to a `Builder`.
        replaceable: The convolutions that can become the paper's Gabor layers G1, G2 and G3.
        last_layer: The linear layer that gives the logits.
    """

    build: Callable[[Builder, Hyperparameters], None]
    replaceable: tuple[str, ...]
    last_layer: str


ARCHITECTURES = {
    "lenet": Architecture(_lenet, ("conv1", "conv2"), "fc3"),
    "madry": Architecture(_madry, ("conv1", "conv2"), "fc2"),
    "alexnet": Architecture(_alexnet, ("conv1.0", "conv2.0", "conv3.0"), "fc.6"),
    "vgg16": Architecture(
        _vgg16, ("net.features.0", "net.features.2", "net.features.5"), "net.classifier.6"
    ),
    "resnet18": Architecture(
        _resnet18, ("net.conv1", "net.layer1.0.conv1", "net.layer1.0.conv2"), "net.fc"
    ),
    "wide-resnet": Architecture(
        _wide_resnet, ("conv1", "layer1.0.conv1", "layer1.0.conv2"), "linear"
    ),
}
