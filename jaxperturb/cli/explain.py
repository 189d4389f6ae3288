"""`jaxperturb explain`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions

METHODS = "pixel-mask", "meaningful", "extremal", "grad-cam"
MethodChoice = StrEnum("MethodChoice", {name: name for name in METHODS})  # type: ignore[misc]
_DEFAULT_METHOD = MethodChoice("meaningful")


def _shared(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Mask methods (defaults follow --preset)")


def _only(method: str, text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=f"Only --method {method}")


def _mask_init(text: str) -> Any:
    if text.lower().endswith(".npy"):
        import numpy as np

        try:
            return np.load(text, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"Cannot read {text}: {error}") from error
    try:
        return float(text)
    except ValueError:
        return text


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def explain(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method: Annotated[MethodChoice, typer.Option(help="How to explain.")] = _DEFAULT_METHOD,
    target: Annotated[
        str | None,
        typer.Option(
            help="A class index or name. By default the image's label, or else the prediction."
        ),
    ] = None,
    preset: Annotated[
        str, typer.Option(help="default or published; also quick, fine or authors.")
    ] = "default",
    seed: shared.Seed = 0,
    scores: shared.WithScores = False,
    boxes: shared.Boxes = None,
    steps: Annotated[int | None, _shared("The number of updates.")] = None,
    noise_samples: Annotated[int | None, _shared("Noise draws for each step.")] = None,
    lr: Annotated[float | None, _shared("The learning rate.")] = None,
    beta2: Annotated[float | None, _shared("Adam's decay of squared gradients.")] = None,
    decay: Annotated[float | None, _shared("The share of the rate lost by the end.")] = None,
    l1: Annotated[float | None, _shared("The weight of the mask's size.")] = None,
    tv: Annotated[float | None, _shared("The weight of the mask's roughness.")] = None,
    mask_init: Annotated[str | None, _shared("ones, zeros, a number or a .npy file.")] = None,
    game: Annotated[str | None, _shared("deletion, preservation or both.")] = None,
    objective: Annotated[str | None, _shared("log or probability.")] = None,
    jitter: Annotated[int | None, _shared("Move the image by up to this many pixels.")] = None,
    relative: Annotated[
        bool | None, _shared("Count only what the image adds to the fill's own evidence.")
    ] = None,
    noise_scale: Annotated[
        float | None, _only("pixel-mask", "The noise's spread over the image's.")
    ] = None,
    obfuscation: Annotated[str | None, _only("pixel-mask", "uniform, gaussian or zeros.")] = None,
    maximize_label: Annotated[
        bool | None, _only("pixel-mask", "Aim for probability 1, or for the image's own.")
    ] = None,
    gradient_blur: Annotated[float | None, _only("pixel-mask", "σ, in pixels.")] = None,
    tv_beta: Annotated[float | None, _only("meaningful", "The exponent of TV.")] = None,
    noise_std: Annotated[float | None, _only("meaningful", "Noise after normalisation.")] = None,
    mask_size: Annotated[int | None, _only("meaningful", "The mask's side.")] = None,
    fill: Annotated[str | None, _only("meaningful", "auto, blur, constant or noise.")] = None,
    blur_sigma: Annotated[float | None, _shared("The fill's blur, in pixels.")] = None,
    blur_size: Annotated[int | None, _only("meaningful", "That blur's kernel size.")] = None,
    mask_blur: Annotated[float | None, _only("meaningful", "Blur on the upsampled mask.")] = None,
    area: Annotated[str | None, _only("extremal", "Shares of the image, such as 0.05,0.2.")] = None,
    area_weight: Annotated[float | None, _only("extremal", "The area's first weight.")] = None,
    growth: Annotated[float | None, _only("extremal", "Its factor for each step.")] = None,
    spacing: Annotated[int | None, _only("extremal", "Pixels between parameters.")] = None,
    mask_sigma: Annotated[float | None, _only("extremal", "How far each reaches.")] = None,
    smooth: Annotated[float | None, _only("extremal", "The saliency's blur, as a share.")] = None,
    border: Annotated[str | None, _only("extremal", "even or published.")] = None,
    layer: Annotated[str | None, _only("grad-cam", "A module's name, such as layer4.")] = None,
) -> None:
    """Show which parts of each image make the model see its class."""
    arguments = dict(locals())
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.runs.jobs.explain import EXPLAINERS, ExplainJob

    names = {name: set(own.presets((224, 224))["default"]) for name, own in EXPLAINERS.items()}
    given = {name: arguments[name] for name in sorted(set().union(*names.values()))}
    shared.refuse_foreign_settings(method.value, given, names[method.value])
    if area is not None:
        areas = shared.parse_numbers("area", area, float, "0.05,0.2")
        given["area"] = areas[0] if len(areas) == 1 else areas
    if mask_init is not None:
        given["mask_init"] = _mask_init(mask_init)
    files = FolderRun(data, run, source, seed)
    given |= {"boxes": files.boxes(boxes), "target": files.target(target)}
    files.execute(
        ExplainJob(files.model, method.value, seed, preset=preset, scores=scores, **given)
    )
