"""Each image's true label, from the text that class folders or a table give for it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile
from pathlib import Path

from jaxperturb.checks import some
from jaxperturb.io.files import PathLike
from jaxperturb.io.images import is_unreadable
from jaxperturb.io.inputs import Input, Label
from jaxperturb.io.label_tables import read_label_table
from jaxperturb.model.classes import find_class

# The value of `labels` that takes each image's class from the name of its folder.
FOLDERS = "folders"
TEST_SPLITS = ("test", "testing", "val", "valid", "validation")
TRAIN_SPLITS = ("train", "training")

# Returns the WordNet ids, such as n01440764, of a model with so many ImageNet classes.
WordnetIds = Callable[[int], Sequence[str]]

# Spreadsheets and NumPy write 2 as 2.0, 2,0 or 2.000e+00. A comma before exactly three digits may
# separate thousands, so 1,000 is not read as a number.
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,\d\d?|,\d{4,})?|\.\d+)([eE][-+]?\d{1,2})?")
# Kaggle's ImageNet table follows an id with a box of four numbers, and repeats it for each box.
_WORDNET_ID = re.compile(r"(n\d{8})(( \d+){4}( \1( \d+){4})*)?")


def _parse_number(text: str) -> float | None:
    """Return the number that the text spells, or None if it is not one."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


@cache
def _classes_named_by_numbers(names: tuple[str, ...]) -> dict[float, int]:
    """Map each class name that is a number to the index of its class."""
    numbers = map(_parse_number, names)
    return {number: index for index, number in enumerate(numbers) if number is not None}


@dataclass(frozen=True)
class Classes:
    """Reads labels for a model's outputs from text.

    Attributes:
        size: The number of outputs.
        names: Their names, or None if the model has none.
        wordnet_ids: Called only when a label looks like a WordNet id.
        task: The task of the model's head.
        offset: Added to each label that is a class index.
    """

    size: int
    names: Sequence[str] | None
    wordnet_ids: WordnetIds
    task: str = "softmax"
    offset: int = 0

    def index(self, text: str) -> int:
        """Return the class that the text stands for: an index, a name or a WordNet id.

        If the model's classes are named by numbers, a number is read as a name.
        """
        names = tuple(self.names or ())
        if text in names:
            return find_class(text, names)
        number = _parse_number(text)
        if number is not None and number.is_integer():
            return self._index_of_number(int(number) + self.offset, text, names)
        if match := _WORDNET_ID.fullmatch(text.lower()):
            ids = self.wordnet_ids(self.size)
            if match[1] not in ids:
                raise ValueError(f"{match[1]} is not among the model's {self.size} classes.")
            return ids.index(match[1])
        return find_class(text, names)

    def _index_of_number(self, number: int, text: str, names: tuple[str, ...]) -> int:
        if by_name := _classes_named_by_numbers(names):
            if number not in by_name:
                raise ValueError(
                    f"The model's classes are named by numbers, and none is named {text}."
                )
            return by_name[number]
        if not 0 <= number < self.size:
            hint = " If labels count from 1, give `label_offset=-1`." if number == self.size else ""
            raise ValueError(
                f"Label {text} is out of range: the model's classes are 0 to {self.size - 1}.{hint}"
            )
        return number

    def label(self, cells: Sequence[str]) -> Label | None:
        """Return one image's label from all its cells in a table, or None if they are empty.

        For a multi-label model, empty cells mean that no class is present.
        """
        if self.task == "multilabel":
            present = {index for cell in cells for index in self._indices(cell)}
            return tuple(int(index in present) for index in range(self.size))
        cell_by_label = {self._single_label(cell): cell for cell in cells if cell}
        if len(cell_by_label) > 1:
            raise ValueError(f"It has the labels {' and '.join(cell_by_label.values())}.")
        return next(iter(cell_by_label), None)

    def _single_label(self, cell: str) -> Label:
        """Read a class, or a regression's values."""
        if self.task != "regression":
            return self.index(cell)
        numbers = [_parse_number(part) for part in re.split(r"[;|\s]+", cell)]
        if None in numbers or len(numbers) != self.size:
            raise ValueError(f"The label {cell!r} is not {self.size} number(s).")
        return tuple(number for number in numbers if number is not None)

    def _indices(self, cell: str) -> list[int]:
        """Read a list of classes, between semicolons or bars, or else commas, or else spaces.

        Names can hold commas and spaces, so the cell is split at those only if it must be.
        """

        def split_at(separators: str) -> list[int]:
            parts = [part.strip() for part in re.split(separators, cell)]
            return [self.index(part) for part in parts if part]

        for separators in (r"[;|]", r"[;|,]"):
            try:
                return split_at(separators)
            except ValueError:
                continue
        return split_at(r"[;|,\s]")


def _folders_with_images(inputs: Sequence[Input]) -> list[str]:
    """List, in sorted order, the folders that hold at least one readable image."""
    folders: set[str] = set()
    for item in inputs:
        if item.folder not in folders and not is_unreadable(item.path):
            folders.add(item.folder)
    return sorted(folders)


