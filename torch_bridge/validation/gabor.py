"""Checking the Gabor layer, as the default device runs it, against its PyTorch reference."""

from collections.abc import Iterator

import jax
import numpy as np
import torch
from jax import Array

from jaxperturb.ops import gabor
from jaxperturb.ops.windows import Window
from torch_bridge import reference
from torch_bridge.report import Check, largest_error
from torch_bridge.validation.parity import METHOD_TOLERANCE, TOLERANCE

# The parameters of the filters, in the order that `gabor_filters` takes them.
_FILTER_PARAMETERS = ("Lambdas", "psis", "sigmas", "gammas_y", "alphas")
_SIZE = 5
_STRIDE = 2
_PADDING = 1
_EXTRA_KERNELS = 1


@jax.jit
def _gradients_and_output(arrays: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    """Run our layer on the reference's parameters and "input", all in PyTorch's layout."""
    padding = _PADDING, _PADDING
    window = Window((_SIZE, _SIZE), (_STRIDE, _STRIDE), (padding, padding))

    def sum_of_squares(arrays: dict[str, Array]) -> tuple[Array, Array]:
        parameters = [arrays[name] for name in _FILTER_PARAMETERS]
        bank = gabor.gabor_filters(*parameters, size=_SIZE, extra_kernels=_EXTRA_KERNELS)
        images = arrays["input"].transpose(0, 2, 3, 1)
        mixing = arrays["conv1x1.weight"][:, :, 0, 0].T
        output = gabor.layer(images, bank, mixing, arrays["bias"], window)
        return (output**2).sum(), output.transpose(0, 3, 1, 2)

    return jax.grad(sum_of_squares, has_aux=True)(arrays)


def gabor_checks() -> Iterator[Check]:
    """Check a small random layer's output, and the gradients of its input and its parameters."""
    with torch.random.fork_rng(devices=[]):  # leaves the user's random state as it is
        torch.default_generator.manual_seed(0)
        module = reference.GaborLayer(
            3, 4, _SIZE, _STRIDE, _PADDING, families=2, extra_kernels=_EXTRA_KERNELS, bias1=True
        )
        images = torch.randn(2, 3, 11, 13, requires_grad=True)
    expected = module(images)
    expected.square().sum().backward()

    tensors = dict(module.named_parameters(), input=images)
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    gradients, output = _gradients_and_output(arrays)
    yield Check("gabor layer output", largest_error(output, expected.detach().numpy()), TOLERANCE)
    errors = [
        largest_error(gradients[name], np.asarray(tensor.grad)) for name, tensor in tensors.items()
    ]
    yield Check("gabor layer gradients", float(np.max(errors)), METHOD_TOLERANCE)
