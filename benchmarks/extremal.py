"""Extremal perturbations beside TorchRay, for the same steps at its default settings."""

import numpy as np
from torch import Tensor

import jaxperturb as jp
from benchmarks.case import OURS, Call, Case, Output
from benchmarks.workload import Workload

LEAST_CORRELATION = 0.9


def extremal(workload: Workload, count: int, areas: list[float], steps: int) -> Case:
    images = workload.images(workload.count or count)
    pixels = workload.tensor(images)
    targets = workload.module(pixels).argmax(1).tolist()

    def ours() -> Output:
        return jp.extremal_perturbation(
            workload.model, images, targets, preset="published", area=areas, steps=steps
        ).mask

    def set_up_torchray() -> Call:
        from torchray.attribution.extremal_perturbation import extremal_perturbation

        def explain(image: Tensor, target: int) -> Tensor:
            masks, _ = extremal_perturbation(
                workload.module, image[None], target, areas, max_iter=steps
            )
            return masks[:, 0].cpu()

        return lambda: np.stack(list(map(explain, pixels, targets)))  # it takes one image at a time

    def check(outputs: dict[str, Output]) -> dict[str, str]:
        our_masks = np.asarray(outputs[OURS]).ravel()
        correlations = {
            name: np.corrcoef(our_masks, np.ravel(masks))[0, 1] for name, masks in outputs.items()
        }
        if not min(correlations.values()) > LEAST_CORRELATION:
            raise AssertionError(f"The masks correlate by only {correlations}; not timing it.")
        return {name: f"correlation {value:.3f}" for name, value in correlations.items()}

    work = f"{len(images)} image(s) × {len(areas)} area(s) × {steps} steps"
    contenders = {OURS: lambda: ours, "torchray": set_up_torchray}
    return Case(work, len(images) * len(areas) * steps, contenders, check)
