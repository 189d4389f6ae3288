"""`convert`: a PyTorch module in, a Classifier out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, Preprocessing
from jaxperturb.io.images import sample_images
from jaxperturb.model.classifier import per_channel
from jaxperturb.model.graph import INPUT, Graph
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.heads import TaskName, make_head
from torch_bridge.conversion.export import export, naming_failures
from torch_bridge.conversion.lowering.builder import Builder, Value
from torch_bridge.conversion.lowering.program import Lowerer
from torch_bridge.conversion.modules import Scores, pixels_for
from torch_bridge.conversion.self_check import SelfCheck
from torch_bridge.errors import ConversionError

MAX_INPUT_PIXELS = 8192 * 8192


def _logits(b: Builder, scores: object, task: TaskName | None) -> tuple[str, TaskName | None]:
    """The node of (batch, outputs) logits behind the module's scores, and the task they are for."""
    if not isinstance(scores, Value):
        raise ConversionError("The module's output does not depend on the image.")
    if len(scores.order) > 1:
        raise ConversionError(
            f"The module returns shape {scores.shape} for one image; a classifier returns "
            "(1, classes). Does it lack its head?"
        )
    outputs = max(scores.shape, default=1)
    node = b.nodes.get(scores.node)
    while node and node.op in ("reshape", "cast"):
        node = b.nodes.get(str(node.inputs[0]))
    source = scores.node
    # The head applies these itself, and twice would flatten the probabilities.
    if node and node.op in ("softmax", "sigmoid") and task != "regression":
        if node.op == "softmax" and task == "multilabel":
            raise ConversionError(
                "The module ends in a softmax, so its labels are not independent."
            )
        source = str(node.inputs[0])
        if node.op == "sigmoid" and outputs > 1:
            task = task or "multilabel"
    return b.arrange(Value.of(source, (outputs,), (0,)), (0,)), task


def _lowered(program: Any, shape: tuple[int, ...]) -> Lowerer:
    with torch.no_grad():
        return Lowerer(program, shape)


def _checked_lowering(scores: Scores, shape: tuple[int, ...], mean: Any, std: Any) -> Lowerer:
    """The first trace that is the same function as the module, with the same gradient."""
    images = (sample_images(shape, 2) - np.float32(mean)) / np.float32(std)
    with naming_failures(shape, "The module fails"), torch.inference_mode(False):
        check = SelfCheck(scores, pixels_for(scores, images))
    # Most modules need only the plain trace. It also serves a Function whose `backward` cannot be
    # traced, if that is just its true derivative.
    ways = [check.functions, None] if check.functions else [None, []]
    errors = []
    for functions in ways:
        try:
            program = export(scores, shape, check.answers, functions)
            lowerer = _lowered(program, shape)
        except ConversionError as error:
            errors.append(error)
            if not functions:
                break
            continue
        try:
            check.verify(program)
            return lowerer
        except ConversionError as error:
            errors.append(error)
    if not check.functions:
        raise errors[0]
    names = ", ".join(function.__qualname__ for function in check.functions)
    raise type(errors[0])(f"{errors[0]} The module has its own autograd Function: {names}.")


def _to_graph(
    lowerer: Lowerer, module: nn.Module, shape: tuple[int, ...], task: TaskName | None
) -> tuple[Graph, dict[str, Any], TaskName | None]:
    builder = lowerer.builder
    logits, task = _logits(builder, lowerer.output, task)
    nodes, weights = prune(builder.nodes.values(), builder.weights, [logits])
    live = {INPUT, *(node.name for node in nodes)}
    layers = tuple(layer for layer in lowerer.layers(module) if layer.node in live)
    buffers = tuple(name for name in builder.buffers if name in weights)
    return Graph(shape, nodes, logits, layers, buffers), weights, task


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

    The trace is checked against the module on two images, forward and backward, and a departure
    raises a `ConversionError` that names its place. The module is left as it was, and later
    changes to it do not reach the result.

    Args:
        module: Takes (N, C, H, W) and returns class scores, alone or in a tuple, dict or object.
            A final softmax or sigmoid is dropped, except from a regression.
        input_shape: (height, width, channels) of one image. Any batch size runs afterwards.
        mean, std: The normalisation that `module` expects of its caller, for each channel.
        class_names: One name for each class.
        preprocessing: How `load_images` should fit photographs to `input_shape`.
        output: The index or key of the class scores, if the module returns several candidates.
        task: "softmax", "binary", "multilabel" or "regression". By default a single score z is
            binary, with the logits (0, z). Several are labels after a sigmoid, and else classes.
        tolerance: For a regression, how far from its label an output still counts as right.

    Returns:
        A Classifier of (N, H, W, C) pixels in [0, 1].

    Example:
        >>> import torch, torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
        >>> tb.convert(module, (8, 8, 1), task="multilabel").class_count()
        5
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(module).__name__}.")
    shape = tuple(input_shape)
    if len(shape) != 3 or min(shape) < 1 or shape[0] <= 4 < shape[1] == shape[2]:
        raise ValueError(f"input_shape is (height, width, channels) of one image, not {shape}.")
    if shape[0] * shape[1] > MAX_INPUT_PIXELS:
        raise ValueError(f"A model takes up to {MAX_INPUT_PIXELS:,} pixels, not {shape[:2]}.")
    make_head(task, tolerance)  # a mistake in these should not wait for the trace
    mean, std = per_channel("mean", mean, shape), per_channel("std", std, shape)
    scores = Scores(module, output)
    if getattr(scores.module, "num_classes", None) == 0 and task != "regression":
        raise ConversionError(
            "The module is a backbone without a head (num_classes is 0), so its outputs are "
            'features and not classes. Add your head, or pass task="regression" to perturb them.'
        )
    lowerer = _checked_lowering(scores, shape, mean, std)
    graph, weights, task = _to_graph(lowerer, scores.module, shape, task)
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
