"""Finding each image's label in a table, in the many forms in which people save one.

The rules are few. One column names the images. The label's column is the one that is asked for, or
the one with a heading that means a label, or else the only other one. Any doubt raises an error.
"""

import csv
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from jaxperturb.io.inputs import has_image_type

MAX_TABLE_BYTES = 256 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_SEPARATORS = ",;\t| "
# Headings that mean a label, as `_heading_key` gives them. The first that a table has is taken.
_LABEL_HEADINGS = (
    "label",
    "labels",
    "truelabel",
    "class",
    "classid",
    "classname",
    "target",
    "category",
    "y",
)
# Headings of columns that are certainly not labels.
_OTHER_HEADINGS = ("index", "idx", "id", "unnamed:0", "fold", "split", "set", "width", "height")
# Before the images' rows are known, a header is looked for in this many first rows.
_MAX_HEADER_ROWS = 20
_LOOK_ALIKES = str.maketrans("\\\N{NO-BREAK SPACE}", "/ ")

Row = list[str]


def path_key(text: str) -> str:
    """Normalise a path, so that separators, letter case and macOS's accents make no difference."""
    return posixpath.normpath(normalize("NFC", text).translate(_LOOK_ALIKES).casefold())


def path_endings(path: Path) -> Iterator[str]:
    """Yield the `path_key` of each end of a path, from the absolute path to the file's name."""
    parts = path_key(str(path.absolute())).split("/")
    for first in range(len(parts)):
        yield "/".join(parts[first:])


def _positions_by_name(images: Sequence[Path]) -> dict[str, set[int]]:
    """Map each name that a table may use to the positions of the images that it fits.

    A name is any end of an image's path, with or without the suffix.
    """
    positions = defaultdict(set)
    for position, image in enumerate(images):
        for ending in path_endings(image):
            positions[ending].add(position)
            positions[posixpath.splitext(ending)[0]].add(position)
    return dict(positions)


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _heading_key(cell: str) -> str:
    """Normalise a heading, so that "True Label" and "true_label" are the same."""
    return re.sub(r"[\s_-]", "", cell.casefold())


def _headed_label_column(
    row: Row, wanted: str | None, file_column: int | None = None
) -> int | None:
    """Return the label's column if this row is a header that names one, and else None."""
    is_title = sum(bool(cell) for cell in row) < 2
    if is_title:
        return None
    headings = [
        "" if column == file_column else _heading_key(cell) for column, cell in enumerate(row)
    ]
    candidates = [_heading_key(wanted)] if wanted else list(_LABEL_HEADINGS)
    if "x" in headings and not wanted:
        candidates.remove("y")  # beside "x", it is a box's corner
    return next((headings.index(name) for name in candidates if name in headings), None)


class _Table(NamedTuple):
    """A file as it reads with one separator.

    Attributes:
        image_count: The most images that any one column names.
        file_columns: The columns that name so many. There are several only if it is unclear
            which is meant.
    """

    separator: str
    rows: list[Row]
    image_count: int
    file_columns: list[int]


def _parse(
    lines: Sequence[str], separator: str, image_names: Container[str], wanted: str | None
) -> _Table:
    """Split the lines at `separator`, and find the column that names the images."""
    rows = []
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        row = [cell.strip() for cell in cells]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
    names_in: defaultdict[int, set[str]] = defaultdict(set)
    for row in rows:
        for column, key in enumerate(map(path_key, row)):
            if key in image_names:
                names_in[column].add(key)
    # Numbered files can be mistaken for class indices, so a heading must settle which is which.
    numeric = {column for column, names in names_in.items() if all(map(str.isdecimal, names))}
    label_columns = {_headed_label_column(row, wanted) for row in rows[:_MAX_HEADER_ROWS]}
    for column in numeric & label_columns:
        del names_in[column]
    image_count = max(map(len, names_in.values()), default=0)
    best = sorted(column for column, names in names_in.items() if len(names) == image_count)
    with_text = [column for column in best if column not in numeric]
    return _Table(separator, rows, image_count, with_text[:1] or best)


def _read_table(path: Path, image_names: Container[str], wanted: str | None) -> _Table:
    """Read a file with the separator at which one column names the most images."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(
            f"{path} is over {MAX_TABLE_BYTES >> 20} MB, too large for a table of labels."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    try:
        tables = (_parse(lines, separator, image_names, wanted) for separator in _SEPARATORS)
        return max(tables, key=lambda table: table.image_count)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table: {error}.") from None


class _LabelColumn(NamedTuple):
    """The label's cell in each row that names an image, and the column in words."""

    cells: list[str]
    description: str


