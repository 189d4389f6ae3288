"""Grad-CAM beside its reference and pytorch-grad-cam, at the same layer."""

import copy
from collections.abc import Callable
from typing import Any

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from torch_bridge import reference
from torch_bridge.validation.explanations import default_cam_layer


def grad_cam(workload: Workload, count: int) -> Case:
    images = workload.images(count)
    pixels = workload.tensor(images)
    name, call, to_map = default_cam_layer(workload.model)

    def layer_of(module: Any) -> Any:
        """Tuning wraps the network, so the layer is found by the end of its name."""
        return min(
            (
                (len(path), layer)
                for path, layer in module.named_modules()
                if path.endswith(f".{name}")
            ),
            key=lambda found: found[0],
        )[1]

    def build_reference(variant: str) -> Callable[[], Callable[[], Any]]:
        def build() -> Callable[[], Any]:
            module = VARIANTS[variant](workload.module, pixels[:1])
            options: dict[str, Any] = {"layer": layer_of(module), "call": call, "to_map": to_map}
            return lambda: reference.grad_cam(module, pixels, **options).cpu()

        return build

    def build_peer() -> Callable[[], Any]:
        from pytorch_grad_cam import GradCAM

        module = copy.deepcopy(workload.module).requires_grad_()  # it fails on frozen weights
        explainer = GradCAM(module, [layer_of(module)], reshape_transform=to_map)
        return lambda: explainer(pixels, None)

    def check(maps: dict[str, Any]) -> None:
        for label, saliency in maps.items():
            require_close(f"{label}'s map", saliency, maps[OURS], 1e-2)

    contenders = {
        OURS: lambda: lambda: jp.grad_cam(workload.model, images).saliency,
        **{variant: build_reference(variant) for variant in VARIANTS if variant != "compiled"},
        "pytorch-grad-cam": build_peer,
    }
    return Case(f"{count} image(s)", count, contenders, check)
