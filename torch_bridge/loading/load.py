"""`load` and `load_source`: finding a model by its name or path."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxperturb import Classifier
from jaxperturb.io.files import PathLike
from jaxperturb.io.models import is_saved_model, load_model, with_options
from jaxperturb.model.heads import TaskName
from torch_bridge.loading.hugging_face import from_hugging_face
from torch_bridge.loading.source import NoModuleError, Request, Source
from torch_bridge.loading.state_dicts import load_weights
from torch_bridge.loading.user_models import from_file, from_function
from torch_bridge.loading.zoo import from_timm, from_torchvision

_TIMM_PREFIXES = ("timm/", "timm:", "hf-hub:", "hf_hub:", "local-dir:")
_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
# package.module:name or file.py:name
_PYTHON_NAME = re.compile(r"([\w.]+|.+\.py):[\w.]+")


def _loader_for(name: str) -> Callable[[Request], Source]:
    """Tell from the form of a model's name where it comes from."""
    if name.startswith("torchvision:"):
        return from_torchvision
    if name.startswith(_TIMM_PREFIXES):
        return from_timm
    if Path(name).is_file() or Path(name).suffix.lower() in _FILE_SUFFIXES:
        return from_file
    if _PYTHON_NAME.fullmatch(name):
        return from_function
    if "/" in name or Path(name, "config.json").is_file():
        return from_hugging_face
    return from_timm


def is_published(name: str) -> bool:
    """Whether this names a network of timm, torchvision or Hugging Face, and not the user's own."""
    return _loader_for(name) not in (from_file, from_function)


