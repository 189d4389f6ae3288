"""The network that `jaxperturb train --model` names, fitted to the data and converted."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jaxperturb import Classifier, Preprocessing
from jaxperturb.io.models import is_saved_model, with_options
from jaxperturb.training.settings import NetworkSettings
from torch_bridge.conversion.export import as_conversion_error
from torch_bridge.conversion.modules import ScoresModule, example_input
from torch_bridge.loading.load import is_published, load_source
from torch_bridge.loading.source import NoModuleError, Source


def _output_count(source: Source) -> int:
    scores = ScoresModule(source.module, source.output)
    with as_conversion_error(source.input_shape, "The module fails"), torch.no_grad():
        return scores(example_input(scores, source.input_shape)).numel()


def _replace_head(source: Source, classes: int) -> None:
    """Give the last layer an output for each of `classes`, with new random weights."""
    old_count = _output_count(source)
    if old_count == classes:
        return
    layers = [m for m in source.module.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    # A distilled transformer ends in two heads.
    for layer in takewhile(lambda layer: len(layer.weight) == old_count, reversed(layers)):
        layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.new_empty(classes))
        layer.reset_parameters()
    if _output_count(source) != classes:
        raise ValueError(f"The model's last layer cannot be replaced by one of {classes} classes.")


def load_for_training(
    settings: NetworkSettings,
    input_shape: Sequence[int],
    class_names: Sequence[str] | None,
    classes: int,
    seed: int,
    trust_code: bool,
) -> tuple[Classifier, Sequence[str]]:
    """Load and convert `settings.model`. Returns the model, and notes for the user.

    Random weights come from `seed`. A published network gets a last layer for the data's `classes`.
    """
    name = str(settings.model)
    if Path(name).is_file() and is_saved_model(name):
        raise ValueError(f"{name} holds eval mode only. To train it, name its PyTorch module.")
    options: dict[str, Any] = {
        "weights": settings.weights,
        "mean": settings.mean,
        "std": settings.std,
    }
    options = {key: value for key, value in options.items() if value}
    is_from_a_zoo = is_published(name)
    has_own_weights = settings.weights or not settings.pretrained
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            source = load_source(
                name,
                classes=classes if is_from_a_zoo and has_own_weights else None,
                input_shape=input_shape,
                pretrained=settings.pretrained,
                trust_code=trust_code,
                **options,
            )
        except NoModuleError as checkpoint:
            if checkpoint.model.class_names not in (None, tuple(class_names or ())):
                raise ValueError(f"{name} was trained on other classes than these.") from None
            return with_options(checkpoint.model, name, options), ()
        if is_from_a_zoo:
            _replace_head(source, classes)
    outputs = _output_count(source)
    has_name_for_each = classes == max(outputs, 2)
    # The images of a data set are cropped in the default way, whatever the weights once had.
    source = replace(
        source,
        class_names=class_names if has_name_for_each else None,
        preprocessing=Preprocessing(),
    )
    return source.classifier(), source.notes
