"""What a careful PyTorch user does for speed. The fastest of these is the "tuned" baseline."""

import copy
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

# Makes a faster form of a module, given an example of its input.
Tuner = Callable[[nn.Module, Tensor], nn.Module]


def _foldable_pairs(module: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Run the module, and find each BatchNorm whose input is the output of a convolution."""
    conv_outputs: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def record(
        layer: nn.Conv2d | nn.BatchNorm2d, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        if isinstance(layer, nn.Conv2d):
            conv_outputs.append((layer, output))
        else:
            pairs.extend((conv, layer) for conv, tensor in conv_outputs if tensor is inputs[0])

    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    module(example)
    for hook in hooks:
        hook.remove()
    return pairs


def folded(module: nn.Module, example: Tensor) -> nn.Module:
    """Return a copy with each BatchNorm folded into the convolution that feeds it."""
    module = copy.deepcopy(module)
    names = {layer: name for name, layer in module.named_modules()}
    for conv, norm in _foldable_pairs(module, example):
        assert norm.running_mean is not None and norm.running_var is not None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm keeps the activation inside its norm layers.
        module.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    return module.requires_grad_(False)


class _ChannelsLast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.contiguous(memory_format=torch.channels_last))


def _channels_last(module: nn.Module, example: Tensor) -> nn.Module:
    return _ChannelsLast(folded(module, example))


def _compiled(module: nn.Module, example: Tensor) -> nn.Module:
    mode = "reduce-overhead" if example.is_cuda else None  # CUDA graphs
    compiled = torch.compile(_channels_last(module, example), mode=mode, dynamic=False)
    return cast(nn.Module, compiled)


VARIANTS: dict[str, Tuner] = {
    "plain": lambda module, example: module,
    "folded": folded,
    "channels-last": _channels_last,
    "compiled": _compiled,
}
