"""Each image's true class, from class folders or from a table as people save it."""

import csv
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from jaxperturb.classes import find_class
from jaxperturb.io.files import PathLike
from jaxperturb.io.images import is_stray
from jaxperturb.io.inputs import NO_LABEL, Input

FOLDERS = "folders"
MAX_TABLE_BYTES = 256 * 2**20
SEPARATORS = ",;\t| "
# A column of labels goes by one of these names, in this order of preference.
_HEADINGS = ("label", "labels", "class", "target", "category", "y")


class Classes(NamedTuple):
    """A model's classes. `wordnet_ids` is called only for ImageNet's folder names."""

    size: int
    names: Sequence[str] | None
    wordnet_ids: Callable[[int], Sequence[str]]

    def indices(self, labels: Sequence[str]) -> dict[str, int]:
        """Labels are indices, names or WordNet ids. Names that look like numbers come first."""
        names = list(self.names or ())
        if set(labels) <= set(names):
            return {label: find_class(label, names) for label in set(labels)}
        return {label: self._index(label) for label in dict.fromkeys(labels)}

    def _index(self, label: str) -> int:
        # Spreadsheets and NumPy write whole numbers as 2.0, 2,0 or 2.000e+00. 1,000 is not 1.
        is_number = re.fullmatch(r"[-+]?\d+(\.\d*|,00?)?([eE][-+]?\d{1,2})?", label)
        if is_number and (number := float(label.replace(",", "."))).is_integer():
            if not 0 <= number < self.size:
                raise ValueError(
                    f"Label {label} is out of range: the model's classes are 0 to {self.size - 1}."
                )
            return int(number)
        if re.fullmatch(r"[nN]\d{8}", label) and label not in (self.names or ()):
            known = self.wordnet_ids(self.size)
            if label.lower() not in known:
                raise ValueError(f"{label} is not among the model's {self.size} classes.")
            return known.index(label.lower())
        return find_class(label, self.names)


def labels_from_folders(inputs: Sequence[Input], classes: Classes) -> list[int]:
    """By each folder's name. Where the model has no names but one class for each folder, the
    folders count in sorted order, as in torchvision's ImageFolder.
    """
    with_images: set[str] = set()
    for item in inputs:
        if item.folder not in with_images and not is_stray(item.path):
            with_images.add(item.folder)
    folders = [item.folder for item in inputs if item.folder in with_images]
    distinct = sorted(set(folders))
    in_order = {name: index for index, name in enumerate(distinct)}
    can_count = not classes.names and len(distinct) == classes.size
    try:
        indices = classes.indices(folders)
    except ValueError as error:
        if not can_count:
            raise ValueError(
                f"The folder names are not classes. {error} Put the images in one folder for each "
                "class, or give --labels a table."
            ) from error
        indices = in_order
    if can_count and indices != in_order:
        raise ValueError(
            "The folders' numbers may be class indices, or names that ImageFolder sorted as text. "
            "List them in the model's order in a file, and pass it as --class-names."
        )
    return [indices.get(item.folder, NO_LABEL) for item in inputs]


def _path_key(text: str) -> str:
    """The same for Windows' separators and letter case, and for macOS's decomposed accents."""
    return posixpath.normpath(normalize("NFC", text).replace("\\", "/").casefold())


def _endings(path: Path) -> Iterator[str]:
    """The ways in which a table may name a file: any end of its path, with or without a suffix."""
    parts = _path_key(str(path.absolute())).split("/")
    for first in range(len(parts)):
        ending = "/".join(parts[first:])
        yield from (ending, posixpath.splitext(ending)[0])


class _Table(NamedTuple):
    """A reading of the file with one separator, and its column that names the most images."""

    rows: list[list[str]]
    file_column: int
    named: int
    is_clear: bool


