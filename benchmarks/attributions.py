"""Integrated Gradients, SmoothGrad and occlusion beside Captum, for the same passes."""

from collections.abc import Callable
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.case import OURS, Case, Output, after_conversion, require_close, torch_contenders
from benchmarks.workload import Workload

STEPS = 50
SIGMA = 0.15
# Captum's passes at a time. Without a limit it takes all at once, which is slower on a CPU.
CPU_BATCH, GPU_BATCH = 8, 256


class _Problem:
    """Captum runs on each form of the module, so its plain form is what its users get."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.images = workload.images(workload.count or 2)
        self.pixels = workload.tensor(self.images)
        self.targets = workload.module(self.pixels).argmax(1)
        self.classes = self.targets.cpu().numpy()
        self.mean = self.pixels.new_tensor(workload.source.mean).view(1, -1, 1, 1)
        self.batch = GPU_BATCH if self.pixels.is_cuda else CPU_BATCH
        self.copies = max(1, self.batch // len(self.images))

    def case(
        self,
        passes: int,
        ours: Callable[..., jp.Explanation],
        theirs: Callable[[nn.Module], Tensor],
        tolerance: float,
    ) -> Case:
        def explain() -> Output:
            return ours(self.workload.model, self.images, self.classes).attribution

        def in_torch(module: nn.Module) -> Tensor:
            return theirs(module).detach().movedim(1, 3).cpu()

        def check(maps: dict[str, Output]) -> None:
            actual = np.broadcast_to(maps[OURS], self.images.shape)
            for name in maps.keys() - {OURS}:
                require_close(f"{name}'s attribution", actual, maps[name].numpy(), tolerance)

        contenders = {
            OURS: after_conversion(self.workload, explain),
            **torch_contenders(self.workload, in_torch),
        }
        count = len(self.images)
        return Case(f"{count} image(s) × {passes} passes", count * passes, contenders, check)


def integrated_gradients(workload: Workload) -> Case:
    from captum.attr import IntegratedGradients

    problem = _Problem(workload)

    def theirs(module: nn.Module) -> Tensor:
        baselines = problem.mean.expand_as(problem.pixels)
        batch = problem.copies * len(problem.pixels)
        return IntegratedGradients(module).attribute(
            problem.pixels, baselines, problem.targets, n_steps=STEPS, internal_batch_size=batch
        )

    return problem.case(STEPS, jp.integrated_gradients, theirs, 0.1)


def smooth_grad(workload: Workload) -> Case:
    """Each side draws its own noise. So they give mean squares, on which draws nearly agree."""
    from captum.attr import NoiseTunnel, Saliency

    problem = _Problem(workload)

    def ours(*arguments: Output) -> jp.Explanation:
        return jp.smooth_grad(*arguments, sigma=SIGMA, statistic="square")

    def theirs(module: nn.Module) -> Tensor:
        pixels = problem.pixels.clone().requires_grad_()
        return NoiseTunnel(Saliency(module)).attribute(
            pixels, "smoothgrad_sq", STEPS, problem.copies, SIGMA, target=problem.targets
        )

    return problem.case(STEPS, ours, theirs, 0.5)


def occlusion(workload: Workload) -> Case:
    from captum.attr import Occlusion

    problem = _Problem(workload)
    *size, channels = problem.images.shape[1:]
    window, stride = min(size) // 4, min(size) // 8

    def ours(*arguments: Output) -> jp.Explanation:
        return jp.occlusion(*arguments, window=window, stride=stride)

    @torch.no_grad()
    def theirs(module: nn.Module) -> Tensor:
        return Occlusion(module).attribute(
            problem.pixels,
            (channels, window, window),
            (channels, stride, stride),
            problem.mean.expand_as(problem.pixels),
            problem.targets,
            perturbations_per_eval=problem.copies,
        )

    rows, columns = (ceil((side - window) / stride) + 1 for side in size)
    return problem.case(rows * columns, ours, theirs, 0.1)
