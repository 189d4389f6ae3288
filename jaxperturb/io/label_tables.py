"""Finding each image's label in a table as people save it.

The rules are few. One column names the images. The label's column is the one that is asked for, or
the one with a heading that means a label, or else the only other one. Any doubt is refused.
"""

import csv
import mimetypes
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

MAX_TABLE_BYTES = 256 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = ",;\t| "
# Headings without their spaces and underscores. The first that a table has is taken.
_LABEL_HEADINGS = (
    *("label", "labels", "truelabel", "class", "classid", "classname"),
    *("target", "category", "y"),
)
_OTHER_HEADINGS = ("index", "idx", "id", "unnamed:0", "fold", "split", "set", "width", "height")
_LOOK_ALIKES = str.maketrans("\\\N{NO-BREAK SPACE}", "/ ")
Row = list[str]


def path_key(text: str) -> str:
    """The same for Windows' separators and letter case, and for macOS's decomposed accents."""
    return posixpath.normpath(normalize("NFC", text).translate(_LOOK_ALIKES).casefold())


def _endings(path: Path) -> Iterator[str]:
    """The ways in which a table may name a file: any end of its path, with or without a suffix."""
    parts = path_key(str(path.absolute())).split("/")
    for first in range(len(parts)):
        ending = "/".join(parts[first:])
        yield from (ending, posixpath.splitext(ending)[0])


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell.casefold())


def _label_heading(row: Row, wanted: str | None, file_column: int = -1) -> int | None:
    """The column that this row heads as the label's. A row of one cell is a title."""
    headings = ["" if at == file_column else _heading(cell) for at, cell in enumerate(row)]
    known = [_heading(wanted)] if wanted else list(_LABEL_HEADINGS)
    if "x" in headings and not wanted:
        known.remove("y")  # a box's corner
    found = (headings.index(name) for name in known if name in headings)
    return next(found, None) if sum(map(bool, row)) > 1 else None


class _Reading(NamedTuple):
    """The file with one separator, and the columns that name the most images."""

    separator: str
    rows: list[Row]
    named: int
    file_columns: list[int]


def _read(lines: Sequence[str], separator: str, known: set[str], wanted: str | None) -> _Reading:
    rows = []
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        rows.append(row := [cell.strip() for cell in cells])
        while row and not row[-1]:
            row.pop()
    named: defaultdict[int, set[str]] = defaultdict(set)
    for row in rows:
        for column, key in enumerate(map(path_key, row)):
            if key in known:
                named[column].add(key)
    # Numbered files can be mistaken for class indices, so a heading must settle which is which.
    numeric = {column for column, keys in named.items() if all(map(str.isdecimal, keys))}
    for column in numeric & {_label_heading(row, wanted) for row in rows[:20]}:
        del named[column]
    most = max(map(len, named.values()), default=0)
    best = sorted(column for column in named if len(named[column]) == most)
    return _Reading(separator, rows, most, [c for c in best if c not in numeric][:1] or best)


def _label_cells(
    path: Path, table: _Reading, first: int, rows: list[Row], wanted: str | None
) -> tuple[list[str], str]:
    """The label in each of the images' `rows`, which begin at line `first`, and its column."""
    above, file_column, width = table.rows[:first], table.file_columns[0], max(map(len, rows))
    for header in reversed(above):
        if len(header) == width - 1 and file_column > 0 and header[0]:
            header = ["", *header]  # R gives its row names no heading
        if (column := _label_heading(header, wanted, file_column)) is None:
            continue
        ends_line = table.separator == " " and column == len(header) - 1
        if width > len(header) and not ends_line:
            raise ValueError(
                f"{path} has {len(header)} headings for rows of {width} cells, so it is unclear "
                f"which cell is {header[column]!r}. Head every column, and quote names with a "
                f"{table.separator!r}."
            )
        end = None if ends_line else column + 1
        return [" ".join(row[column:end]) for row in rows], f"column {header[column]!r}"
    if wanted:
        raise ValueError(f"{path} has no column named {wanted!r}.")

    filled = sorted({at for row in rows for at, cell in enumerate(row) if cell} - {file_column})
    after_file = [cell for row in rows for cell in row[file_column + 1 :]]
    if table.separator == " " and file_column == 0 and not any(c[:1].isdigit() for c in after_file):
        return [" ".join(row[1:]) for row in rows], "the rest of each line"  # "a.png tiger shark"
    if len(filled) != 1:
        raise ValueError(
            f"{path} has {len(filled)} columns beside the file names, and none is headed 'label'. "
            "Head one so, or name it with --label-column."
        )
    (column,) = filled
    for header in (
        row for row in above if len(row) > max(column, file_column) and row[file_column]
    ):
        if _heading(header[column]) in _OTHER_HEADINGS or (column == 0 and not header[0]):
            raise ValueError(
                f"The only other column of {path} is headed {header[column]!r}, which is no label. "
                "If it is one, head it 'label'."
            )
    return ["".join(row[column : column + 1]) for row in rows], f"column {column + 1}"


def _refuse_missing_files(
    path: Path, rows: list[Row], names: list[str], matches: list[int]
) -> None:
    """Above the first match, only an image's suffix tells a file from a heading."""
    for line in sorted(set(range(len(rows))).difference(matches)):
        is_row = line > matches[0] and len(rows[line]) > 1 and names[line]
        if is_row or str(mimetypes.guess_type(names[line])[0]).startswith("image/"):
            raise ValueError(
                f"{path} names {names[line]!r}, which is no image in or below its folder. To take "
                "the images that are there, name the folder, and give the table as --labels."
            )


def read_label_table(
    path: Path, images: Sequence[Path], wanted: str | None = None, *, is_source: bool = False
) -> tuple[dict[int, list[str]], str]:
    """The label cells of each image that the table names, by its position, and their column.

    Titles and blank rows are passed over. So are the rows of other files, unless the table
    `is_source` of the images: it must then lose none.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(
            f"{path} is over {MAX_TABLE_BYTES >> 20} MB, too large for a table of labels."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    owners: defaultdict[str, set[int]] = defaultdict(set)
    for number, image in enumerate(images):
        for ending in _endings(image):
            owners[ending].add(number)
    try:
        readings = (_read(lines, separator, set(owners), wanted) for separator in _SEPARATORS)
        table = max(readings, key=lambda reading: reading.named)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}.") from None
    if not table.named:
        raise ValueError(f"No column of {path} names any of the images, such as {images[0]}.")
    if len(table.file_columns) > 1:
        raise ValueError(
            f"Either of two columns in {path} could name the numbered files. Head one 'label'."
        )

    names = ["".join(row[table.file_columns[0] :][:1]) for row in table.rows]
    matches = [line for line, name in enumerate(names) if path_key(name) in owners]
    if is_source:
        _refuse_missing_files(path, table.rows, names, matches)
    cells, column = _label_cells(path, table, matches[0], [table.rows[n] for n in matches], wanted)
    given: dict[int, list[str]] = defaultdict(list)
    for line, cell in zip(matches, cells, strict=True):
        first, *others = numbers = sorted(owners[path_key(names[line])])
        if rivals := [number for number in others if images[number] != images[first]]:
            raise ValueError(
                f"{names[line]!r} in {path} could be {images[first]} or {images[rivals[0]]}. Give "
                "its folder too."
            )
        for number in numbers:
            given[number].append(cell)
    return dict(given), f"{column} of {path}"
