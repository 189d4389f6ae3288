"""The six networks of the Gabor paper, under its authors' state-dict names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxperturb.gabor.builder import Builder
from jaxperturb.model.graph import INPUT


class Design(NamedTuple):
    """What the networks differ in, beyond their kind. The last three are the wide ResNet's."""

    classes: int
    depth: int
    widening: int
    dropout: float


def _head(
    b: Builder, x: str, names: Sequence[str], width: int, classes: int, dropout: float = 0
) -> None:
    for name in names[:-1]:
        x = b.dropout(b.relu(b.linear(name, x, width)), dropout)
    b.linear(names[-1], x, classes)


def _lenet(b: Builder, design: Design) -> None:
    x = b.max_pool(b.relu(b.conv("conv1", INPUT, 6, 5, padding=1)))
    x = b.max_pool(b.relu(b.conv("conv2", x, 16, 5, padding=0)))
    _head(b, x, ["fc1", "fc2", "fc3"], 256, design.classes)


def _madry(b: Builder, design: Design) -> None:
    x = b.max_pool(b.relu(b.conv("conv1", INPUT, 32, 5)))
    x = b.max_pool(b.relu(b.conv("conv2", x, 64, 5)))
    _head(b, x, ["fc1", "fc2"], 1024, design.classes)


def _alexnet(b: Builder, design: Design) -> None:
    x = b.max_pool(b.relu(b.conv("conv1.0", INPUT, 96, 11, 4)))
    x = b.max_pool(b.relu(b.conv("conv2.0", x, 256, 5)))
    for index, width in enumerate((384, 384, 256)):
        x = b.relu(b.conv(f"conv3.{2 * index}", x, width))
    _head(b, b.max_pool(x), ["fc.0", "fc.3", "fc.6"], 512, design.classes, 0.5)


def _vgg16(b: Builder, design: Design) -> None:
    x, index = INPUT, 0
    for width, count in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(count):
            x, index = b.relu(b.conv(f"net.features.{index}", x, width, kaiming=True)), index + 2
        x, index = b.max_pool(x), index + 1
    _head(b, x, [f"net.classifier.{i}" for i in (0, 3, 6)], 512, design.classes, 0.5)


def _resnet18(b: Builder, design: Design) -> None:
    def normed(conv: str, norm: str, x: str, *geometry: int) -> str:
        return b.batch_norm(norm, b.conv(conv, x, *geometry, bias=False, kaiming=True))

    x = b.max_pool(b.relu(normed("net.conv1", "net.bn1", INPUT, 64)), 3, 1)
    for group, width in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            name, stride = f"net.layer{group}.{block}", 2 if group > 1 and block == 0 else 1
            inner = b.relu(normed(f"{name}.conv1", f"{name}.bn1", x, width, 3, stride))
            inner = normed(f"{name}.conv2", f"{name}.bn2", inner, width)
            if stride > 1:
                x = normed(f"{name}.downsample.0", f"{name}.downsample.1", x, width, 1, stride)
            x = b.named(name, "BasicBlock", b.relu(b.node("add", inner, x)))
    b.linear("net.fc", b.average(x), design.classes)


def _wide_resnet(b: Builder, design: Design) -> None:
    x = b.conv("conv1", INPUT, 16)
    for group, base in enumerate((16, 32, 64), 1):
        for block in range((design.depth - 4) // 6):
            name, stride = f"layer{group}.{block}", 2 if group > 1 and block == 0 else 1
            width = base * design.widening
            inner = b.conv(f"{name}.conv1", b.relu(b.batch_norm(f"{name}.bn1", x)), width)
            inner = b.relu(b.batch_norm(f"{name}.bn2", b.dropout(inner, design.dropout)))
            inner = b.conv(f"{name}.conv2", inner, width, 3, stride)
            if b.shapes[inner] != b.shapes[x]:
                x = b.conv(f"{name}.shortcut.0", x, width, 1, stride)
            x = b.named(name, "WideBlock", b.node("add", inner, x))
    b.linear("linear", b.average(b.relu(b.batch_norm("bn1", x, momentum=0.9))), design.classes)


class Architecture(NamedTuple):
    """`places` are the convolutions G1, G2 and G3, and `head` is the last layer."""

    build: Callable[[Builder, Design], None]
    places: tuple[str, ...]
    head: str


ARCHITECTURES = {
    "lenet": Architecture(_lenet, ("conv1", "conv2"), "fc3"),
    "madry": Architecture(_madry, ("conv1", "conv2"), "fc2"),
    "alexnet": Architecture(_alexnet, ("conv1.0", "conv2.0", "conv3.0"), "fc.6"),
    "vgg16": Architecture(
        _vgg16, tuple(f"net.features.{i}" for i in (0, 2, 5)), "net.classifier.6"
    ),
    "resnet18": Architecture(
        _resnet18, ("net.conv1", "net.layer1.0.conv1", "net.layer1.0.conv2"), "net.fc"
    ),
    "wide-resnet": Architecture(
        _wide_resnet, ("conv1", "layer1.0.conv1", "layer1.0.conv2"), "linear"
    ),
}