def _without_none(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def load_source(
    model: PathLike,
    *,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    output: int | str | None = None,
    task: TaskName | None = None,
    tolerance: float | None = None,
    pretrained: bool = True,
    trust_code: bool = False,
) -> Source:
    """Load the PyTorch module that `load` would convert, without converting it.

    Use it to change the module first, or to `compare` the conversion with it.

    Args:
        model: A name or a path, as in `load`. A file from `save_model` holds no module.
        weights: A file with your own state dict. None keeps the model's weights.
        weights_key: The key of the set of weights to take from that file. None chooses one.
        classes: The number of classes of those weights. None keeps the model's own.
        input_shape: (H, W) or (H, W, C). None keeps the model's own.
        mean: The normalisation's mean: one value, or one for each channel. None keeps the model's.
        std: Its standard deviation, likewise.
        class_names: One name for each class. None keeps the model's own.
        output: The index or key of the class scores among several outputs. None finds them.
        task: What the outputs mean, as in `convert`. None works it out.
        tolerance: For a regression, how far from its label an output still counts as right. With
            None, nothing that needs right or wrong answers can run.
        pretrained: Load the published weights, which is the default. False downloads none.
        trust_code: Also open formats that can run code. By default they are refused.

    Returns:
        A Source. Its `module` is in eval mode and takes normalised (N, C, H, W) images. Its other
        fields are the arguments of `convert`, and its `classifier()` makes that call.

    Example:
        >>> import torch_bridge as tb
        >>> source = tb.load_source("torchvision:resnet18", pretrained=False, classes=3)
        >>> source.module.fc
        Linear(in_features=512, out_features=3, bias=True)
        >>> source.input_shape, source.mean
        ((224, 224, 3), [0.485, 0.456, 0.406])
    """
    if input_shape and len(input_shape) not in (2, 3):
        raise ValueError(f"input_shape is (H, W) or (H, W, C), not {input_shape}.")
    uses_published_weights = pretrained and weights is None
    if classes is not None and uses_published_weights:
        raise ValueError(
            "A class count goes with your own weights: the last layer would be random."
        )
    if weights_key is not None and weights is None:
        raise ValueError("weights_key chooses among your own weights, so it goes with weights.")

    name = os.fspath(model)
    request = Request(name, uses_published_weights, classes, tuple(input_shape or ()), trust_code)
    source = _loader_for(name)(request)
    if weights is not None:
        notes = load_weights(source.module, Path(weights), key=weights_key, trust_code=trust_code)
        source = replace(source, notes=notes)
    if classes is not None and classes != len(source.class_names or ()):
        source = replace(source, class_names=None)  # the published names are for other classes
    source.module.eval()
    overrides = _without_none(
        mean=mean, std=std, class_names=class_names, output=output, task=task, tolerance=tolerance
    )
    return replace(source, **overrides)


def load(
    model: PathLike,
    *,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    output: int | str | None = None,
    task: TaskName | None = None,
    tolerance: float | None = None,
    pretrained: bool = True,
    trust_code: bool = False,
) -> Classifier:
    """Load a model and convert it, with its normalisation, preprocessing and class names.

    Args:
        model: One of these:

            - A timm name, such as "resnet18.a1_in1k".
            - "torchvision:resnet50", or "torchvision:resnet50.IMAGENET1K_V1".
            - A Hugging Face "OWNER/NAME", or a folder from `save_pretrained`.
            - "package.module:name" or "file.py:name", which is called without arguments.
            - A `torch.export` file or a pickled module, with `trust_code`.
            - A checkpoint of `jaxperturb train`, or of the Gabor paper's script.
            - A file from `save_model`, which takes only `task` and `tolerance`.
        weights: A file with your own state dict for that network. None keeps the model's weights.
        weights_key: If that file holds several sets of weights, the key of the one to take. None
            takes the raw ones, not averaged ones, and a warning names the others.
        classes: The number of classes of those weights. None keeps the model's own.
        input_shape: (H, W) or (H, W, C). None keeps the model's own, which is (224, 224, 3) for a
            function or a pickled module.
        mean: The normalisation's mean: one value, or one for each channel. None keeps the model's
            own, which is 0 for a function, a `torch.export` file or a pickled module.
        std: Its standard deviation, likewise. Those three have 1.
        class_names: One name for each class. None keeps the model's own, if it has any.
        output: The index or key of the class scores among several outputs. None finds them.
        task: "softmax", "binary", "multilabel" or "regression". None works it out as `convert`
            does, or reads it from a Hugging Face configuration.
        tolerance: For a regression, how far from its label an output still counts as right. With
            None, nothing that needs right or wrong answers can run.
        pretrained: Load the published weights, which is the default. False downloads none, and
            leaves the weights as the network initialises them.
        trust_code: Also open formats that can run code. By default they are refused.

    Returns:
        A Classifier of (N, H, W, C) pixels in [0, 1].

    Example:
        `tb.load("resnet18.a1_in1k")` downloads a published model. This loads a network of your own:

        >>> import pathlib, numpy as np, torch, torch_bridge as tb
        >>> _ = pathlib.Path("net.py").write_text('''
        ... from torch import nn
        ... def build():
        ...     return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
        ... ''')
        >>> torch.save({"1.weight": torch.ones(2, 64), "1.bias": torch.arange(2.0)}, "best.pt")
        >>> model = tb.load("net.py:build", weights="best.pt", input_shape=(8, 8, 1))
        >>> model(np.ones((1, 8, 8, 1))).tolist()
        [[64.0, 65.0]]
    """
    options = _without_none(
        weights=weights,
        weights_key=weights_key,
        classes=classes,
        input_shape=input_shape,
        mean=mean,
        std=std,
        class_names=class_names,
        output=output,
        task=task,
        tolerance=tolerance,
    )
    if not pretrained:
        options["pretrained"] = False
    if Path(model).is_file() and is_saved_model(model):
        return with_options(load_model(model), model, options)
    try:
        source = load_source(model, trust_code=trust_code, **options)
    except NoModuleError as checkpoint:
        return with_options(checkpoint.model, model, options)
    for note in source.notes:
        warnings.warn(note, stacklevel=2)
    return source.classifier()
