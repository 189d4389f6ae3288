"""Grad-CAM (Selvaraju et al., 2017)."""

from collections.abc import Callable
from typing import NotRequired, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_bridge.reference.common import Model


class CamLayer(TypedDict):
    """The keywords that say where Grad-CAM reads the network.

    Attributes:
        layer: The module whose output is read.
        call: Which of its calls, if the network runs it several times. By default the first, 0.
        to_map: Turns its output into (N, C, h, w), if it is not that already.
    """

    layer: nn.Module
    call: NotRequired[int]
    to_map: NotRequired[Callable[[Tensor], Tensor]]


def class_evidence(
    model: Model,
    images: Tensor,
    targets: Tensor | None = None,
    *,
    layer: nn.Module,
    call: int = 0,
    to_map: Callable[[Tensor], Tensor] = lambda activation: activation,
) -> Tensor:
    """Return Grad-CAM before its ReLU: the (N, 1, h, w) sum of weights times activations.

    Without `targets`, the predicted classes are explained. The keywords are those of `CamLayer`.
    """
    outputs: list[Tensor] = []

    def capture(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if len(outputs) == call:
            output = output.detach().requires_grad_()  # the backward pass stops here
        outputs.append(output)
        return output.clone()  # so that an in-place ReLU cannot change what is kept

    with layer.register_forward_hook(capture):
        logits = model(images)
    if targets is None:
        targets = logits.argmax(1)
    (gradient,) = torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), outputs[call])
    weights = to_map(gradient).mean((2, 3), keepdim=True)
    return (weights * to_map(outputs[call].detach())).sum(1, keepdim=True)


def grad_cam(
    model: Model, images: Tensor, targets: Tensor | None = None, **where: Unpack[CamLayer]
) -> Tensor:
    """Return (N, H, W) saliency maps, each scaled to [0, 1]."""
    evidence = class_evidence(model, images, targets, **where).relu()
    maps = functional.interpolate(evidence, images.shape[2:], mode="bilinear")[:, 0]
    low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
    return ((maps - low) / (high - low)).nan_to_num()
