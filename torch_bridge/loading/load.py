"""`load`: a model by name or path, converted."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxperturb import Classifier
from jaxperturb.io.files import PathLike
from jaxperturb.io.models import is_saved_model, load_with_options
from jaxperturb.model.heads import TaskName
from torch_bridge.loading import own_models, zoo
from torch_bridge.loading.checkpoints import load_weights
from torch_bridge.loading.zoo import Request, Source

_FILE_SUFFIXES = (".pt2", ".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


def _finder(name: str) -> Callable[[Request], Source]:
    if name.startswith("torchvision:"):
        return zoo.from_torchvision
    if name.startswith(("timm/", "timm:", "hf-hub:", "hf_hub:", "local-dir:")):
        return zoo.from_timm
    if Path(name).is_file() or Path(name).suffix.lower() in _FILE_SUFFIXES:
        return own_models.from_file
    if re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", name):
        return own_models.from_function
    return (
        zoo.from_hugging_face
        if "/" in name or Path(name, "config.json").is_file()
        else zoo.from_timm
    )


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
    """The PyTorch module that `load` would convert, in eval mode, with what it expects."""
    name = os.fspath(model)
    if len(input_shape or (1, 1)) not in (2, 3):
        raise ValueError(f"input_shape is (H, W) or (H, W, C), not {input_shape}.")
    if classes is not None and weights is None and pretrained:
        raise ValueError(
            "A class count goes with your own weights: the last layer would be random."
        )
    if weights_key is not None and weights is None:
        raise ValueError("weights_key chooses among your own weights, so it goes with weights.")
    request = Request(
        name, pretrained and weights is None, classes, tuple(input_shape or ()), trust_code
    )
    source = _finder(name)(request)
    if weights is not None:
        notes = load_weights(source.module, Path(weights), key=weights_key, trust_code=trust_code)
        source = replace(source, notes=notes)
    if classes not in (None, len(source.class_names or ())):
        source = replace(source, class_names=None)
    source.module.eval()
    given: dict[str, Any] = {"mean": mean, "std": std, "class_names": class_names}
    given |= {"output": output, "task": task, "tolerance": tolerance}
    return replace(source, **{key: value for key, value in given.items() if value is not None})


def load(model: PathLike, *, trust_code: bool = False, **options: Any) -> Classifier:
    """Load a model and convert it, with its normalisation, preprocessing and class names.

    Args:
        model: One of these.
            A timm name, such as "resnet18.a1_in1k".
            "torchvision:resnet50", or "torchvision:resnet50.IMAGENET1K_V1".
            A Hugging Face "OWNER/NAME", or a folder from `save_pretrained`.
            "package.module:name" or "file.py:name", which is called without arguments.
            A `torch.export` file or a pickled module, with `trust_code`.
            A checkpoint of `jaxperturb train`, or of the Gabor paper's script.
            A file from `save_model`, which takes only `task` and `tolerance`.
        weights: Your own state dict for that network, in place of the published one.
        weights_key: Where the file holds several sets of weights, the key of the one to take. By
            default the plain ones, not averaged ones. A warning names them.
        classes: The class count of those weights.
        input_shape: (H, W) or (H, W, C), in place of the model's own.
        mean, std, class_names: In place of the model's own. A function or a file has none.
        output, task, tolerance: As in `convert`.
        pretrained: False leaves the weights as the network initialises them.
        trust_code: Open formats that can run code.
    """
    if Path(model).is_file() and is_saved_model(model):
        return load_with_options(model, options)
    source = load_source(model, trust_code=trust_code, **options)
    for note in source.notes:
        warnings.warn(note, stacklevel=2)
    return source.classifier()