def _read(lines: Sequence[str], separator: str, known: set[str]) -> _Table:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    named: defaultdict[int, set[str]] = defaultdict(set)
    for row in rows:
        for index, key in enumerate(map(_path_key, row)):
            if key in known:
                named[index].add(key)
    # Numbered files can be mistaken for class indices, so a heading must settle which is which.
    numeric = {index for index, keys in named.items() if all(map(str.isdecimal, keys))}
    headed = {_heading_in(row, _HEADINGS) for row in rows[:20]}
    counts = {index: len(named[index]) for index in sorted(named.keys() - (numeric & headed))}
    most = max(counts.values(), default=0)
    best = [index for index in counts if counts[index] == most] or [0]
    chosen = min(best, key=numeric.__contains__)
    return _Table(rows, chosen, most, chosen not in numeric or len(best) == 1)


def _heading_in(row: Sequence[str], headings: Sequence[str]) -> int | None:
    """The column of the first of `headings` that the row has. A row of one cell is a title."""
    cells = [cell.casefold() for cell in row] if sum(map(bool, row)) > 1 else []
    return next((cells.index(heading) for heading in headings if heading in cells), None)


def _label_column(
    path: Path, above: list[list[str]], rows: list[list[str]], file_column: int, wanted: str | None
) -> int:
    for row in reversed(above):
        column = _heading_in(row, [wanted.casefold()] if wanted else _HEADINGS)
        if column is not None and column != file_column:
            return column
    if wanted:
        raise ValueError(f"{path} has no column named {wanted!r}.")
    filled = {column for row in rows for column, cell in enumerate(row) if cell} - {file_column}
    if len(filled) != 1:
        raise ValueError(
            f"{path} has {len(filled)} columns beside the file names, and none is headed 'label'. "
            "Head one so, or name it with --label-column."
        )
    return filled.pop()


def labels_from_table(
    path: Path, inputs: Sequence[Input], classes: Classes, column: str | None = None
) -> list[int]:
    """From rows of a file and its label. Titles, blanks and other files' rows are passed over."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(
            f"{path} is over {MAX_TABLE_BYTES >> 20} MB, too large for a table of labels."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    owners: defaultdict[str, set[int]] = defaultdict(set)
    for number, item in enumerate(inputs):
        for ending in _endings(item.path):
            owners[ending].add(number)
    try:
        readings = (_read(lines, separator, set(owners)) for separator in SEPARATORS)
        table = max(readings, key=lambda reading: reading.named)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}.") from None
    keys = [_path_key("".join(row[table.file_column :][:1])) for row in table.rows]
    matches = [line for line, key in enumerate(keys) if key in owners]
    if not matches:
        raise ValueError(f"No column of {path} names any of the images, such as {inputs[0].path}.")
    if not table.is_clear:
        raise ValueError(
            f"Either of two columns in {path} could name the numbered files. Head one 'label'."
        )
    rows = [table.rows[line] for line in matches]
    label_column = _label_column(path, table.rows[: matches[0]], rows, table.file_column, column)

    given: dict[int, list[str]] = defaultdict(list)
    for line, row in zip(matches, rows, strict=True):
        first, *others = sorted(owners[keys[line]])
        if others:
            raise ValueError(
                f"{row[table.file_column]!r} in {path} could be {inputs[first].path} or "
                f"{inputs[others[0]].path}. Give its folder too."
            )
        given[first] += filter(None, row[label_column:][:1])
    unlabelled = (item.path for number, item in enumerate(inputs) if not given[number])
    # A stray file that is no image gets its own row of the results, and needs no label.
    if missing := list(dropwhile(is_stray, unlabelled)):
        raise ValueError(f"{path} has no label for {len(missing)} image(s), such as {missing[0]}.")
    try:
        indices = classes.indices([label for labels in given.values() for label in labels])
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from error
    for number, labels in given.items():
        if len({indices[label] for label in labels}) > 1:
            raise ValueError(
                f"{path} gives {inputs[number].path} the labels {' and '.join(labels)}."
            )
    return [indices[own[0]] if (own := given[n]) else NO_LABEL for n in range(len(inputs))]


def labelled(
    inputs: Sequence[Input], classes: Classes, labels: PathLike, column: str | None
) -> list[Input]:
    """The inputs with their labels, from the table at `labels`, or from their folders."""
    if labels == FOLDERS:
        found = labels_from_folders(inputs, classes)
    else:
        found = labels_from_table(Path(labels), inputs, classes, column)
    return [item._replace(label=label) for item, label in zip(inputs, found, strict=True)]
