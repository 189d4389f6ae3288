"""`jaxperturb defend`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli import attack_options as shared
from jaxperturb.cli.common import FitOption, Inputs, Out, Overwrite, Run, Seed
from jaxperturb.cli.model_options import ModelOptions, with_model_options
from jaxperturb.defend.guard import PRESETS
from jaxperturb.io.defend_job import DefendJob
from jaxperturb.presets import resolve


@with_model_options
def defend(
    source: ModelOptions,
    inputs: Inputs,
    inpainter: Annotated[
        Path | None,
        typer.Option(help="DeepFill's or LaMa's files. By default a fill without weights."),
    ] = None,
    preset: Annotated[str, typer.Option(help="default or published.")] = "default",
    threshold: Annotated[
        float | None, typer.Option(help="The least score of a patch: 1, or 0 as published.")
    ] = None,
    confirm: Annotated[
        bool | None, typer.Option(help="Count a box only if filling it changes the class.")
    ] = None,
    layer: Annotated[str | None, typer.Option(help="Grad-CAM's layer, such as layer4.")] = None,
    labels: Annotated[
        str | None, typer.Option(help="To report accuracy: a table, or 'folders'.")
    ] = None,
    label_column: shared.LabelColumn = None,
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
    seed: Seed = 0,
) -> None:
    """Find an adversarial patch in each image, paint it out, and classify again."""
    options: dict[str, Any] = resolve(PRESETS, preset, threshold=threshold, confirm=confirm)
    options |= {"preset": preset, "layer": layer}
    run = Run("defend", inputs, out, overwrite)
    model = source.load()
    if labels:
        run.inputs = shared.labelled(run.inputs, model, labels, label_column)
    settings = {
        "command": "defend",
        **options,
        "inpainter": inpainter and str(inpainter),
        "labels": labels,
        "label_column": label_column,
        "seed": seed,
        "model": source.describe(),
    }
    if inpainter:
        import torch_bridge  # takes seconds, so not before it is needed

        options["inpainter"] = torch_bridge.load_inpainter(inpainter, trust_code=source.trust_code)
    run.execute(DefendJob(model, settings, options | {"key": seed}), model, fit)
