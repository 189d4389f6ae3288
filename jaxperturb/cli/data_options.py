"""The options that choose a command's images and labels."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxperturb.cli.options import parse_numbers

if TYPE_CHECKING:
    from jaxperturb.runs.sources import Selection, Source


_option = partial(typer.Option, rich_help_panel="Data")


Labels = Annotated[
    str | None,
    _option(
        help="A table of files and labels; 'folders'; or 'none' to leave out a data set's own."
    ),
]
LabelColumn = Annotated[str | None, _option(help="The heading of the table's label column.")]
Limit = Annotated[
    int | None, _option(help="Take a seeded sample of this many, over all classes.", min=1)
]
PixelRange = Annotated[
    str | None, _option(help="Black and white in files of more than 8 bits, such as 0,4095.")
]


def parse_pixel_range(text: str | None) -> tuple[float, float] | None:
    """Read --pixel-range, such as "0,4095"."""
    if not text:
        return None
    numbers = parse_numbers("pixel-range", text, float, "0,4095")
    if len(numbers) != 2:
        raise ValueError(f"--pixel-range takes black and white, such as 0,4095, not {text!r}.")
    return numbers[0], numbers[1]


@dataclass(frozen=True)
class DataOptions:
    """A command's images and labels. `with_groups` makes each field an argument or an option."""

    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Image files, folders to search, a table of files and labels, or an .npz."
        ),
    ] = None
    dataset: Annotated[
        str | None, _option(help="In place of inputs: mnist, cifar10, cifar100 or svhn.")
    ] = None
    data: Annotated[Path | None, _option(help="Where that data set is, or is to go.")] = None
    split: Annotated[
        str | None, _option(help="Of a data set or an .npz: test (default) or train.")
    ] = None
    labels: Labels = None
    label_column: LabelColumn = None
    label_offset: Annotated[
        int | None, _option(help="Added to class indices: -1 for labels that count from 1.")
    ] = None
    limit: Limit = None
    pixel_range: PixelRange = None

    def source(self) -> "Source":
        """List the input files, or load the named data set."""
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
        dataset = load_dataset(self.dataset, train=is_training, root=self.data)
        return Source(NamedDataset(name, dataset))

    def selection(self, seed: int, *, needs_labels: bool = False) -> "Selection":
        """Return which of the source's images to take, and where their labels are."""
        from jaxperturb.runs.sources import Selection

        return Selection(
            labels=self.labels,
            label_column=self.label_column,
            label_offset=self.label_offset,
            split=self.split,
            limit=self.limit,
            seed=seed,
            needs_labels=needs_labels,
        )
