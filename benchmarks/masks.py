"""The mask methods through the public API, beside their references, at published settings."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.case import OURS, Case, Output, after_conversion, require_close, torch_contenders
from benchmarks.workload import Workload
from torch_bridge import reference
from torch_bridge.validation.explanations import replay_mask_method
from torch_bridge.validation.frames import reference_settings


def _mask_case(
    workload: Workload,
    method: jp.PixelMask | jp.MeaningfulPerturbation,
    explain: Callable[..., jp.Explanation],
    explain_in_torch: Callable[..., reference.MaskResult],
    count: int,
    samples: int,
    steps: int,
) -> Case:
    """Time `explain` beside `explain_in_torch`. The check takes one step of `method`."""
    count, steps = workload.count or count, workload.steps or steps
    images = workload.images(count)
    pixels = workload.tensor(images)
    targets = workload.module(pixels).argmax(1)
    settings = {"steps": steps, "noise_samples": samples}

    def ours() -> Output:
        return explain(workload.model, images, preset="published", **settings).history

    def theirs(module: nn.Module) -> dict[str, Tensor]:
        history = explain_in_torch(module, pixels, targets, **settings).history
        return {name: values.cpu() for name, values in history.items()}

    def check(histories: dict[str, Output]) -> None:
        # The timed runs each draw their own noise, so a separate step is compared on equal noise.
        actual, expected = replay_mask_method(
            method, workload.model.frozen(), workload.module, images[:1], steps=1, samples=2
        )
        require_close("The loss", actual["loss"], expected["loss"], 1e-2)
        require_close("The gradient", actual["gradient"], expected["gradient"], 1e-1)
        if isinstance(method, jp.PixelMask):  # its first step sees no noise
            plain = histories["plain"]["probability"][:, 0]
            for name, history in histories.items():
                require_close(f"{name}'s first step", history["probability"][:, 0], plain, 1e-2)

    work = f"{count} image(s) × {samples} sample(s) × {steps} steps"
    contenders = {OURS: after_conversion(workload, ours), **torch_contenders(workload, theirs)}
    return Case(work, count * samples * steps, contenders, check)


def pixel_mask(workload: Workload, count: int, samples: int, steps: int) -> Case:
    return _mask_case(
        workload, jp.PixelMask(), jp.pixel_mask, reference.pixel_mask, count, samples, steps
    )


def meaningful(workload: Workload, count: int, samples: int, steps: int) -> Case:
    std = torch.tensor(workload.source.std, device=workload.device).view(1, -1, 1, 1)
    method = jp.MeaningfulPerturbation()
    in_torch = partial(reference.meaningful_perturbation, std=std)
    return _mask_case(workload, method, jp.meaningful_perturbation, in_torch, count, samples, steps)


def frame_mask(workload: Workload, method: jp.WaveletMask | jp.ShearletMask, steps: int) -> Case:
    """WaveletX or ShearletX on one image, with the published 16 samples."""
    steps, samples = workload.steps or steps, 16
    images = workload.images(workload.count or 1)
    pixels = workload.tensor(images)
    targets = workload.module(pixels).argmax(1)
    explain = jp.wavelet_mask if isinstance(method, jp.WaveletMask) else jp.shearlet_mask
    settings = reference_settings(method) | {"steps": steps, "noise_samples": samples}

    def ours() -> Output:
        return explain(workload.model, images, preset="published", **settings).history

    def theirs(module: nn.Module) -> dict[str, Tensor]:
        history = reference.frame_mask(module, pixels, targets, **settings).history
        return {name: values.cpu() for name, values in history.items()}

    def check(histories: dict[str, Output]) -> None:
        for name, history in histories.items():  # each draws its own noise
            require_close(f"{name}'s loss", history["loss"], histories["plain"]["loss"], 0.05)

    work = f"{len(images)} image(s) × {samples} sample(s) × {steps} steps"
    contenders = {OURS: after_conversion(workload, ours), **torch_contenders(workload, theirs)}
    return Case(work, len(images) * samples * steps, contenders, check)
