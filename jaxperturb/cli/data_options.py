"""The options that choose a command's images and labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxperturb.cli.options import parse_numbers

if TYPE_CHECKING:
    from jaxperturb.runs.sources import Selection, Source


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Data", **settings)


Labels = Annotated[
    str | None,
    _option("A table of files and labels; 'folders'; or 'none' to leave out a data set's own."),
]
LabelColumn = Annotated[str | None, _option("The heading of the table's label column.")]
Limit = Annotated[
    int | None, _option("Take a seeded sample of this many, over all classes.", min=1)
]
PixelRange = Annotated[
    str | None, _option("Black and white in files of more than 8 bits, such as 0,4095.")
]


def parse_pixel_range(text: str | None) -> list[float] | None:
    return parse_numbers("pixel-range", text, float, "0,4095") if text else None


@dataclass(frozen=True)
class DataOptions:
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Image files, folders to search, a table of files and labels, or an .npz."
        ),
    ] = None
    dataset: Annotated[
        str | None, _option("In place of inputs: mnist, cifar10, cifar100 or svhn.")
    ] = None
    data: Annotated[Path | None, _option("Where that data set is, or is to go.")] = None
    split: Annotated[str | None, _option("Of a data set or an .npz: test (default) or train.")] = (
        None
    )
    labels: Labels = None
    label_column: LabelColumn = None
    label_offset: Annotated[
        int | None, _option("Added to class indices: -1 for labels that count from 1.")
    ] = None
    limit: Limit = None
    pixel_range: PixelRange = None

    def source(self) -> "Source":
        from jaxperturb.runs.sources import NamedDataset, Source

        if bool(self.inputs) == bool(self.dataset):
            raise ValueError(
                "Give either images, as files, folders, a table or an .npz, or --dataset."
            )
        if not self.dataset:
            return Source(self.inputs)
        from torch_bridge import load_dataset

        is_training = self.split == "train"
        name = f"{self.dataset}-train" if is_training else self.dataset
        return Source(
            NamedDataset(name, load_dataset(self.dataset, train=is_training, root=self.data))
        )

    def selection(self, seed: int, *, needs_labels: bool = False) -> "Selection":
        from jaxperturb.runs.sources import Selection

        labels = self.labels, self.label_column, self.label_offset
        return Selection(*labels, self.split, self.limit, seed, needs_labels)
