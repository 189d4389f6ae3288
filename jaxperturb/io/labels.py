"""Each image's true label, from the text that class folders or a table give for it."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from jaxperturb.checks import some
from jaxperturb.io.files import PathLike
from jaxperturb.io.images import is_unreadable
from jaxperturb.io.inputs import Input
from jaxperturb.io.label_tables import read_label_table
from jaxperturb.model.classes import find_class

FOLDERS = "folders"
TEST_SPLITS = ("test", "testing", "val", "valid", "validation")
TRAIN_SPLITS = ("train", "training")


def _number(text: str) -> float | None:
    """Spreadsheets and NumPy write whole numbers as 2.0, 2,0 or 2.000e+00. 1,000 is not 1."""
    is_number = re.fullmatch(r"[-+]?(\d+(\.\d*|,\d\d?|,\d{4,})?|\.\d+)([eE][-+]?\d{1,2})?", text)
    return float(text.replace(",", ".")) if is_number else None


@cache
def _numeric_names(names: tuple[str, ...]) -> dict[float, int]:
    return {
        number: index for index, name in enumerate(names) if (number := _number(name)) is not None
    }


class Classes(NamedTuple):
    """A model's outputs, as text names them.

    Attributes:
        wordnet_ids: Called only for ImageNet's folder names.
        task: That of the model's head.
        offset: Added to each label that is a class index.
    """

    size: int
    names: Sequence[str] | None
    wordnet_ids: Callable[[int], Sequence[str]]
    task: str = "softmax"
    offset: int = 0

    def index(self, text: str) -> int:  # type: ignore[override]
        """From an index, a name or a WordNet id. Numbers that name classes are names."""
        names = tuple(self.names or ())
        if text in names:
            return find_class(text, names)
        if (number := _number(text)) is not None and number.is_integer():
            return self._numbered(int(number) + self.offset, text, _numeric_names(names))
        # Kaggle's ImageNet table follows an id with its boxes.
        if match := re.fullmatch(r"(n\d{8})(( \d+){4}( \1( \d+){4})*)?", text.lower()):
            known = self.wordnet_ids(self.size)
            if match[1] not in known:
                raise ValueError(f"{match[1]} is not among the model's {self.size} classes.")
            return known.index(match[1])
        return find_class(text, names)

    def _numbered(self, number: int, text: str, by_name: dict[float, int]) -> int:
        if by_name and number not in by_name:
            raise ValueError(f"The model's classes are named by numbers, and none is named {text}.")
        if not by_name and not 0 <= number < self.size:
            hint = " If labels count from 1, give --label-offset -1." if number == self.size else ""
            raise ValueError(
                f"Label {text} is out of range: the model's classes are 0 to {self.size - 1}.{hint}"
            )
        return by_name.get(number, number)

    def label(self, cells: Sequence[str]) -> Any:
        """One image's label from all its cells of a table, or None if they hold none."""
        if self.task == "multilabel":
            on = {index for cell in cells for index in self._several(cell)}
            return tuple(int(index in on) for index in range(self.size))
        read: Any = self._values if self.task == "regression" else self.index
        labels = {read(cell): cell for cell in cells if cell}
        if len(labels) > 1:
            raise ValueError(f"It has the labels {' and '.join(labels.values())}.")
        return next(iter(labels), None)

    def _several(self, cell: str) -> list[int]:
        """Labels that are on, between semicolons or bars, or else between commas or spaces."""
        for pattern in (r"[;|]", r"[;|,]"):
            try:
                return [
                    self.index(part.strip()) for part in re.split(pattern, cell) if part.strip()
                ]
            except ValueError:
                continue
        return [self.index(part) for part in re.split(r"[;|,\s]+", cell) if part]

    def _values(self, cell: str) -> tuple[float | None, ...]:
        values = tuple(map(_number, re.split(r"[;|\s]+", cell)))
        if None in values or len(values) != self.size:
            raise ValueError(f"The label {cell!r} is not {self.size} number(s).")
        return values


def _readable_folders(inputs: Sequence[Input]) -> list[str]:
    found: set[str] = set()
    for item in inputs:
        if item.folder not in found and not is_unreadable(item.path):
            found.add(item.folder)
    return sorted(found)


def _refuse_splits(inputs: Sequence[Input], folders: Sequence[str]) -> None:
    """`data/train/cat` and `data/val/cat` would give the classes "train" and "val"."""
    are_splits = all(name.lower() in TRAIN_SPLITS + TEST_SPLITS for name in folders)
    has_subfolders = any((item.origin or item.path).parent.name != item.folder for item in inputs)
    if are_splits and (has_subfolders or len(folders) > 1):
        raise ValueError(
            f"The folders {some(folders)} are splits of a data set, not classes. Name the one to "
            "use as the input, with a folder for each class inside it."
        )


def labels_from_folders(inputs: Sequence[Input], classes: Classes) -> list[Any]:
    """By each folder's name. Where the model has no names but one class for each folder, the
    folders count in sorted order, as in torchvision's ImageFolder.
    """
    folders = _readable_folders(inputs)
    if not set(folders) <= set(classes.names or ()):
        _refuse_splits(inputs, folders)
    in_order = {name: index for index, name in enumerate(folders)}
    can_count = not classes.names and len(folders) == classes.size and classes.task != "regression"
    try:
        read = classes.index if classes.task != "regression" else lambda name: classes.label([name])
        labels = {name: read(name) for name in folders}
    except ValueError as error:
        if not can_count:
            raise ValueError(
                f"The folder names are not classes. {error} Put the images in one folder for each "
                "class, or give --labels a table."
            ) from error
        labels = in_order
    if can_count and labels != in_order and not classes.offset:
        raise ValueError(
            "The folders' numbers may be class indices, or names that ImageFolder sorted as text. "
            "List them in the model's order in a file, and pass it as --class-names."
        )
    return [labels.get(item.folder) for item in inputs]


def _table_labels(
    path: Path, inputs: Sequence[Input], classes: Classes, column: str | None
) -> tuple[list[Any], str]:
    try:
        cells, source = read_label_table(
            path, [item.origin or item.path for item in inputs], column
        )
    except ValueError:
        if not any(item.origin for item in inputs):
            raise
        cells, source = read_label_table(path, [item.path for item in inputs], column)
    read, labels = cache(classes.label), [None] * len(inputs)
    for number, own in cells.items():
        try:
            labels[number] = read(tuple(own))
        except ValueError as error:
            raise ValueError(f"In {path}, for {inputs[number].path}: {error}") from error
    return labels, source


def labelled(
    inputs: Sequence[Input],
    classes: Classes,
    labels: PathLike,
    column: str | None,
    *,
    may_omit: bool = False,
) -> list[Input]:
    """The inputs with their labels, from the table at `labels`, or from their folders.

    An image without one is refused, or with `may_omit` left out. A file that cannot be read
    gets its own row of the results, and needs none.
    """
    if labels == FOLDERS:
        found, source = labels_from_folders(inputs, classes), "the class folders"
    else:
        found, source = _table_labels(Path(labels), inputs, classes, column)
    pairs = zip(inputs, found, strict=True)
    result = [item._replace(label=label, label_source=source) for item, label in pairs]
    if may_omit:
        return [item for item in result if item.label is not None]
    if missing := list(dropwhile(is_unreadable, (i.path for i in result if i.label is None))):
        raise ValueError(
            f"{labels} has no label for {len(missing)} image(s), such as {missing[0]}."
        )
    return result
