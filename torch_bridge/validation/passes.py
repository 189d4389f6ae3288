"""One forward and backward pass in each framework, recorded in the same layout."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.model.graph import Layer
from jaxperturb.model.layers import public_axes, public_shape
from jaxperturb.model.precision import multiplying_in
from jaxperturb.runtime.compilation import compile_for
from torch_bridge.conversion.modules import pixels_for

# By layer name, what to add to the layer's output. None only records that output.
_Perturbations = dict[str, Array | None]


class Pass(NamedTuple):
    """What a pass computed. Every gradient is that of one fixed, random mixture of the logits.

    Attributes:
        logits: (N, classes).
        input_gradient: (N, H, W, C).
        layer_outputs: By layer name, with feature maps channels-last.
        layer_gradients: The gradient at each of those outputs.
    """

    logits: np.ndarray
    input_gradient: np.ndarray
    layer_outputs: dict[str, np.ndarray]
    layer_gradients: dict[str, np.ndarray]


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the user's network from inside the two wrappers that `pixel_module` adds."""
    return module.get_submodule("module.module")


def _mixture(class_count: int) -> np.ndarray:
    """Return the weights of the mixture of logits that is differentiated."""
    return np.random.default_rng(0).standard_normal(class_count, np.float32)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def torch_pass(module: nn.Module, images: np.ndarray, layers: Sequence[Layer] = ()) -> Pass:
    """Run a `pixel_module` forward and backward, and record its `layers`.

    With `layers`, pass one image: only then do PyTorch's shapes equal those in each Layer.
    """
    layer_by_name = {layer.name: layer for layer in layers}
    calls = Counter[str]()
    outputs: dict[str, np.ndarray] = {}
    gradients: dict[str, np.ndarray] = {}

    def in_our_layout(tensor: Tensor, layer: Layer) -> np.ndarray:
        axes = public_axes(layer, images.shape[1:3])
        other_axes = [axis for axis in range(tensor.ndim) if axis not in axes]
        shape = [layer.shape[axis] for axis in axes]
        return _to_numpy(tensor.permute([*other_axes, *axes])).reshape(1, *shape)

    def record_gradient(layer: Layer, gradient: Tensor) -> None:
        gradients[layer.name] = in_our_layout(gradient, layer)

    def record_output(name: str, submodule: nn.Module, inputs: object, output: object) -> None:
        # A module's second call is the layer "name@1", and so on.
        layer = layer_by_name.get(f"{name}@{calls[name]}" if calls[name] else name)
        calls[name] += 1
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if layer and isinstance(output, Tensor) and output.shape == layer.shape:
            outputs[layer.name] = in_our_layout(output, layer)
            if output.requires_grad:
                output.register_hook(partial(record_gradient, layer))

    pixels = pixels_for(module, images).requires_grad_()
    with ExitStack() as hooks:
        if layers:
            for name, submodule in unwrapped(module).named_modules():
                hooks.enter_context(submodule.register_forward_hook(partial(record_output, name)))
        logits = module(pixels)
    if not logits.requires_grad:
        raise ValueError("The module has no gradient to compare. Does its forward use no_grad?")
    score = (logits * logits.new_tensor(_mixture(logits.shape[-1]))).sum()
    (gradient,) = torch.autograd.grad(score, pixels)
    return Pass(_to_numpy(logits), _to_numpy(gradient.permute(0, 2, 3, 1)), outputs, gradients)


@jax.jit
def _jax_program(
    model: Classifier, images: Array, perturbations: _Perturbations
) -> tuple[Array, Array, dict[str, Array], _Perturbations]:
    """Return the fields of a Pass."""

    def score(
        images: Array, perturbations: _Perturbations
    ) -> tuple[Array, tuple[Array, dict[str, Array]]]:
        key = jax.random.key(0)
        if perturbations:
            logits, outputs = model.probe(images, perturbations, key)
        else:
            logits, outputs = model.apply(images, key), {}
        return (logits * _mixture(logits.shape[-1])[None]).sum(), (logits, outputs)

    with multiplying_in(model.precision):
        gradients, (logits, outputs) = jax.grad(score, (0, 1), has_aux=True)(images, perturbations)
    input_gradient, layer_gradients = gradients
    return logits, input_gradient, outputs, layer_gradients


def jax_pass(
    model: Classifier,
    images: np.ndarray,
    layers: Sequence[Layer] = (),
    *,
    layer_gradients: bool = False,
) -> Pass:
    """Run a Classifier forward and backward, and record its `layers`."""
    perturbations: dict[str, np.ndarray | None] = {layer.name: None for layer in layers}
    if layer_gradients:
        # The gradient at a layer is that of a perturbation of zeros, added to its output.
        for layer in layers:
            shape = len(images), *public_shape(layer, images.shape[1:3])
            perturbations[layer.name] = np.zeros(shape, np.float32)
    program = compile_for(_jax_program, model, images, perturbations, quick=bool(layers))
    return Pass(*jax.device_get(program(model, images, perturbations)))
