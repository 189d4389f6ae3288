"""The options of every command that writes a run folder."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli import cluster
from jaxperturb.io.layout import DEFAULT_FIGURES


class FitChoice(StrEnum):
    crop = "crop"
    squash = "squash"
    pad = "pad"


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Run", **settings)


Out = Annotated[
    Path | None,
    _option("The run folder. By default one in runs/ that the same command finds again."),
]
Overwrite = Annotated[
    bool,
    _option("Start anew. The folder's run is replaced once the new one is whole.", "--overwrite"),
]
Place = Annotated[str | None, _option(cluster.HELP)]


@dataclass(frozen=True)
class RunOptions:
    out: Out = None
    overwrite: Overwrite = False
    fit: Annotated[
        FitChoice | None,
        _option("squash and pad keep the whole picture. By default as the weights expect."),
    ] = None
    figures: Annotated[int, _option("How many of the first images get large pictures.", min=0)] = (
        DEFAULT_FIGURES
    )
    save_every: Annotated[
        int | None, _option("The images in a batch. By default what fills the devices.", min=1)
    ] = None
    cluster: Place = None
