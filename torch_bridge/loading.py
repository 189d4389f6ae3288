"""`load`: a model by name or path, converted."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxperturb import Classifier, load_model
from jaxperturb.io.files import PathLike
from jaxperturb.io.models import is_saved_model
from torch_bridge import zoo
from torch_bridge.checkpoints import load_weights
from torch_bridge.conversion import convert
from torch_bridge.zoo import Request, Source


def load_source(
    model: PathLike,
    *,
    weights: PathLike | None = None,
    classes: int | None = None,
    input_shape: Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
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
    request = Request(name, pretrained and weights is None, classes, tuple(input_shape or ()))
    source = (zoo.from_torchvision if name.startswith("torchvision:") else zoo.from_timm)(request)
    if weights is not None:
        load_weights(source.module, Path(weights), trust_code=trust_code)
    if classes not in (None, len(source.class_names or ())):
        source = replace(source, class_names=None)
    source.module.eval()
    given: dict[str, Any] = {"mean": mean, "std": std, "class_names": class_names}
    return replace(source, **{key: value for key, value in given.items() if value is not None})


def convert_source(source: Source) -> Classifier:
    return convert(**vars(source))


def load(model: PathLike, *, trust_code: bool = False, **options: Any) -> Classifier:
    """Load a model and convert it."""
    if Path(model).is_file() and is_saved_model(model):
        if options:
            raise ValueError(
                f"{model} is already converted, so {', '.join(options)} cannot change."
            )
        return load_model(model)
    return convert_source(load_source(model, trust_code=trust_code, **options))
