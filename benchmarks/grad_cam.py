"""Grad-CAM beside its reference and pytorch-grad-cam, at the same layer."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.case import OURS, Call, Case, Contender, Output, require_close
from benchmarks.tuning import VARIANTS, Tuner
from benchmarks.workload import Workload
from jaxperturb.explain.grad_cam import CamVariant
from torch_bridge import reference
from torch_bridge.conversion.precision import full_float32
from torch_bridge.reference.grad_cam import CamLayer
from torch_bridge.validation.cam_layer import default_cam_layer

# The peer's class for each variant.
PEERS: dict[CamVariant, str] = {
    "grad-cam": "GradCAM",
    "grad-cam++": "GradCAMPlusPlus",
    "hires-cam": "HiResCAM",
    "layer-cam": "LayerCAM",
}


def _find_layer(workload: Workload, module: nn.Module) -> CamLayer:
    """Find our default layer in `module` by the end of its name, since tuning wraps the network."""
    name, call, to_map = default_cam_layer(workload.model)
    paths = [path for path, _ in module.named_modules() if path.endswith(f".{name}")]
    return CamLayer(layer=module.get_submodule(min(paths, key=len)), call=call, to_map=to_map)


def _like_ours(call: Call, pixels: Tensor) -> Call:
    """Our maps come from full float32, so on a card the other side gets no TF32 either."""
    return full_float32()(call) if pixels.is_cuda else call


def reference_contenders(
    workload: Workload, function: Callable[..., Tensor | np.ndarray], images: np.ndarray
) -> dict[str, Contender]:
    """Return contenders for a reference that hooks Grad-CAM's layer.

    There is one for each form of the module but the compiled one, which does not keep hooks.
    """
    pixels = workload.tensor(images)

    def set_up(tune: Tuner) -> Call:
        module = tune(workload.module, pixels[:1])
        where = _find_layer(workload, module)
        return _like_ours(lambda: torch.as_tensor(function(module, pixels, **where)).cpu(), pixels)

    return {name: partial(set_up, tune) for name, tune in VARIANTS.items() if name != "compiled"}


def grad_cam(workload: Workload, count: int, variant: CamVariant = "grad-cam") -> Case:
    """The references are for plain Grad-CAM, so the other variants have only the peer."""
    count = workload.count or count
    images = workload.images(count)
    pixels = workload.tensor(images)

    def ours() -> Output:
        return jp.grad_cam(workload.model, images, variant=variant).saliency

    def set_up_peer() -> Call:
        import pytorch_grad_cam

        module = copy.deepcopy(workload.module).requires_grad_()  # it fails on frozen weights
        where = _find_layer(workload, module)
        peer = getattr(pytorch_grad_cam, PEERS[variant])
        explainer = peer(module, [where["layer"]], reshape_transform=where["to_map"])
        return _like_ours(lambda: explainer(pixels, None), pixels)

    def check(maps: dict[str, Output]) -> None:
        for name, saliency in maps.items():
            require_close(f"{name}'s map", saliency, maps[OURS], 1e-2)

    contenders: dict[str, Contender] = {OURS: lambda: ours, "pytorch-grad-cam": set_up_peer}
    if variant == "grad-cam":
        contenders |= reference_contenders(workload, reference.grad_cam, images)
    return Case(f"{count} image(s)", count, contenders, check)
