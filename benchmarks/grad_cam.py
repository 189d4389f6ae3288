"""Grad-CAM beside its reference and pytorch-grad-cam, at the same layer."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from torch_bridge import reference
from torch_bridge.validation.cam_layer import default_cam_layer


def _layer_options(workload: Workload, module: Any) -> dict[str, Any]:
    """Tuning wraps the network, so the layer is found by the end of its name."""
    name, call, to_map = default_cam_layer(workload.model)
    paths = [path for path, _ in module.named_modules() if path.endswith(f".{name}")]
    return {"layer": module.get_submodule(min(paths, key=len)), "call": call, "to_map": to_map}


def reference_contenders(workload: Workload, function: Callable, images: Any) -> dict[str, Any]:
    """A reference that hooks Grad-CAM's layer, on each form of the module that keeps hooks."""
    pixels = workload.tensor(images)

    def build(tune: Callable) -> Callable[[], Any]:
        module = tune(workload.module, pixels[:1])
        options = _layer_options(workload, module)
        return lambda: torch.as_tensor(function(module, pixels, **options)).cpu()

    return {name: partial(build, tune) for name, tune in VARIANTS.items() if name != "compiled"}


def grad_cam(workload: Workload, count: int) -> Case:
    images = workload.images(count)
    pixels = workload.tensor(images)

    def build_peer() -> Callable[[], Any]:
        from pytorch_grad_cam import GradCAM

        module = copy.deepcopy(workload.module).requires_grad_()  # it fails on frozen weights
        options = _layer_options(workload, module)
        explainer = GradCAM(module, [options["layer"]], reshape_transform=options["to_map"])
        return lambda: explainer(pixels, None)

    def check(maps: dict[str, Any]) -> None:
        for label, saliency in maps.items():
            require_close(f"{label}'s map", saliency, maps[OURS], 1e-2)

    contenders = {
        OURS: lambda: lambda: jp.grad_cam(workload.model, images).saliency,
        **reference_contenders(workload, reference.grad_cam, images),
        "pytorch-grad-cam": build_peer,
    }
    return Case(f"{count} image(s)", count, contenders, check)
