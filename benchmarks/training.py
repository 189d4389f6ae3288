"""Training steps beside the PyTorch references, on the same batches from the same weights."""

import re
from copy import deepcopy
from math import cos, pi

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import jaxperturb as jp
from benchmarks.case import OURS, Call, Case, require_close
from benchmarks.workload import Workload
from jaxperturb.gabor.architectures import ARCHITECTURES
from jaxperturb.training.epochs import Epochs
from torch_bridge.loading.gabor_networks import to_module

BATCH = 128


def network_of(name: str) -> jp.GaborNetwork:
    """Parse an architecture's name and its Gabor families, such as lenet or vgg16-3-1-3."""
    parts = name.split("-")
    architecture = "-".join(part for part in parts if not part.isdigit())
    families = [int(part) for part in parts if part.isdigit()]
    shape = (28, 28, 1) if architecture in ("lenet", "madry") else (32, 32, 3)
    return jp.GaborNetwork(architecture, shape, 10, families, depth=16, widening=4)


def _start_and_module(workload: Workload) -> tuple[jp.Training, nn.Module]:
    """Return one of the paper's networks, or else the workload's model, in both frameworks."""
    if re.sub(r"(-\d+)+$", "", workload.name) in ARCHITECTURES:
        network = network_of(workload.name)
        start = jp.Training.start(network)
        return start, to_module(network, start.weights)
    workload.source.module.requires_grad_(True)
    return jp.Training.start(workload.model), workload.module


def _pgd(module: nn.Module, images: Tensor, labels: Tensor, recipe: jp.Recipe) -> Tensor:
    """The attack of a lean PyTorch loop, with our step sizes. It keeps no best point."""
    eps, steps = recipe.adversarial_eps, recipe.adversarial_steps
    low, high = (images - eps).clamp_(min=0), (images + eps).clamp_(max=1)
    x = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp_(low, high)
    # Otherwise a compiled backward pass would compute the weights' gradients too.
    module.eval().requires_grad_(False)
    for step in range(steps):
        loss = functional.cross_entropy(module(x.requires_grad_()), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, x)
        size = eps * (1 + cos(pi * step / steps)) / 2
        x = x.detach().add(gradient.sign(), alpha=size).clamp_(low, high)
    module.requires_grad_(True)
    return x


def train(workload: Workload, *, adversarial: bool = False) -> Case:
    """One epoch on random images. The reference takes its batches from memory, with no loader."""
    start, plain_module = _start_and_module(workload)
    shape = start.network.input_shape
    random = np.random.default_rng(0)
    is_quick = start.network.name == "lenet" and not adversarial
    count = workload.count or (60_000 if is_quick else 6 * BATCH)
    images = random.integers(0, 256, (count, *shape), np.uint8)
    data = jp.Dataset(images, random.integers(0, 10, count))
    # With so small a learning rate neither side can diverge, and both report the initial loss.
    recipe = jp.Recipe(
        batch_size=BATCH,
        lr=1e-9,
        adversarial=adversarial,
        adversarial_eps=workload.eps[0] if workload.eps else 0.3,
        adversarial_steps=workload.steps or 10,
    )

    def ours() -> Call:
        epochs = Epochs(start, data, recipe)
        return lambda: epochs.run(start.state, 0, None)[1][0]

    def theirs(layout: torch.memory_format, *, is_compiled: bool = False) -> Call:
        module = deepcopy(plain_module).to(workload.device, memory_format=layout)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(module.parameters(), recipe.lr, 0.9, weight_decay=5e-4)
        if is_compiled:
            module = torch.compile(module, dynamic=False)
        pixels = workload.tensor(images)
        labels = torch.tensor(data.labels, device=workload.device)

        def epoch() -> float:
            losses = []
            for rows in torch.randperm(count).split(BATCH):
                batch = (pixels[rows] / 255).contiguous(memory_format=layout)
                if adversarial:
                    batch = _pgd(module, batch, labels[rows], recipe)
                loss = functional.cross_entropy(module.train()(batch), labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            return torch.stack(losses).mean().item()

        return epoch

    def check(losses: dict[str, float]) -> None:
        for name, loss in losses.items():  # dropout and BatchNorm make them differ a little
            require_close(f"{name}'s loss", loss, losses["plain"], 0.1)

    contenders = {
        OURS: ours,
        "plain": lambda: theirs(torch.contiguous_format),
        "channels-last": lambda: theirs(torch.channels_last),
        "compiled": lambda: theirs(torch.channels_last, is_compiled=True),
    }
    return Case(f"{count} images of {shape}, for each 128", count / BATCH, contenders, check)
