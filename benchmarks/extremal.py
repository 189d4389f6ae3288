"""Extremal perturbations beside TorchRay, for the same steps at its default settings."""

from collections.abc import Callable
from typing import Any

import numpy as np

import jaxperturb as jp
from benchmarks.case import OURS, Case
from benchmarks.workload import Workload


def extremal(workload: Workload, count: int, areas: list[float], steps: int) -> Case:
    images = workload.images(workload.count or count)
    pixels = workload.tensor(images)
    targets = workload.module(pixels).argmax(1).tolist()

    def ours() -> Any:
        options: dict[str, Any] = {"preset": "published", "area": areas, "steps": steps}
        return jp.extremal_perturbation(workload.model, images, targets, **options).mask

    def build_peer() -> Callable[[], Any]:
        from torchray.attribution.extremal_perturbation import extremal_perturbation

        def masks(image: Any, target: int) -> Any:
            found = extremal_perturbation(
                workload.module, image[None], target, areas, max_iter=steps
            )
            return found[0][:, 0].cpu()

        return lambda: np.stack(list(map(masks, pixels, targets)))  # it takes one image at a time

    def check(masks: dict[str, Any]) -> dict[str, Any]:
        found = np.asarray(masks[OURS]).ravel()
        agreement = {name: np.corrcoef(found, np.ravel(m))[0, 1] for name, m in masks.items()}
        if not min(agreement.values()) > 0.9:
            raise AssertionError(f"The masks correlate by only {agreement}; not timing it.")
        return {name: f"correlation {value:.3f}" for name, value in agreement.items()}

    work = f"{len(images)} image(s) × {len(areas)} area(s) × {steps} steps"
    contenders = {OURS: lambda: ours, "torchray": build_peer}
    return Case(work, len(images) * len(areas) * steps, contenders, check)
