"""Networks by name from timm, torchvision and Hugging Face, with what their weights expect."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from PIL import Image
from torch import nn

from jaxperturb import Classifier, Preprocessing
from torch_bridge.conversion import convert


@dataclass(frozen=True)
class Source:
    """A PyTorch module and the other arguments of `convert`. `repository` is on Hugging Face."""

    module: nn.Module
    input_shape: tuple[int, ...]
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    repository: str | None = None

    def classifier(self) -> Classifier:
        return convert(
            **{name: value for name, value in vars(self).items() if name != "repository"}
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


def from_timm(request: Request) -> Source:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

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
        module = timm.create_model(name, pretrained=request.pretrained, **options)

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
    return Source(
        module, shape, transform.mean, transform.std, weights.meta["categories"], preprocessing
    )


def _fit_of_processor(processor: Any) -> tuple[tuple[int, int], Preprocessing]:
    """The input size and the preprocessing of a Hugging Face image processor."""
    settings = processor.to_dict()
    size = settings["size"]
    interpolation: Any = Image.Resampling(int(settings.get("resample", 2))).name.lower()
    fit: Any = "crop" if size.get("shortest_edge") else "squash"
    resized = (size["shortest_edge"],) * 2 if fit == "crop" else (size["height"], size["width"])
    final = resized
    if settings.get("do_center_crop"):
        final = settings["crop_size"]["height"], settings["crop_size"]["width"]
    elif settings.get("crop_pct") and fit == "crop":
        # ConvNeXt's processor, which ResNets share, squashes from 384 pixels up.
        resized, fit = (
            (_resize_to(final, settings["crop_pct"]), fit) if final[0] < 384 else (final, "squash")
        )
    return final, Preprocessing(resized, fit, interpolation)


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
    with _downloading(name, "huggingface.co"):
        processor = transformers.AutoImageProcessor.from_pretrained(name, **trust)
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        if request.pretrained:
            module, report = loader.from_pretrained(name, output_loading_info=True, **trust)
        else:
            config.num_labels = request.classes or config.num_labels
            module, report = loader.from_config(config, **trust), {"missing_keys": ()}
    if report["missing_keys"]:
        raise ValueError(
            f"{name} is no trained classifier: it lacks {min(report['missing_keys'])}."
        )
    size, preprocessing = _fit_of_processor(processor)
    shape = request.input_shape((*size, getattr(config, "num_channels", 3)))
    if shape[:2] != size:
        preprocessing = replace(preprocessing, size=None)
    mean, std = (
        (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    )
    names = [config.id2label[index] for index in range(config.num_labels)]
    return Source(module, shape, mean, std, names, preprocessing, name)
