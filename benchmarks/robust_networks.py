"""The networks and images on which attacks are compared. Each has images to tune on and others."""

from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from benchmarks import small_images
from benchmarks.photographs import halves
from benchmarks.workload import Workload, torch_device
from torch_bridge.reference import Normalized

NAMES = "trades", "convex", "cifar", "cifar-plain", "resnet18"
_CIFAR_TRAINING_EPS = 4 / 255


class Subject(NamedTuple):
    """A network in both frameworks, with labelled (N, H, W, C) images and its usual L∞ radius."""

    module: nn.Module
    model: jp.Classifier
    images: np.ndarray
    labels: np.ndarray
    eps: float

    def tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        device = torch_device()
        return tb.to_batch(self.images).to(device), torch.tensor(self.labels).long().to(device)


def _trades() -> nn.Module:
    """The MNIST network of Zhang et al. (ICML 2019), under its state dict's names."""
    features, head = OrderedDict[str, nn.Module](), OrderedDict[str, nn.Module](flat=nn.Flatten())
    for number, (inputs, outputs) in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], 1):
        features |= {f"conv{number}": nn.Conv2d(inputs, outputs, 3), f"relu{number}": nn.ReLU()}
        if number % 2 == 0:
            features[f"pool{number}"] = nn.MaxPool2d(2)
    head |= {"fc1": nn.Linear(1024, 200), "relu1": nn.ReLU(), "fc2": nn.Linear(200, 200)}
    head |= {"relu2": nn.ReLU(), "fc3": nn.Linear(200, 10)}
    parts = OrderedDict[str, nn.Module](feature_extractor=nn.Sequential(features))
    return nn.Sequential(parts | {"classifier": nn.Sequential(head)})


def small_cnn() -> nn.Module:
    """The certified MNIST network of Wong and Kolter (ICML 2018)."""
    features = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10)
    return nn.Sequential(*features, *head)


def mnist_network(name: str, weights: Path) -> nn.Module:
    """Load "trades" or "convex" from its state dict."""
    module = _trades() if name == "trades" else small_cnn()
    module.load_state_dict(torch.load(weights, "cpu", weights_only=True))
    return module.eval().requires_grad_(False)


def _cifar(data: Path, weights: Path, eps: float) -> nn.Module:
    """A small network, which is trained first if `weights` does not exist."""
    torch.manual_seed(0)
    network = small_images.cifar_network()
    if not weights.exists():
        arrays = np.load(data)
        small_images.train(network, arrays["x_train"], arrays["y_train"], eps)
        torch.save(network.state_dict(), weights)
    network.load_state_dict(torch.load(weights, weights_only=True))
    return (
        Normalized(network, (small_images.MEAN,), (small_images.STD,)).eval().requires_grad_(False)
    )


def _spread(total: int, count: int, *, for_tuning: bool) -> np.ndarray:
    """Rows at equal distances. Odd ones are for tuning, and even ones for reports."""
    return 2 * np.linspace(0, total // 2, count, endpoint=False).astype(int) + for_tuning


def subject(
    name: str, data: Path, weights: Path | None, count: int, *, for_tuning: bool = False
) -> Subject:
    """Load one of the `NAMES`.

    `data` is torchvision's root for MNIST, an .npz of CIFAR-10, or a folder of photographs.
    """
    if name == "resnet18":
        workload = Workload("resnet18.a1_in1k", random_weights=False)
        _, images, labels = halves(data, workload.model)[0 if for_tuning else 1]
        module = workload.module.eval()
        return Subject(module, workload.model, images[:count], labels[:count], 0.1 / 255)
    if weights is None:
        raise ValueError(f"{name} needs --weights.")
    if name.startswith("cifar"):
        module = _cifar(data, weights, _CIFAR_TRAINING_EPS if name == "cifar" else 0)
        images, labels, eps = np.load(data)["x_test"], np.load(data)["y_test"], _CIFAR_TRAINING_EPS
    else:
        module, test_set = mnist_network(name, weights), tb.load_dataset("mnist", root=data)
        images, labels, eps = test_set.images, test_set.labels, 0.3 if name == "trades" else 0.1
    rows = _spread(len(labels), count, for_tuning=for_tuning)
    pixels = np.asarray(images[rows]) / np.float32(255)
    model = tb.convert(module, pixels.shape[1:])
    return Subject(module.to(torch_device()), model, pixels, labels[rows], eps)
