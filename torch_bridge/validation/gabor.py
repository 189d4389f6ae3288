"""The Gabor layer, in the form for the default device, beside its PyTorch reference."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from jaxperturb.ops import gabor
from jaxperturb.ops.windows import Window
from torch_bridge import reference
from torch_bridge.report import Check, largest_error
from torch_bridge.validation.parity import TOLERANCE

_BANK = ("Lambdas", "psis", "sigmas", "gammas_y", "alphas")


@jax.jit
def _passes(arrays: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    def energy(arrays: dict[str, Any]) -> tuple[Any, Any]:
        bank = gabor.gabor_filters(*(arrays[name] for name in _BANK), size=5, extra_kernels=1)
        x, mixing = arrays["input"].transpose(0, 2, 3, 1), arrays["conv1x1.weight"][:, :, 0, 0].T
        y = gabor.layer(x, bank, mixing, arrays["bias"], Window((5, 5), (2, 2), ((1, 1), (1, 1))))
        return (y**2).sum(), y.transpose(0, 3, 1, 2)

    return jax.grad(energy, has_aux=True)(arrays)


def gabor_checks() -> Iterator[Check]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = reference.GaborLayer(3, 4, 5, 2, 1, families=2, extra_kernels=1, bias1=True)
        tensors = dict(
            module.named_parameters(), input=torch.randn(2, 3, 11, 13, requires_grad=True)
        )
    output = module(tensors["input"])
    output.square().sum().backward()
    gradients, y = _passes({name: tensor.detach().numpy() for name, tensor in tensors.items()})
    yield Check("gabor layer output", largest_error(y, output.detach().numpy()), TOLERANCE)
    errors = [largest_error(gradients[name], np.asarray(t.grad)) for name, t in tensors.items()]
    yield Check("gabor layer gradients", float(np.max(errors)), 10 * TOLERANCE)
