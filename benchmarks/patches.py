"""Patch training, the published localisation and the inpainters, beside PyTorch."""

from collections.abc import Callable
from functools import cache, partial

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.case import OURS, Call, Case, Contender, Output, require_close, torch_contenders
from benchmarks.grad_cam import reference_contenders
from benchmarks.workload import Workload
from jaxperturb.defend.boxes import box_masks
from torch_bridge import reference
from torch_bridge.inpainters.deepfill import DeepFill
from torch_bridge.inpainters.lama import LaMa
from torch_bridge.validation.patches import with_noise_patch

NETWORKS: dict[str, Callable[[], nn.Module]] = {"deepfill": DeepFill, "big-lama": LaMa}


def train(workload: Workload, steps: int = 25, batch: int = 4) -> Case:
    """Train a patch whose side is 30% of the image's."""
    images = workload.images(8)
    pixels = workload.tensor(images)
    side = min(images.shape[1:3]) * 3 // 10
    random = np.random.default_rng(0)
    indices = torch.tensor(random.integers(0, len(images), (steps, batch)))
    corners = torch.tensor(random.integers(0, min(images.shape[1:3]) - side, (steps, batch, 2)))
    start = 0.4 + 0.2 * torch.rand(images.shape[3], side, side, device=pixels.device)

    def ours() -> Output:
        patch = jp.train_patch(
            workload.model, images, 0, size=side, steps=steps, batch_size=batch, lr=0.3
        )
        return patch.history["loss"]

    def theirs(module: nn.Module) -> Tensor:
        _, losses = reference.train_patch(module, pixels, 0, start, indices, corners, lr=0.3)
        return losses.cpu()

    def check(losses: dict[str, Output]) -> None:
        # The draws differ, so the curves agree only roughly. `validate` compares equal draws.
        for contender, curve in losses.items():
            require_close(f"{contender}'s mean loss", curve.mean(), losses[OURS].mean(), 0.5)

    contenders = {OURS: lambda: ours, **torch_contenders(workload, theirs)}
    return Case(f"{steps} steps of {batch} images", steps * batch, contenders, check)


def locate(workload: Workload, count: int = 32) -> Case:
    """Locate a square of noise in each image, with the published method."""
    images = with_noise_patch(workload.images(workload.count or count))

    def check(outputs: dict[str, Output]) -> None:
        for contender, boxes in outputs.items():
            fraction_equal = (np.asarray(boxes) == np.asarray(outputs[OURS])).mean()
            if fraction_equal < 0.95:
                raise AssertionError(f"{contender}'s boxes differ; not timing it.")

    contenders: dict[str, Contender] = {
        OURS: lambda: partial(jp.locate_patch, workload.model, images, preset="published"),
        **reference_contenders(workload, reference.locate_patch, images),
    }
    return Case(f"{len(images)} images", len(images), contenders, check)


def inpaint(workload: Workload, name: str) -> Case:
    """Fill a hole with the inpainter `name`, on random weights. The workload gives the images."""
    images = workload.images(workload.count or 4)
    height, width = images.shape[1:3]
    box = np.array([[height // 4, width // 4, height // 2, width // 2]] * len(images))
    holes = box_masks(box, (height, width), np)
    pixels = workload.tensor(images)
    hole = workload.tensor(holes[..., None].astype(np.float32))

    @cache
    def module() -> nn.Module:
        torch.manual_seed(0)
        return NETWORKS[name]().eval().requires_grad_(False).to(workload.device)

    def set_up(layout: torch.memory_format) -> Call:
        network = NETWORKS[name]().eval().requires_grad_(False).to(workload.device)
        network.load_state_dict(module().state_dict())
        network.to(memory_format=layout)
        x = pixels.contiguous(memory_format=layout)
        return lambda: torch.lerp(x, network(x, hole), hole).permute(0, 2, 3, 1).cpu()

    def check(filled: dict[str, Output]) -> None:
        for contender, result in filled.items():
            require_close(f"{contender}'s fill", result, jax.device_get(filled[OURS]), 1e-3)

    contenders: dict[str, Contender] = {
        OURS: lambda: partial(jp.fill_holes, images, holes, tb.load_inpainter(module())),
        "plain": partial(set_up, torch.contiguous_format),
        "channels-last": partial(set_up, torch.channels_last),
    }
    return Case(f"{len(images)} image(s)", len(images), contenders, check)
