"""Small PyTorch classifiers of several families, and PyTorch's own training loop."""

import timm
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

import torch_bridge as tb

SHAPE = 16, 16, 3


def resnet():
    return timm.create_model("test_resnet", num_classes=3)


def mobilenet():
    blocks = [
        InvertedResidualConfig(8, 3, 16, 8, True, "RE", 2, 1, 1),
        InvertedResidualConfig(8, 5, 16, 8, False, "HS", 1, 1, 1),
    ]
    return MobileNetV3(blocks, 16, num_classes=3, dropout=0)


def vit():
    module = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=3)
    nn.init.normal_(module.heads.head.weight)  # it starts at zero, which would hide the rest
    return module


class Unusual(nn.Module):
    """Weights that are tied, frozen, unused or computed, and BatchNorms of every kind."""

    def __init__(self):
        super().__init__()
        self.gabor = tb.GaborLayer(3, 4, (3, 5), 2, 1, 2, 1, 3, bias1=True, bias2=True)
        self.standardized = timm.layers.StdConv2d(4, 4, 3, padding=2, dilation=2, groups=2)
        self.averaging = nn.BatchNorm2d(4, momentum=None, affine=False)
        self.frozen = nn.BatchNorm2d(4).requires_grad_(False)
        self.twice = nn.BatchNorm1d(4, momentum=0.3)
        self.first, self.tied, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, x):
        x = self.frozen(self.averaging(self.standardized(self.gabor(x))).relu())
        x = self.twice(self.first(x.mean((2, 3)))).tanh()
        return self.head(self.twice(self.tied(x)).tanh())


def train_in_pytorch(module, optimizer, batch, labels, steps, loss=functional.cross_entropy):
    """Take steps on one batch, and return the losses."""
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss(module.train()(batch), labels))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]
