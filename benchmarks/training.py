"""Training steps beside the PyTorch references, on the same batches from the same weights."""

import numpy as np
import torch
from torch.nn import functional

import jaxperturb as jp
from benchmarks.case import OURS, Call, Case, require_close
from benchmarks.workload import Workload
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


def train(workload: Workload) -> Case:
    """One epoch on random images. The reference takes its batches from memory, with no loader."""
    network = network_of(workload.name)
    random = np.random.default_rng(0)
    count = workload.count or (60_000 if network.name == "lenet" else 6 * BATCH)
    images = random.integers(0, 256, (count, *network.input_shape), np.uint8)
    data = jp.Dataset(images, random.integers(0, 10, count))
    # With so small a learning rate neither side can diverge, and both report the initial loss.
    recipe = jp.Recipe(batch_size=BATCH, lr=1e-9)
    start = jp.Training.start(network)

    def ours() -> Call:
        epochs = Epochs(start, data, recipe)
        return lambda: epochs.run(start.state, 0, None)[1][0]

    def theirs(layout: torch.memory_format) -> Call:
        module = to_module(network, start.weights).to(workload.device, memory_format=layout)  # type: ignore[call-overload]
        optimizer = torch.optim.SGD(module.parameters(), recipe.lr, 0.9, weight_decay=5e-4)
        pixels = workload.tensor(images)
        labels = torch.tensor(data.labels, device=workload.device)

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

    def check(losses: dict[str, float]) -> None:
        for name, loss in losses.items():  # dropout and BatchNorm make them differ a little
            require_close(f"{name}'s loss", loss, losses["plain"], 0.1)

    contenders = {
        OURS: ours,
        "plain": lambda: theirs(torch.contiguous_format),
        "channels-last": lambda: theirs(torch.channels_last),
    }
    return Case(
        f"{count} images of {network.input_shape}, for each 128", count / BATCH, contenders, check
    )
