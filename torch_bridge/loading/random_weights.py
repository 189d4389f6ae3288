"""Random weights under which a network's logits really depend on its input.

A freshly built network often has a zero head, zero residual branches or vanishing activations.
Its logits would then agree with almost any conversion, right or wrong.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from jaxperturb.io.images import sample_images
from torch_bridge.conversion.modules import evaluating, pixels_for
from torch_bridge.loading.zoo import Source
from torch_bridge.reference import Normalized


def _fit_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    channels = inputs[0].transpose(0, 1).flatten(1)
    # Real whitening makes a deep random network chaotic, and then rounding decides its logits.
    norm.running_mean.copy_(0.05 * channels.mean(1))
    if norm.affine:
        norm.bias += 0.1
    power = channels.square().mean(1)
    norm.running_var.copy_(0.1 * power + 0.9 * power.mean())


def _scale_to_unit(layer: Any, inputs: Any, output: Tensor) -> Tensor:
    scale = output.square().mean().sqrt().clamp(min=1e-12)
    for parameter in layer.parameters(recurse=False):
        parameter /= scale
    return output / scale


def randomize(source: Source, seed: int = 0) -> None:
    """Fit an untrained module's weights and BatchNorm statistics to photographs, in place."""
    module, pixels = source.module, sample_images(source.input_shape, 4)
    images = pixels_for(module, pixels)
    generator = torch.Generator().manual_seed(seed)

    def normal(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    hooks = []
    with torch.no_grad(), evaluating(module):
        for name, parameter in module.named_parameters():
            if not parameter.numel() or parameter.min() != parameter.max():
                continue
            # Constant at first: a bias, a norm's gain, a layer scale or a zeroed head.
            gain = parameter.squeeze().ndim <= 1 and not name.endswith(("bias", "token"))
            level = parameter.clamp(min=0.5) if gain else parameter
            parameter.copy_(level + 0.05 * normal(parameter))
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.track_running_stats:
                hooks.append(layer.register_forward_pre_hook(_fit_statistics))
            elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
                hooks.append(layer.register_forward_hook(_scale_to_unit))
        try:
            Normalized(module, source.mean, source.std)(images)
        finally:
            for hook in hooks:
                hook.remove()
