"""Networks by name from timm and torchvision, with the input that their weights expect."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from difflib import get_close_matches
from typing import Any

from torch import nn

from jaxperturb import Preprocessing
from jaxperturb.model.preprocessing import Fit
from jaxperturb.types import Json
from torch_bridge.loading.downloads import cached_first, downloading
from torch_bridge.loading.pipelines import (
    USUAL_CROP_FRACTION,
    for_channels,
    matching_preprocessing,
    size_before_crop,
)
from torch_bridge.loading.source import Request, Source

_FIT_OF_CROP_MODE: dict[str, Fit] = {"squash": "squash", "border": "pad"}
_IMAGENET_CLASSES = 1000


def _unknown_model(library: str, name: str, valid_names: Sequence[str]) -> ValueError:
    message = f"{library} has no model {name!r}."
    if suggestions := get_close_matches(name, valid_names):
        message += f" Close: {', '.join(suggestions)}."
    return ValueError(message)


def _create_timm_model(request: Request) -> nn.Module:
    import timm

    name = request.name.removeprefix("timm/").removeprefix("timm:")
    options: dict[str, Any] = {"num_classes": request.classes}
    is_built_in = not re.match("hf[-_]hub:|local-dir:", name)
    if is_built_in:
        if not timm.is_model(name):
            raise _unknown_model("timm", name, timm.list_models())
        names_with_tags = timm.list_pretrained()
        if "." in name and name not in names_with_tags:
            raise _unknown_model("timm", name, names_with_tags)
        if request.shape and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = request.shape[:2]
    if len(request.shape) == 3:
        options["in_chans"] = request.shape[2]
    with downloading(name, "huggingface.co") if request.pretrained else nullcontext():
        return cached_first(
            lambda: timm.create_model(name, pretrained=request.pretrained, **options)
        )


def from_timm(request: Request) -> Source:
    """Load anything that `timm.create_model` takes, such as resnet18.a1_in1k."""
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    module = _create_timm_model(request)
    config: Json = module.pretrained_cfg
    channels, height, width = config["input_size"]
    shape = request.input_shape((height, width, channels))

    class_names = config.get("label_names")
    if not class_names and (subset := infer_imagenet_subset(module)):
        class_names = ImageNetInfo(subset).label_descriptions(detailed=False)

    mean, std = for_channels(config["mean"], shape[2]), for_channels(config["std"], shape[2])
    preprocessing = Preprocessing(
        size_before_crop(shape, config.get("crop_pct") or USUAL_CROP_FRACTION),
        _FIT_OF_CROP_MODE.get(config.get("crop_mode"), "crop"),
        config["interpolation"],
    )
    if shape[2] == channels == 3:
        pipeline = create_transform(**resolve_data_config({"input_size": (3, *shape[:2])}, config))
        preprocessing = matching_preprocessing(pipeline, shape, mean, std, preprocessing)

    uses_hub = request.pretrained or config.get("source") == "hf-hub"
    repository = config.get("hf_hub_id") if uses_hub else None
    return Source(module, shape, mean, std, class_names, preprocessing, repository)


def _set_input_channels(module: nn.Module, channels: int) -> None:
    """Give the first convolution that many inputs, as users do to train on other images."""
    from timm.models import adapt_input_conv

    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first and first.in_channels != channels:
        first.weight = nn.Parameter(adapt_input_conv(channels, first.weight.detach()))
        first.in_channels = channels
        # GoogLeNet and Inception renormalise their input, which works only for three colours.
        if hasattr(module, "transform_input"):
            module.transform_input = False  # type: ignore[assignment]


def from_torchvision(request: Request) -> Source:
    """Load torchvision:NAME or torchvision:NAME.WEIGHTS, such as resnet50.IMAGENET1K_V1."""
    from torchvision import models

    name, _, tag = request.name.removeprefix("torchvision:").partition(".")
    classifiers = models.list_models(models)
    if name.lower() not in classifiers:
        raise _unknown_model("torchvision", name, classifiers)
    versions = models.get_model_weights(name).__members__
    weights = versions.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise ValueError(
            f"torchvision's {name} has the weights {', '.join(versions)}, not {tag!r}."
        )
    transform = weights.transforms()
    crop_side, resized_side = transform.crop_size[0], transform.resize_size[0]
    published_shape = crop_side, crop_side, 3
    shape = request.input_shape(published_shape)

    if request.pretrained:
        with downloading(name, weights.url):
            module = models.get_model(name, weights=weights, progress=False)
    else:
        options = {"num_classes": request.classes or _IMAGENET_CLASSES}
        if name.startswith("vit_"):
            options["image_size"] = shape[0]
        if name in ("googlenet", "inception_v3"):
            # torchvision sets these along with its published weights, which users' own weights
            # were most likely fine-tuned from.
            options |= {"transform_input": True, "init_weights": False, "aux_logits": False}
        module = models.get_model(name, **options)
    _set_input_channels(module, shape[2])

    size = shape[0] * resized_side // crop_side, shape[1] * resized_side // crop_side
    preprocessing = Preprocessing(size, "crop", transform.interpolation.value)
    mean, std = for_channels(transform.mean, shape[2]), for_channels(transform.std, shape[2])
    if shape == published_shape:
        preprocessing = matching_preprocessing(transform, shape, mean, std, preprocessing)
    return Source(module, shape, mean, std, weights.meta["categories"], preprocessing)
