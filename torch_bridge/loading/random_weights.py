"""Random weights under which a network's logits really depend on its input.

A freshly built network often has a zero head, zero residual branches or vanishing activations.
Its logits would then agree with almost any conversion, right or wrong.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from jaxperturb.io.images import sample_images
from torch_bridge.conversion.modules import evaluating, pixels_for
from torch_bridge.loading.source import Source
from torch_bridge.reference import Normalized

_IMAGE_COUNT = 4
# Parameters that start as a constant get noise of this std, and gains start from at least this.
_NOISE_STD = 0.05
_LEAST_GAIN = 0.5


def _fit_statistics(norm: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
    """A forward pre-hook that sets a BatchNorm's running statistics from its input.

    They go only a little of the way to each channel's true mean and variance. Full whitening
    makes a deep random network chaotic, and then rounding decides its logits.
    """
    assert norm.running_mean is not None and norm.running_var is not None
    channels = inputs[0].transpose(0, 1).flatten(1)
    norm.running_mean.copy_(0.05 * channels.mean(1))
    if norm.affine:
        norm.bias.add_(0.1)
    mean_square = channels.square().mean(1)
    norm.running_var.copy_(0.1 * mean_square + 0.9 * mean_square.mean())


def _scale_to_unit(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that rescales a linear layer, so that its output has a mean square of 1."""
    scale = output.square().mean().sqrt().clamp(min=1e-12)
    for parameter in layer.parameters(recurse=False):
        parameter.div_(scale)
    return output / scale


def _add_noise_to_constants(module: nn.Module, seed: int) -> None:
    """Randomise parameters that start constant: biases, gains, layer scales and zeroed heads."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        is_constant = parameter.numel() > 0 and parameter.min() == parameter.max()
        if not is_constant:
            continue
        is_gain = parameter.squeeze().ndim <= 1 and not name.endswith(("bias", "token"))
        centre = parameter.clamp(min=_LEAST_GAIN) if is_gain else parameter
        noise = torch.randn(parameter.shape, generator=generator).to(parameter)
        parameter.copy_(centre + _NOISE_STD * noise)


def randomize(source: Source, seed: int = 0) -> None:
    """Fit an untrained module's weights and BatchNorm statistics to photographs, in place."""
    module = source.module
    images = pixels_for(module, sample_images(source.input_shape, _IMAGE_COUNT))
    hooks = []
    with torch.no_grad(), evaluating(module):
        _add_noise_to_constants(module, seed)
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
