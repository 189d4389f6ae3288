"""`convert`: a PyTorch module in, a Classifier out."""

from collections.abc import Sequence

import torch
from torch import nn

from jaxperturb import Classifier, Preprocessing
from jaxperturb.graph import INPUT, Graph
from jaxperturb.graph.structure import prune
from torch_bridge.errors import ConversionError
from torch_bridge.export import export
from torch_bridge.lowering.builder import Builder, Value
from torch_bridge.lowering.layout import concatenate
from torch_bridge.lowering.program import Lowerer
from torch_bridge.modules import Scores

MAX_INPUT_PIXELS = 8192 * 8192


def _logits(b: Builder, scores: object) -> str:
    """The node of (batch, classes) logits behind the module's scores."""
    if not isinstance(scores, Value):
        raise ConversionError("The module's output does not depend on the image.")
    if len(scores.order) > 1:
        raise ConversionError(
            f"The module returns shape {scores.shape} for one image; a classifier returns "
            "(1, classes). Does it lack its head?"
        )
    classes = max(scores.shape, default=1)
    node = b.nodes.get(scores.node)
    while node and node.op in ("reshape", "cast"):
        node = b.nodes.get(str(node.inputs[0]))
    # Every method applies its own softmax, and a second one would flatten the probabilities.
    source = str(node.inputs[0]) if node and node.op in ("softmax", "sigmoid") else scores.node
    logits = Value.of(source, (classes,), (0,))
    if classes == 1:
        # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
        logits = concatenate(b, [torch.zeros(1), logits])
    return b.arrange(logits, (0,))


def convert(
    module: nn.Module,
    input_shape: Sequence[int] = (224, 224, 3),
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    output: int | str | None = None,
) -> Classifier:
    """Convert a PyTorch classifier to pure JAX, as in eval mode and in float32.

    The module is left as it was, and later changes to it do not reach the result.

    Args:
        module: Takes (N, C, H, W) and returns class scores, alone or in a tuple, dict or object.
            A final softmax or sigmoid is dropped. A single score z becomes the logits (0, z).
        input_shape: (height, width, channels) of one image. Any batch size runs afterwards.
        mean, std: The normalisation that `module` expects of its caller, for each channel.
        class_names: One name for each class.
        preprocessing: How `load_images` should fit photographs to `input_shape`.
        output: The index or key of the class scores, if the module returns several candidates.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(module).__name__}.")
    shape = tuple(input_shape)
    if len(shape) != 3 or min(shape) < 1 or shape[0] <= 4 < shape[1] == shape[2]:
        raise ValueError(f"input_shape is (height, width, channels) of one image, not {shape}.")
    if shape[0] * shape[1] > MAX_INPUT_PIXELS:
        raise ValueError(f"A model takes up to {MAX_INPUT_PIXELS:,} pixels, not {shape[:2]}.")
    scores = Scores(module, output)
    program = export(scores, shape)
    with torch.no_grad():
        lowerer = Lowerer(program, shape)
    builder = lowerer.builder
    logits = _logits(builder, lowerer.output)
    nodes, weights = prune(builder.nodes.values(), builder.weights, [logits])
    live = {INPUT, *(node.name for node in nodes)}
    layers = tuple(layer for layer in lowerer.layers(scores.module) if layer.node in live)
    return Classifier(
        Graph(shape, nodes, logits, layers),
        weights,
        input_shape=shape,
        mean=mean,
        std=std,
        class_names=class_names,
        preprocessing=preprocessing,
    )
