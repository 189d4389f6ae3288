"""The options of every command that writes a run folder."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxperturb.cli.cluster import CLUSTER_HELP as CLUSTER_HELP
from jaxperturb.io.layout import DEFAULT_FIGURES


class FitChoice(StrEnum):
    """The values of `Fit`, as the enum from which Typer takes an option's choices."""

    crop = "crop"
    squash = "squash"
    pad = "pad"


_option = partial(typer.Option, rich_help_panel="Run")


Out = Annotated[
    Path | None,
    _option(help="The run folder. By default one in runs/ that the same command finds again."),
]
Overwrite = Annotated[
    bool,
    _option(
        "--overwrite", help="Start anew. The folder's run is replaced once the new one is whole."
    ),
]


@dataclass(frozen=True)
class RunOptions:
    """Where and how a run is written. `with_groups` makes each field an option."""

    out: Out = None
    overwrite: Overwrite = False
    fit: Annotated[
        FitChoice | None,
        _option(help="squash and pad keep the whole picture. By default as the weights expect."),
    ] = None
    figures: Annotated[
        int, _option(help="How many of the first images get large pictures.", min=0)
    ] = DEFAULT_FIGURES
    save_every: Annotated[
        int | None, _option(help="The images in a batch. By default what fills the devices.", min=1)
    ] = None
    cluster: Annotated[str | None, _option(help=CLUSTER_HELP)] = None
