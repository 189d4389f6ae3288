"""The mask methods through the public API, beside their references, at published settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close, torch_contenders
from benchmarks.workload import Workload
from torch_bridge import reference
from torch_bridge.validation.explanations import replay_mask_method


def _mask_case(
    workload: Workload,
    method: Any,
    ours: Callable,
    theirs: Callable,
    count: int,
    samples: int,
    steps: int,
) -> Case:
    images, steps = workload.images(count), workload.steps or steps
    pixels = workload.tensor(images)
    targets = workload.module(pixels).argmax(1)
    settings = {"steps": steps, "noise_samples": samples}

    def build_ours() -> Callable[[], Any]:
        model = workload.model
        return lambda: ours(model, images, preset="published", **settings).history

    def run_theirs(module: Any) -> Any:
        history = theirs(module, pixels, targets, **settings).history
        return {name: terms.cpu() for name, terms in history.items()}

    def check(histories: dict[str, Any]) -> None:
        """One step on equal noise is compared closely; the timed runs each draw their own."""
        found, expected = replay_mask_method(
            method, workload.model.frozen(), workload.module, images[:1], steps=1, samples=2
        )
        require_close("The loss", found["loss"], expected["loss"], 1e-2)
        require_close("The gradient", found["gradient"], expected["gradient"], 1e-1)
        if isinstance(method, jp.PixelMask):  # its first step sees no noise
            for name, history in histories.items():
                first, plain = history["probability"][:, 0], histories["plain"]["probability"][:, 0]
                require_close(f"{name}'s first step", first, plain, 1e-2)

    work = f"{count} image(s) × {samples} sample(s) × {steps} steps"
    contenders = {OURS: build_ours, **torch_contenders(workload, run_theirs)}
    return Case(work, count * samples * steps, contenders, check)


def pixel_mask(workload: Workload, count: int, samples: int, steps: int) -> Case:
    functions = jp.PixelMask(), jp.pixel_mask, reference.pixel_mask
    return _mask_case(workload, *functions, count, samples, steps)


def meaningful(workload: Workload, count: int, samples: int, steps: int) -> Case:
    std = torch.tensor(workload.source.std, device=workload.device).view(1, -1, 1, 1)
    theirs = partial(reference.meaningful_perturbation, std=std)
    functions = jp.MeaningfulPerturbation(), jp.meaningful_perturbation, theirs
    return _mask_case(workload, *functions, count, samples, steps)
