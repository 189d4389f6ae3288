"""`convert`: a PyTorch module in, a Classifier out."""

from collections.abc import Sequence
from contextlib import suppress

import jax
import numpy as np
import torch
from jax import Array
from torch import nn
from torch.export import ExportedProgram

from jaxperturb import Classifier, Preprocessing
from jaxperturb.io.images import sample_images
from jaxperturb.model.classifier import per_channel
from jaxperturb.model.graph import INPUT, Graph
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.heads import TaskName, make_head
from jaxperturb.ops.backend import default_device
from torch_bridge.conversion.export import as_conversion_error, export
from torch_bridge.conversion.lowering.builder import Builder, Shape, Value
from torch_bridge.conversion.lowering.program import Lowerer
from torch_bridge.conversion.modules import ScoresModule, pixels_for
from torch_bridge.conversion.self_check import SelfCheck
from torch_bridge.errors import ConversionError
from torch_bridge.tensors import card_of

MAX_INPUT_PIXELS = 8192 * 8192


def convert(
    module: nn.Module,
    input_shape: Sequence[int] = (224, 224, 3),
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    output: int | str | None = None,
    task: TaskName | None = None,
    tolerance: float | None = None,
) -> Classifier:
    """Convert a PyTorch classifier to pure JAX, as in eval mode and in float32.

    The module is traced, and the trace is checked against it on two images, forward and backward.
    The module is left as it was, and later changes to it do not reach the result.

    Args:
        module: Takes (N, C, H, W) and returns class scores, alone or in a tuple, dict or object.
            A final softmax or sigmoid is dropped, except from a regression.
        input_shape: The (height, width, channels) of one image; by default (224, 224, 3). The
            result takes any number of such images.
        mean: `module` expects (pixels - mean) / std. One number, or one for each channel; by
            default 0. The result does this normalisation itself, and takes plain pixels.
        std: One number, or one for each channel; by default 1.
        class_names: One name for each class. With None, the default, classes have only indices.
        preprocessing: How `load_images` fits photographs to `input_shape`. None, the default,
            resizes the shorter side and crops the centre.
        output: The index or key of the class scores, if the module returns several tensors. None,
            the default, takes the one called "logits", or else the only matrix.
        task: "softmax", "binary", "multilabel" or "regression". With None, the default, a single
            score z is binary, with the logits (0, z). Several scores are multi-label if the module
            ends in a sigmoid, and otherwise softmax classes.
        tolerance: For a regression, how far from its label an output still counts as right. With
            None, the default, a regression can be explained but not attacked.

    Returns:
        A Classifier of (N, H, W, C) pixels in [0, 1].

    Raises:
        ConversionError: If the module cannot be traced, calls an operator that has no translation,
            or differs from its trace. The message names the submodule.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
        >>> model = tb.convert(module, input_shape=(8, 8, 1), mean=0.5, std=0.25)
        >>> model(np.zeros((2, 8, 8, 1))).shape
        (2, 5)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(module).__name__}.")
    shape = _check_input_shape(input_shape)
    make_head(task, tolerance)  # This reports a mistake in either before the slow trace.
    mean = per_channel("mean", mean, shape)
    std = per_channel("std", std, shape)
    scores = ScoresModule(module, output)
    if getattr(scores.module, "num_classes", None) == 0 and task != "regression":
        raise ConversionError(
            "The module is a backbone without a head (num_classes is 0), so its outputs are "
            'features and not classes. Add your head, or pass `task="regression"` to perturb them.'
        )
    lowerer = _trace_and_lower(scores, shape, mean, std)
    logits, task = _find_logits(lowerer.builder, lowerer.output, task)
    graph, weights = _build_graph(lowerer, scores.module, shape, logits)
    return Classifier(
        graph,
        weights,
        input_shape=shape,
        mean=mean,
        std=std,
        class_names=class_names,
        preprocessing=preprocessing,
        task=task,
        tolerance=tolerance,
    )


def _check_input_shape(input_shape: Sequence[int]) -> Shape:
    shape = tuple(input_shape)
    looks_channels_first = len(shape) == 3 and shape[0] <= 4 < shape[1] and shape[1] == shape[2]
    if len(shape) != 3 or min(shape) < 1 or looks_channels_first:
        raise ValueError(f"input_shape is (height, width, channels) of one image, not {shape}.")
    if shape[0] * shape[1] > MAX_INPUT_PIXELS:
        raise ValueError(f"A model takes up to {MAX_INPUT_PIXELS:,} pixels, not {shape[:2]}.")
    return shape


def _trace_and_lower(
    scores: ScoresModule, shape: Shape, mean: Sequence[float], std: Sequence[float]
) -> Lowerer:
    """Lower a trace that has the module's scores and the module's gradient.

    A plain trace ignores `no_grad`, and the `backward` of autograd Functions. A second kind keeps
    both. The likelier kind is tried first. If both fail, the first one's error is raised.
    """
    images = (sample_images(shape, 2) - np.array(mean, np.float32)) / np.array(std, np.float32)
    with as_conversion_error(shape, "The module fails"), torch.inference_mode(False):
        check = SelfCheck(scores, pixels_for(scores, images))
    functions = check.autograd_functions

    def trace(*, keep_gradient: bool) -> tuple[ExportedProgram, Lowerer]:
        program = export(scores, shape, check.constant_reads, functions if keep_gradient else None)
        with torch.no_grad():
            return program, Lowerer(program, shape)

    def verified(program: ExportedProgram, lowerer: Lowerer) -> Lowerer:
        check.verify(program)
        return lowerer

    if functions:
        try:
            return verified(*trace(keep_gradient=True))
        except ConversionError as error:
            first_error = error
        # The plain trace serves a `backward` that cannot be traced, if it is the true derivative.
        with suppress(ConversionError):
            return verified(*trace(keep_gradient=False))
        names = ", ".join(function.__qualname__ for function in functions)
        raise type(first_error)(f"{first_error} The module has its own autograd Function: {names}.")

    plain_trace = trace(keep_gradient=False)
    try:
        return verified(*plain_trace)
    except ConversionError as error:
        first_error = error
    # The gradients may differ because a part of the module runs under `no_grad`.
    with suppress(ConversionError):
        return verified(*trace(keep_gradient=True))
    raise first_error


def _find_logits(b: Builder, scores: object, task: TaskName | None) -> tuple[str, TaskName | None]:
    """Return the node of the (batch, outputs) logits behind the module's scores, and their task."""
    if not isinstance(scores, Value):
        raise ConversionError("The module's output does not depend on the image.")
    if len(scores.order) > 1:
        raise ConversionError(
            f"The module returns shape {scores.shape} for one image; a classifier returns "
            "(1, classes). Does it lack its head?"
        )
    output_count = max(scores.shape, default=1)
    last = b.nodes.get(scores.node)
    while last and last.op in ("reshape", "cast"):
        last = b.nodes.get(str(last.inputs[0]))
    logits = scores.node
    # The head applies a softmax or sigmoid itself, and a second would flatten the probabilities.
    if last and last.op in ("softmax", "sigmoid") and task != "regression":
        if last.op == "softmax" and task == "multilabel":
            raise ConversionError(
                "The module ends in a softmax, so its labels are not independent."
            )
        logits = str(last.inputs[0])
        if last.op == "sigmoid" and output_count > 1 and task is None:
            task = "multilabel"
    return b.arrange(Value.of(logits, (output_count,), (0,)), (0,)), task


def _build_graph(
    lowerer: Lowerer, module: nn.Module, shape: Shape, logits: str
) -> tuple[Graph, dict[str, Array]]:
    """Return the graph and its weights, without whatever the node `logits` does not depend on."""
    builder = lowerer.builder
    nodes, weights = prune(builder.nodes.values(), builder.weights, [logits])
    kept = {INPUT, *(node.name for node in nodes)}
    layers = tuple(layer for layer in lowerer.layers(module) if layer.node in kept)
    buffers = tuple(name for name in builder.buffers if name in weights)
    return Graph(shape, nodes, logits, layers, buffers), _on_one_device(weights, module)


def _on_one_device(weights: dict[str, Array], module: nn.Module) -> dict[str, Array]:
    """Bring the constants that tracing made to the module's card, unless the user chose another."""
    cards = filter(None, map(card_of, (*module.parameters(), *module.buffers())))
    card = next(cards, None)
    if card is None:
        return weights
    return jax.device_put(weights, default_device() if jax.default_device.value else card)
