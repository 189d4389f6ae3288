"""Networks by name from timm, torchvision and Hugging Face, with what their weights expect."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

from jaxperturb import Classifier, Preprocessing
from jaxperturb.model.heads import TaskName
from torch_bridge.conversion.convert import convert
from torch_bridge.loading.pipelines import colour_transform, matching_fit

Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Source:
    """A PyTorch module and the other arguments of `convert`.

    `repository` is on Hugging Face, and `notes` are sentences on choices that the user should know.
    """

    module: nn.Module
    input_shape: tuple[int, ...]
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    repository: str | None = None
    output: int | str | None = None
    task: TaskName | None = None
    tolerance: float | None = None
    notes: Sequence[str] = ()

    def classifier(self) -> Classifier:
        return convert(
            **{
                name: value
                for name, value in vars(self).items()
                if name not in ("repository", "notes")
            }
        )


@dataclass(frozen=True)
class Request:
    """What the user asks of a named network. `shape` may be (H, W), (H, W, C) or empty."""

    name: str
    pretrained: bool
    classes: int | None
    shape: tuple[int, ...]
    trust_code: bool

    def input_shape(self, default: Sequence[int]) -> tuple[int, ...]:
        return (*self.shape, *default[len(self.shape) :])


@contextmanager
def _downloading(name: str, origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"Cannot get the weights of {name} from {origin} ({type(error).__name__}: {reason}). "
            "Check the name and the connection, or fetch the file elsewhere and pass it with "
            "weights= (--weights)."
        ) from error


def _cached_first(load: Callable[[], Loaded]) -> Loaded:
    """Ask the hub only for what has not been downloaded, so that the rest needs no network."""
    with suppress(Exception), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return load()
    return load()


def _unknown(library: str, name: str, known: Sequence[str]) -> ValueError:
    near = get_close_matches(name, known)
    return ValueError(
        f"{library} has no model {name!r}." + f" Close: {', '.join(near)}." * bool(near)
    )


def _resize_to(shape: Sequence[int], crop_fraction: float) -> tuple[int, int]:
    return int(shape[0] / crop_fraction), int(shape[1] / crop_fraction)


def _for_channels(values: Sequence[float], channels: int) -> Sequence[float]:
    """As in timm, a grey network takes the average of the colour statistics."""
    return values if len(values) == channels else [sum(values) / len(values)]


def _with_channels(module: nn.Module, channels: int) -> None:
    """Give the first convolution that many inputs, as users do to train on other images."""
    from timm.models import adapt_input_conv

    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first and first.in_channels != channels:
        first.weight = nn.Parameter(adapt_input_conv(channels, first.weight.detach()))
        first.in_channels = channels
        if hasattr(module, "transform_input"):  # GoogLeNet's and Inception's is for three colours
            module.transform_input = False  # type: ignore[assignment]


def from_timm(request: Request) -> Source:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    name = request.name.removeprefix("timm/").removeprefix("timm:")
    options: dict[str, Any] = {"num_classes": request.classes}
    if not re.match("hf[-_]hub:|local-dir:", name):
        if not timm.is_model(name):
            raise _unknown("timm", name, timm.list_models())
        tagged = timm.list_pretrained()
        if "." in name and name not in tagged:
            raise _unknown("timm", name, tagged)
        if request.shape and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = request.shape[:2]
    if len(request.shape) == 3:
        options["in_chans"] = request.shape[2]
    with _downloading(name, "huggingface.co") if request.pretrained else nullcontext():
        module = _cached_first(
            lambda: timm.create_model(name, pretrained=request.pretrained, **options)
        )

    config: Any = module.pretrained_cfg
    channels, height, width = config["input_size"]
    shape = request.input_shape((height, width, channels))
    names = config.get("label_names")
    if not names and (subset := infer_imagenet_subset(module)):
        names = ImageNetInfo(subset).label_descriptions(detailed=False)
    fit: Any = {"squash": "squash", "border": "pad"}.get(config.get("crop_mode"), "crop")
    size = _resize_to(shape, config.get("crop_pct") or 0.875)
    mean, std = (_for_channels(config[key], shape[2]) for key in ("mean", "std"))
    preprocessing = Preprocessing(size, fit, config["interpolation"])
    if shape[2] == channels == 3:
        pipeline = create_transform(**resolve_data_config({"input_size": (3, *shape[:2])}, config))
        preprocessing = matching_fit(pipeline, shape, mean, std, preprocessing)
    uses_hub = request.pretrained or config.get("source") == "hf-hub"
    repository = config.get("hf_hub_id") if uses_hub else None
    return Source(module, shape, mean, std, names, preprocessing, repository)


def from_torchvision(request: Request) -> Source:
    """NAME, or NAME.WEIGHTS such as resnet50.IMAGENET1K_V1."""
    from torchvision import models

    name, _, tag = request.name.removeprefix("torchvision:").partition(".")
    if name.lower() not in (known := models.list_models(models)):
        raise _unknown("torchvision", name, known)
    versions = models.get_model_weights(name).__members__
    if (weights := versions.get(tag.upper() or "DEFAULT")) is None:
        raise ValueError(
            f"torchvision's {name} has the weights {', '.join(versions)}, not {tag!r}."
        )
    transform = weights.transforms()
    (crop,), (resize,) = transform.crop_size, transform.resize_size
    shape = request.input_shape((crop, crop, 3))
    if request.pretrained:
        with _downloading(name, weights.url):
            module = models.get_model(name, weights=weights, progress=False)
    else:
        options: dict[str, Any] = {"num_classes": request.classes or 1000}
        if name.startswith("vit_"):
            options["image_size"] = shape[0]
        if name in ("googlenet", "inception_v3"):
            # What torchvision sets along with its own weights, from which users' files descend.
            options |= {"transform_input": True, "init_weights": False, "aux_logits": False}
        module = models.get_model(name, **options)
    size = shape[0] * resize // crop, shape[1] * resize // crop
    preprocessing = Preprocessing(size, "crop", transform.interpolation.value)
    if shape == (crop, crop, 3):
        preprocessing = matching_fit(transform, shape, transform.mean, transform.std, preprocessing)
    _with_channels(module, shape[2])
    mean, std = (_for_channels(values, shape[2]) for values in (transform.mean, transform.std))
    return Source(module, shape, mean, std, weights.meta["categories"], preprocessing)


def _declared_fit(settings: dict[str, Any]) -> Preprocessing:
    """What the settings of a Hugging Face image processor say, taken at their word."""
    size = settings["size"]
    interpolation: Any = Image.Resampling(int(settings.get("resample", 2))).name.lower()
    if side := size.get("shortest_edge"):
        return Preprocessing((side, side), "crop", interpolation, "down")
    return Preprocessing(
        (size.get("height", 1), size.get("width", 1)), "squash", interpolation, "down"
    )


def _reversed_channels(module: nn.Module, inputs: tuple) -> tuple:
    return inputs[0].flip(1), *inputs[1:]


def _read_processor(processor: Any, module: nn.Module) -> Source:
    """The module with the input that its processor makes. One that wants BGR now takes RGB."""

    def pipeline(picture: Image.Image) -> torch.Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    settings = processor.to_dict()
    mean, std, is_reversed = colour_transform(pipeline)
    declared = settings.get("image_mean") or 0, settings.get("image_std") or 1
    if np.allclose(mean, declared[0], 0, 1e-5) and np.allclose(std, declared[1], 1e-5):
        mean, std = np.broadcast_arrays(*declared)  # the same, with all their digits
    if is_reversed:
        module.register_forward_pre_hook(_reversed_channels)
    channels, height, width = pipeline(Image.new("RGB", (64, 64))).shape
    shape, order = (height, width, channels), slice(None, None, -1 if is_reversed else 1)
    declared_fit, fraction = _declared_fit(settings), settings.get("crop_pct")
    fit = matching_fit(
        lambda p: pipeline(p).numpy()[order], shape, mean, std, declared_fit, fraction
    )
    return Source(module, shape, np.ravel(mean).tolist(), np.ravel(std).tolist(), preprocessing=fit)


def from_hugging_face(request: Request) -> Source:
    """OWNER/NAME on the hub, or a folder written by `save_pretrained`."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f"{request.name} is not a file, so it is taken as a Hugging Face model. That needs "
            "the transformers package, which the extra `huggingface` installs."
        ) from error

    name = request.name
    trust: dict[str, Any] = {"trust_remote_code": request.trust_code}
    loader = transformers.AutoModelForImageClassification

    def fetch() -> tuple[Any, Any, Any, Any]:
        processor = transformers.AutoImageProcessor.from_pretrained(name, **trust)
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        if request.pretrained:
            module, report = loader.from_pretrained(name, output_loading_info=True, **trust)
        else:
            config.num_labels = request.classes or config.num_labels
            if len(request.shape) == 3:
                config.num_channels = request.shape[2]
            module, report = loader.from_config(config, **trust), {"missing_keys": ()}
        return processor, config, module, report

    with _downloading(name, "huggingface.co"):
        processor, config, module, report = _cached_first(fetch)
    if report["missing_keys"]:
        raise ValueError(
            f"{name} is no trained classifier: it lacks {min(report['missing_keys'])}."
        )
    source = _read_processor(processor, module)
    shape = request.input_shape((*source.input_shape[:2], getattr(config, "num_channels", 3)))
    if shape[:2] != source.input_shape[:2] and source.preprocessing:
        source = replace(source, preprocessing=replace(source.preprocessing, size=None))
    tasks: Any = {"multi_label_classification": "multilabel", "regression": "regression"}
    return replace(
        source,
        input_shape=shape,
        mean=_for_channels(np.ravel(source.mean).tolist(), shape[2]),
        std=_for_channels(np.ravel(source.std).tolist(), shape[2]),
        class_names=[config.id2label[index] for index in range(config.num_labels)],
        task=tasks.get(getattr(config, "problem_type", None)),
        repository=name,
    )
