"""Training steps beside the PyTorch references, on the same batches from the same weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close
from benchmarks.workload import Workload
from jaxperturb.training.epochs import Epochs
from torch_bridge.loading.gabor_checkpoints import to_module

BATCH = 128


def network_of(name: str) -> jp.GaborNetwork:
    """From a name and its families, such as lenet or vgg16-3-1-3."""
    kind = name.rstrip("-0123456789") + {"vgg": "16", "res": "18"}.get(name[:3], "")
    families = [int(count) for count in name.removeprefix(kind).split("-")[1:]]
    shape = (28, 28, 1) if kind in ("lenet", "madry") else (32, 32, 3)
    return jp.GaborNetwork(kind, shape, 10, families, depth=16, widening=4)


def train(workload: Workload) -> Case:
    """One pass over random images. The reference takes its batches from memory, with no loader."""
    network, random = network_of(workload.name), np.random.default_rng(0)
    count = workload.count or (60_000 if network.name == "lenet" else 6 * BATCH)
    images = random.integers(0, 256, (count, *network.input_shape), np.uint8)
    data = jp.Dataset(images, random.integers(0, 10, count))
    # So slow a rate that neither side can diverge, and both report the first weights' loss.
    recipe, start = jp.Recipe(batch_size=BATCH, lr=1e-9), jp.Training.start(network)

    def ours() -> Callable[[], float]:
        epochs = Epochs(network, data, recipe)
        return lambda: epochs.run(start.state, 0, None)[1][0]

    def theirs(layout: torch.memory_format) -> Callable[[], float]:
        module: Any = to_module(network, start.weights).to(workload.device, memory_format=layout)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(module.parameters(), recipe.lr, 0.9, weight_decay=5e-4)
        pixels, labels = workload.tensor(images), torch.tensor(data.labels, device=workload.device)

        def epoch() -> float:
            losses = []
            for rows in torch.randperm(count).split(BATCH):
                batch = (pixels[rows] / 255).contiguous(memory_format=layout)
                loss = functional.cross_entropy(module(batch), labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            return torch.stack(losses).mean().item()

        return epoch

    def check(losses: dict[str, Any]) -> None:
        for label, loss in losses.items():  # dropout and BatchNorm make them differ a little
            require_close(f"{label}'s loss", loss, losses["plain"], 0.1)

    contenders = {
        OURS: ours,
        "plain": lambda: theirs(torch.contiguous_format),
        "channels-last": lambda: theirs(torch.channels_last),
    }
    return Case(
        f"{count} images of {network.input_shape}, for each 128", count / BATCH, contenders, check
    )
