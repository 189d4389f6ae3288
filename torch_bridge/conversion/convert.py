"""`convert`: a PyTorch module in, a Classifier out."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from jaxperturb import Classifier, Preprocessing
from jaxperturb.io.images import sample_images
from jaxperturb.model.classifier import per_channel
from jaxperturb.model.heads import TaskName, make_head
from torch_bridge.conversion.export import as_conversion_error, export
from torch_bridge.conversion.graphs import build_graph, find_logits
from torch_bridge.conversion.lowering.builder import Shape
from torch_bridge.conversion.lowering.program import Lowerer
from torch_bridge.conversion.modules import ScoresModule, pixels_for
from torch_bridge.conversion.origin import module_origin
from torch_bridge.conversion.self_check import SelfCheck
from torch_bridge.errors import ConversionError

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
    The module is left as it was, and later changes to its weights do not reach the result. The
    result keeps a reference to it, since `jaxperturb.train` traces it again in train mode.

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
    logits, task = find_logits(lowerer.builder, lowerer.output, task)
    graph, weights = build_graph(lowerer, scores.module, shape, logits)
    model = Classifier(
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
    return model.with_origin(module_origin(module, scores, lowerer.builder.entries, weights))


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
