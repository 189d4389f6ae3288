"""`jaxperturb defend`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions


@shared.with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def defend(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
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
    seed: shared.Seed = 0,
) -> None:
    """Find an adversarial patch in each image, paint it out, and classify again."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.runs.jobs.defend import DefendJob
    from jaxperturb.runs.sources import OWN_LABELS

    given: dict[str, Any] = {"threshold": threshold, "confirm": confirm, "layer": layer}
    files = FolderRun(replace(data, labels=data.labels or OWN_LABELS), run, source, seed)
    if inpainter:
        from torch_bridge import load_inpainter

        given["inpainter"] = load_inpainter(inpainter, trust_code=source.trust_code)
    files.execute(DefendJob(files.model, seed, preset=preset, **given))