def _refuse_splits(inputs: Sequence[Input], folders: Sequence[str]) -> None:
    """Raise for `data/train/cat` and `data/val/cat`, whose classes would be "train" and "val"."""
    are_splits = all(name.lower() in TRAIN_SPLITS + TEST_SPLITS for name in folders)
    has_subfolders = any((item.origin or item.path).parent.name != item.folder for item in inputs)
    if are_splits and (has_subfolders or len(folders) > 1):
        raise ValueError(
            f"The folders {some(folders)} are splits of a data set, not classes. Name the one to "
            "use as the input, with a folder for each class inside it."
        )


def labels_from_folders(inputs: Sequence[Input], classes: Classes) -> list[Label | None]:
    """Return each input's label from the name of its folder.

    If the model has no class names and one class for each folder, the folders are numbered in
    sorted order, as in torchvision's ImageFolder.
    """
    folders = _folders_with_images(inputs)
    if not set(folders) <= set(classes.names or ()):
        _refuse_splits(inputs, folders)
    is_regression = classes.task == "regression"
    by_order = {name: index for index, name in enumerate(folders)}
    can_use_order = not classes.names and len(folders) == classes.size and not is_regression
    labels: Mapping[str, Label | None]
    try:
        labels = {
            name: classes.label([name]) if is_regression else classes.index(name)
            for name in folders
        }
    except ValueError as error:
        if not can_use_order:
            raise ValueError(
                f"The folder names are not classes. {error} Put the images in one folder for each "
                "class, or give `labels` a table."
            ) from error
        labels = by_order
    if can_use_order and labels != by_order and not classes.offset:
        raise ValueError(
            "The folders' numbers may be class indices, or names that ImageFolder sorted as text. "
            "List them in the model's order, and give the model that list with `class_names`."
        )
    return [labels.get(item.folder) for item in inputs]


def _labels_from_cells(
    table: Path, inputs: Sequence[Input], cells: Mapping[int, Sequence[str]], classes: Classes
) -> list[Label | None]:
    """Return each input's label, from the `cells` that a table has for the input's position."""
    read = cache(classes.label)  # many images have the same cells
    labels: list[Label | None] = [None] * len(inputs)
    for position, image_cells in cells.items():
        try:
            labels[position] = read(tuple(image_cells))
        except ValueError as error:
            raise ValueError(f"In {table}, for {inputs[position].path}: {error}") from error
    return labels


def _find_cells(
    table: Path, inputs: Sequence[Input], column: str | None
) -> tuple[dict[int, list[str]], str]:
    """Read a table that names saved images by their origins, or else by their own paths."""
    try:
        return read_label_table(table, [item.origin or item.path for item in inputs], column)
    except ValueError:
        if not any(item.origin for item in inputs):
            raise
        return read_label_table(table, [item.path for item in inputs], column)


def _with_labels(
    inputs: Sequence[Input], labels: Sequence[Label | None], source: str
) -> list[Input]:
    pairs = zip(inputs, labels, strict=True)
    return [item._replace(label=label, label_source=source) for item, label in pairs]


def _refuse_unlabelled(inputs: Sequence[Input], labels: PathLike) -> None:
    """Raise if an image has no label. An unreadable file needs none, as it gets no result."""
    unlabelled = (item for item in inputs if item.label is None)
    # The check decodes each file, so it stops at the first readable one.
    missing = list(dropwhile(lambda i: i.pixels is None and is_unreadable(i.path), unlabelled))
    if missing:
        raise ValueError(
            f"{labels} has no label for {len(missing)} image(s), such as {missing[0].path}."
        )


def labelled(
    inputs: Sequence[Input],
    classes: Classes,
    labels: PathLike,
    column: str | None,
    *,
    may_omit: bool = False,
) -> list[Input]:
    """Return the inputs with their labels.

    Args:
        inputs: The images.
        classes: Reads the labels for the model.
        labels: A table, or "folders".
        column: The heading of the table's label column. None finds it.
        may_omit: Leave out the images that have no label. Otherwise they raise an error.
    """
    if labels == FOLDERS:
        inputs = _with_labels(inputs, labels_from_folders(inputs, classes), "the class folders")
    else:
        table = Path(labels)
        cells, source = _find_cells(table, inputs, column)
        inputs = _with_labels(inputs, _labels_from_cells(table, inputs, cells, classes), source)
    if may_omit:
        return [item for item in inputs if item.label is not None]
    _refuse_unlabelled(inputs, labels)
    return inputs


def listed_in(
    table: Path, candidates: Sequence[Input], classes: Classes | None, column: str | None
) -> list[Input]:
    """Return the candidates that a table names, with its labels unless `classes` is None.

    A row that names none of the candidates raises an error.
    """
    paths = [item.path for item in candidates]
    cells, source = read_label_table(table, paths, column, is_source=True)
    if classes is None:
        return [candidates[position] for position in sorted(cells)]
    labels = _labels_from_cells(table, candidates, cells, classes)
    candidates = _with_labels(candidates, labels, source)
    inputs = [candidates[position] for position in sorted(cells)]
    _refuse_unlabelled(inputs, table)
    return inputs
