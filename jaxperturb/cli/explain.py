"""`jaxperturb explain`."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxperturb.classifier import Classifier
from jaxperturb.cli.common import (
    FitOption,
    Inputs,
    Out,
    Overwrite,
    Run,
    Seed,
    class_argument,
    refuse_foreign_settings,
)
from jaxperturb.cli.model_options import ModelOptions, parse_numbers, with_model_options
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.explain_job import EXPLAINERS, ExplainJob
from jaxperturb.io.inputs import Input
from jaxperturb.presets import resolve

MethodChoice = StrEnum("MethodChoice", {name: name for name in EXPLAINERS})  # type: ignore[misc]
_DEFAULT_METHOD = MethodChoice("meaningful")


WithScores = Annotated[
    bool, typer.Option("--scores", help="Add insertion, deletion and other scores to the table.")
]
Boxes = Annotated[
    Path | None,
    typer.Option(help="Also score pointing, from a JSON file of each image's object boxes."),
]


def box_file(path: Path | None, inputs: Sequence[Input], fit: Any) -> BoxFile | None:
    return BoxFile(path, inputs, fit and fit.value) if path else None


def _shared(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Mask methods (defaults follow --preset)")


def _only(method: str, text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=f"Only --method {method}")


def _mask_init(text: str | float) -> Any:
    if str(text).lower().endswith(".npy"):
        return np.load(Path(str(text)), allow_pickle=False)
    try:
        return float(text)
    except ValueError:
        return text


def _setting_names(method: str) -> set[str]:
    return set(EXPLAINERS[method].presets((224, 224))["default"])


def make_job(
    model: Classifier,
    source: ModelOptions,
    method: str,
    preset: str = "default",
    target: str | None = None,
    seed: int = 0,
    scores: bool = False,
    boxes: BoxFile | None = None,
    **given: Any,
) -> ExplainJob:
    options = resolve(EXPLAINERS[method].presets(model.input_shape or ()), preset, **given)
    settings = {
        "command": "explain",
        "method": method,
        "preset": preset,
        "target": target,
        "seed": seed,
        "scores": scores or boxes is not None,
    }
    arguments = options | {"targets": class_argument(target), "key": seed}
    if "mask_init" in options:
        # A setting that is None, such as a blur's size, must still follow the preset.
        arguments["preset"] = preset
        arguments["mask_init"] = _mask_init(options["mask_init"])
    return ExplainJob(model, settings | options | {"model": source.describe()}, arguments, boxes)


@with_model_options
def explain(
    source: ModelOptions,
    inputs: Inputs,
    method: Annotated[MethodChoice, typer.Option(help="How to explain.")] = _DEFAULT_METHOD,
    target: Annotated[
        str | None, typer.Option(help="A class index or name. By default the prediction.")
    ] = None,
    preset: Annotated[
        str, typer.Option(help="default or published; also quick or authors.")
    ] = "default",
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
    seed: Seed = 0,
    scores: WithScores = False,
    boxes: Boxes = None,
    steps: Annotated[int | None, _shared("The number of updates.")] = None,
    noise_samples: Annotated[int | None, _shared("Noise draws for each step.")] = None,
    lr: Annotated[float | None, _shared("The learning rate.")] = None,
    beta2: Annotated[float | None, _shared("Adam's decay of squared gradients.")] = None,
    decay: Annotated[float | None, _shared("The share of the rate lost by the end.")] = None,
    l1: Annotated[float | None, _shared("The weight of the mask's size.")] = None,
    tv: Annotated[float | None, _shared("The weight of the mask's roughness.")] = None,
    mask_init: Annotated[str | None, _shared("ones, zeros, a number or a .npy file.")] = None,
    game: Annotated[str | None, _shared("deletion, preservation, or (extremal) both.")] = None,
    objective: Annotated[str | None, _shared("log or probability.")] = None,
    jitter: Annotated[int | None, _shared("Move the image by up to this many pixels.")] = None,
    obfuscation: Annotated[str | None, _only("pixel-mask", "uniform, gaussian or zeros.")] = None,
    maximize_label: Annotated[
        bool | None, _only("pixel-mask", "Aim for probability 1, or for the image's own.")
    ] = None,
    gradient_blur: Annotated[float | None, _only("pixel-mask", "σ, in pixels.")] = None,
    tv_beta: Annotated[float | None, _only("meaningful", "The exponent of TV.")] = None,
    noise_std: Annotated[float | None, _only("meaningful", "Noise after normalisation.")] = None,
    mask_size: Annotated[int | None, _only("meaningful", "The mask's side.")] = None,
    fill: Annotated[str | None, _only("meaningful", "blur, constant or noise.")] = None,
    blur_sigma: Annotated[float | None, _shared("The fill's blur, in pixels.")] = None,
    blur_size: Annotated[int | None, _only("meaningful", "That blur's kernel size.")] = None,
    mask_blur: Annotated[float | None, _only("meaningful", "Blur on the upsampled mask.")] = None,
    area: Annotated[str | None, _only("extremal", "Shares of the image, such as 0.05,0.2.")] = None,
    area_weight: Annotated[float | None, _only("extremal", "The area's first weight.")] = None,
    growth: Annotated[float | None, _only("extremal", "Its factor for each step.")] = None,
    spacing: Annotated[int | None, _only("extremal", "Pixels between parameters.")] = None,
    mask_sigma: Annotated[float | None, _only("extremal", "How far each reaches.")] = None,
    smooth: Annotated[float | None, _only("extremal", "The saliency's blur, as a share.")] = None,
    layer: Annotated[str | None, _only("grad-cam", "A module's name, such as layer4.")] = None,
) -> None:
    """Show which parts of each image make the model see its class."""
    arguments = dict(locals())
    names = set().union(*map(_setting_names, EXPLAINERS))
    given = {name: arguments[name] for name in sorted(names) if arguments[name] is not None}
    refuse_foreign_settings(method.value, given, _setting_names(method.value))
    if area is not None:
        areas = parse_numbers("area", area, float, "0.05,0.2")
        given["area"] = areas[0] if len(areas) == 1 else areas
    run = Run("explain", inputs, out, overwrite)
    objects = box_file(boxes, run.inputs, fit)
    model = source.load()
    run.execute(
        make_job(model, source, method.value, preset, target, seed, scores, objects, **given),
        model,
        fit,
    )
