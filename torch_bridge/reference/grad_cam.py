"""Grad-CAM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def class_evidence(
    model: Callable[[Tensor], Tensor],
    images: Tensor,
    targets: Tensor | None = None,
    *,
    layer: nn.Module,
    call: int = 0,
    to_map: Callable[[Tensor], Tensor] = lambda activation: activation,
) -> Tensor:
    """(N, 1, h, w) of Σ w·A. `to_map` turns the output of the layer's `call` into (N, C, h, w)."""
    captured: list[Tensor] = []

    def cut(layer: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        # The backward pass stops here, and an in-place ReLU cannot change what is kept.
        captured.append(output.detach().requires_grad_() if len(captured) == call else output)
        return captured[-1].clone()

    with layer.register_forward_hook(cut):
        logits = model(images)
    targets = logits.argmax(1) if targets is None else targets
    (gradient,) = torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), captured[call])
    weights = to_map(gradient).mean((2, 3), keepdim=True)
    return (weights * to_map(captured[call].detach())).sum(1, keepdim=True)


def grad_cam(
    model: Callable[[Tensor], Tensor], images: Tensor, targets: Tensor | None = None, **layer: Any
) -> Tensor:
    """(N, H, W) saliency. The keywords are those of `class_evidence`."""
    evidence = class_evidence(model, images, targets, **layer).relu()
    large = functional.interpolate(evidence, images.shape[2:], mode="bilinear")[:, 0]
    low, high = large.amin((1, 2), keepdim=True), large.amax((1, 2), keepdim=True)
    return ((large - low) / (high - low)).nan_to_num()
