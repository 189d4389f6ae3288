"""The default explainers and the patch defence on MNIST and CIFAR-10, on test images.

The CIFAR network is trained here, in a few minutes, and kept in --out with a sheet of maps.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.patch_defence import overlap
from benchmarks.tables import print_table

MEAN, STD = 0.5, 0.25
EPOCHS = 16
BATCH = 100
PATCH_TARGETS = (1, 4, 5, 8)
METHODS = "grad-cam", "meaningful", "pixel-mask", "extremal"


def cifar_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(3, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64), nn.MaxPool2d(2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*features, *block(64, 128), *head)


def _attacked(network: nn.Module, x: torch.Tensor, y: torch.Tensor, eps: float) -> torch.Tensor:
    """Two steps of PGD on a normalised batch."""
    radius = eps / STD
    delta = torch.empty_like(x).uniform_(-radius, radius)
    for _ in range(2):
        delta.requires_grad_()
        (slope,) = torch.autograd.grad(nn.functional.cross_entropy(network(x + delta), y), delta)
        delta = (delta.detach() + 0.75 * radius * slope.sign()).clamp(-radius, radius)
    return (x + delta).clamp(-MEAN / STD, (1 - MEAN) / STD)


def train(network: nn.Module, images: np.ndarray, labels: np.ndarray, eps: float = 0) -> None:
    """Train by SGD on a one-cycle schedule, with crops and flips. With `eps`, adversarially."""
    x = (torch.tensor(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD
    y = torch.tensor(labels).long()
    steps = len(images) // BATCH
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.15, total_steps=EPOCHS * steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(steps * BATCH).view(steps, BATCH):
            top, left = torch.randint(7, (2,))
            padded = nn.functional.pad(x[rows], [3] * 4, "reflect")
            batch = padded[..., top : top + 32, left : left + 32]
            batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, batch, batch.flip(3))
            if eps:
                batch = _attacked(network, batch, y[rows], eps)
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(batch), y[rows]).backward()
            optimizer.step()
            schedule.step()


def explanations(model: jp.Classifier, images: np.ndarray, sheet: Path) -> None:
    """Print each method's scores, and save a picture of the first images and their maps."""
    found = jp.compare_methods(model, images, METHODS, steps=16)
    scores = "insertion", "deletion", "road"
    print(found.table(scores), found.table(scores, minus="centre"), "", sep="\n\n")
    found.plot().savefig(sheet)


def defence(model: jp.Classifier, training: np.ndarray, images: np.ndarray) -> None:
    """Train some patches, and print how well the defence locates them where they work.

    A patch works on an image that had another class, and now has the patch's target class.
    """
    clean_predictions = np.asarray(model(images)).argmax(1)
    rows = []
    for target in PATCH_TARGETS:
        trial = jp.try_patch(model, images, jp.train_patch(model, training, target))
        works = np.asarray(trial.success) & (clean_predictions != target)
        removal = jp.remove_patch(model, np.asarray(trial.patched)[works])
        overlaps = overlap(np.asarray(removal.box), np.asarray(trial.box)[works])
        rows.append(
            [target, works.sum(), f"{np.mean(overlaps > 0.5):.1%}", f"{overlaps.mean():.2f}"]
        )
    print_table(["target", "working patches", "found, with IoU over 0.5", "IoU"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.small_images", description=__doc__)
    parser.add_argument("mnist_model", type=Path, help="a checkpoint of `jaxperturb train`")
    parser.add_argument("cifar", type=Path, help="an .npz with x_train, y_train and x_test")
    parser.add_argument("--data", type=Path, help="torchvision's root for MNIST")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/small-images"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    cifar = np.load(options.cifar)
    network = cifar_network()
    weights = options.out / "cifar.pt"
    if not weights.exists():
        train(network, cifar["x_train"], cifar["y_train"])
        torch.save(network.state_dict(), weights)
    network.load_state_dict(torch.load(weights))
    shuffle = np.random.default_rng(0).permutation
    studies = {
        "mnist": (tb.load(options.mnist_model), tb.load_dataset("mnist", root=options.data).images),
        "cifar": (tb.convert(network, (32, 32, 3), MEAN, STD), shuffle(cifar["x_test"])),
    }
    for name, (model, test_set) in studies.items():
        images = test_set[: options.count] / np.float32(255)
        explanations(model, images, options.out / f"{name}.png")
        false_alarms = jp.remove_patch(model, test_set).found.mean()
        print(f"{name}: {false_alarms:.2%} of clean images touched\n")
        if name == "cifar":
            defence(model, shuffle(cifar["x_train"])[:1000], images)


if __name__ == "__main__":
    main()
