"""Image classifiers of Hugging Face's `transformers`, with the input that their processor makes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
from PIL import Image
from torch import Tensor, nn

from jaxperturb import Preprocessing
from jaxperturb.model.heads import TaskName
from jaxperturb.model.preprocessing import Interpolation
from jaxperturb.types import Json
from torch_bridge.loading.downloads import cached_first, downloading
from torch_bridge.loading.pipelines import colour_transform, for_channels, matching_preprocessing
from torch_bridge.loading.source import Request, Source

_TASK_OF_PROBLEM_TYPE: dict[str | None, TaskName] = {
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_INTERPOLATIONS: dict[int, Interpolation] = {
    Image.Resampling.NEAREST: "nearest",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
    Image.Resampling.LANCZOS: "lanczos",
    Image.Resampling.BOX: "box",
    Image.Resampling.HAMMING: "hamming",
}


class _Processor(Protocol):
    """The part of an image processor that is used here."""

    def __call__(self, picture: Image.Image, return_tensors: str) -> Mapping[str, Tensor]: ...

    def to_dict(self) -> dict[str, Json]: ...


def _declared_preprocessing(settings: Mapping[str, Json]) -> Preprocessing:
    """Return the most literal reading of an image processor's settings."""
    size = settings["size"]
    interpolation = _INTERPOLATIONS[int(settings.get("resample", Image.Resampling.BILINEAR))]
    if side := size.get("shortest_edge"):
        return Preprocessing((side, side), "crop", interpolation, "down")
    return Preprocessing(
        (size.get("height", 1), size.get("width", 1)), "squash", interpolation, "down"
    )


def _rgb_to_bgr(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward pre-hook that reverses the image's channels."""
    return inputs[0].flip(1), *inputs[1:]


def _read_processor(processor: _Processor, module: nn.Module) -> Source:
    """Return the module with the shape, normalisation and preprocessing of its processor.

    A module that takes BGR images is changed in place to take RGB.
    """

    def pipeline(picture: Image.Image) -> np.ndarray:
        return processor(picture, return_tensors="pt")["pixel_values"][0].numpy()

    settings = processor.to_dict()
    mean, std, is_bgr = colour_transform(pipeline)
    declared_mean, declared_std = settings.get("image_mean") or 0, settings.get("image_std") or 1
    mean_agrees = np.allclose(mean, declared_mean, rtol=0, atol=1e-5)
    std_agrees = np.allclose(std, declared_std, rtol=1e-5)
    if mean_agrees and std_agrees:
        # The declared values are exact, whereas the measured ones have rounding errors.
        mean, std = np.broadcast_arrays(declared_mean, declared_std)
    means, stds = np.ravel(mean).tolist(), np.ravel(std).tolist()
    if is_bgr:
        module.register_forward_pre_hook(_rgb_to_bgr)

    def rgb_pipeline(picture: Image.Image) -> np.ndarray:
        return pipeline(picture)[::-1] if is_bgr else pipeline(picture)

    channels, height, width = pipeline(Image.new("RGB", (64, 64))).shape
    shape = height, width, channels
    declared = _declared_preprocessing(settings)
    preprocessing = matching_preprocessing(
        rgb_pipeline, shape, means, stds, declared, settings.get("crop_pct")
    )
    return Source(module, shape, means, stds, preprocessing=preprocessing)


def from_hugging_face(request: Request) -> Source:
    """Load OWNER/NAME from the hub, or a folder that `save_pretrained` wrote."""
    try:
        from transformers import (
            AutoConfig,
            AutoImageProcessor,
            AutoModelForImageClassification,
            PretrainedConfig,
        )
    except ImportError as error:
        raise ValueError(
            f"{request.name} is not a file, so it is taken as a Hugging Face model. That needs "
            "the transformers package, which the extra `huggingface` installs."
        ) from error

    name, trust_code = request.name, request.trust_code

    def fetch() -> tuple[_Processor, PretrainedConfig, nn.Module, list[str]]:
        """Return the processor, the configuration, the module, and the weights that it lacks."""
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=trust_code)
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_code)
        if request.pretrained:
            module, report = AutoModelForImageClassification.from_pretrained(
                name, output_loading_info=True, trust_remote_code=trust_code
            )
            return processor, config, module, report["missing_keys"]
        config.num_labels = request.classes or config.num_labels
        if len(request.shape) == 3:
            config.num_channels = request.shape[2]
        module = AutoModelForImageClassification.from_config(config, trust_remote_code=trust_code)
        return processor, config, module, []

    with downloading(name, "huggingface.co"):
        processor, config, module, missing_keys = cached_first(fetch)
    if missing_keys:
        raise ValueError(f"{name} is no trained classifier: it lacks {min(missing_keys)}.")

    source = _read_processor(processor, module)
    shape = request.input_shape((*source.input_shape[:2], getattr(config, "num_channels", 3)))
    if shape[:2] != source.input_shape[:2] and source.preprocessing:
        # The processor's size was for its own input shape, so resize straight to the user's.
        source = replace(source, preprocessing=replace(source.preprocessing, size=None))
    labels: Json = config.id2label
    return replace(
        source,
        input_shape=shape,
        mean=for_channels(np.ravel(source.mean).tolist(), shape[2]),
        std=for_channels(np.ravel(source.std).tolist(), shape[2]),
        class_names=[labels[index] for index in range(len(labels))],
        task=_TASK_OF_PROBLEM_TYPE.get(getattr(config, "problem_type", None)),
        repository=name,
    )