def _column_by_heading(
    path: Path, table: _Table, rows_above: list[Row], image_rows: list[Row], wanted: str | None
) -> _LabelColumn | None:
    """Take the label's column from the nearest header above the images' rows, if there is one."""
    file_column = table.file_columns[0]
    width = max(map(len, image_rows))
    for header in reversed(rows_above):
        if len(header) == width - 1 and file_column > 0 and header[0]:
            header = ["", *header]  # R gives its row names no heading
        column = _headed_label_column(header, wanted, file_column)
        if column is None:
            continue
        description = f"column {header[column]!r}"
        if table.separator == " " and column == len(header) - 1:
            # The label ends the line, so it may have several words.
            return _LabelColumn([" ".join(row[column:]) for row in image_rows], description)
        if width > len(header):
            raise ValueError(
                f"{path} has {len(header)} headings for rows of {width} cells, so it is unclear "
                f"which cell is {header[column]!r}. Head every column, and quote names with a "
                f"{table.separator!r}."
            )
        return _LabelColumn([_cell(row, column) for row in image_rows], description)
    if wanted:
        raise ValueError(f"{path} has no column named {wanted!r}.")
    return None


def _only_other_column(
    path: Path, table: _Table, rows_above: list[Row], image_rows: list[Row]
) -> _LabelColumn:
    """Take the one column beside the file names, in a table that has no heading for the label."""
    file_column = table.file_columns[0]
    if table.separator == " " and file_column == 0:
        has_numbers = any(cell[:1].isdigit() for row in image_rows for cell in row[1:])
        if not has_numbers:  # such as "a.png tiger shark"
            return _LabelColumn([" ".join(row[1:]) for row in image_rows], "the rest of each line")
    filled = {column for row in image_rows for column, cell in enumerate(row) if cell}
    others = filled - {file_column}
    if len(others) != 1:
        raise ValueError(
            f"{path} has {len(others)} columns beside the file names, and none is headed 'label'. "
            "Head one so, or name it with `label_column`."
        )
    (column,) = others
    headers = [row for row in rows_above if len(row) > column and _cell(row, file_column)]
    for header in headers:
        is_row_number = column == 0 and not header[0]  # as pandas writes it
        if is_row_number or _heading_key(header[column]) in _OTHER_HEADINGS:
            raise ValueError(
                f"The only other column of {path} is headed {header[column]!r}, which is no label. "
                "If it is one, head it 'label'."
            )
    return _LabelColumn([_cell(row, column) for row in image_rows], f"column {column + 1}")


def _refuse_missing_files(
    path: Path, rows: list[Row], names: list[str], image_lines: list[int]
) -> None:
    """Raise if a line outside `image_lines` seems to name a file.

    Above the first image, only an image's suffix tells a file's name from a heading.
    """
    for line in sorted(set(range(len(rows))).difference(image_lines)):
        is_data_row = line > image_lines[0] and len(rows[line]) > 1 and names[line] != ""
        if is_data_row or has_image_type(names[line]):
            raise ValueError(
                f"{path} names {names[line]!r}, which is no image in or below its folder. To take "
                "the images that are there, name the folder, and give the table as `labels`."
            )


def read_label_table(
    path: Path, images: Sequence[Path], wanted: str | None = None, *, is_source: bool = False
) -> tuple[dict[int, list[str]], str]:
    """Find the label cells of each image that a table names. Titles and blank rows are skipped.

    Args:
        path: The table.
        images: The files that it may name.
        wanted: The heading of the label's column. None finds the column by this module's rules.
        is_source: Whether the table chooses the images. A row that names none of `images` then
            raises an error. Otherwise it is skipped.

    Returns:
        The cells of each image that is named, by its position in `images`, and where they are
        from, in words. An image has a cell for each row that names it.
    """
    positions_by_name = _positions_by_name(images)
    table = _read_table(path, positions_by_name, wanted)
    if not table.image_count:
        raise ValueError(f"No column of {path} names any of the images, such as {images[0]}.")
    if len(table.file_columns) > 1:
        raise ValueError(
            f"Either of two columns in {path} could name the numbered files. Head one 'label'."
        )

    names = [_cell(row, table.file_columns[0]) for row in table.rows]
    image_lines = [line for line, name in enumerate(names) if path_key(name) in positions_by_name]
    if is_source:
        _refuse_missing_files(path, table.rows, names, image_lines)
    rows_above = table.rows[: image_lines[0]]
    image_rows = [table.rows[line] for line in image_lines]
    column = _column_by_heading(path, table, rows_above, image_rows, wanted)
    if column is None:
        column = _only_other_column(path, table, rows_above, image_rows)

    cells_by_position: dict[int, list[str]] = defaultdict(list)
    for line, cell in zip(image_lines, column.cells, strict=True):
        positions = sorted(positions_by_name[path_key(names[line])])
        first = images[positions[0]]
        for position in positions:
            if images[position] != first:
                raise ValueError(
                    f"{names[line]!r} in {path} could be {first} or {images[position]}. Give its "
                    "folder too."
                )
            cells_by_position[position].append(cell)
    return dict(cells_by_position), f"{column.description} of {path}"
