"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxperturb.io.files import replacing

Rows = Iterable[Mapping[str, object]]


def _escaped(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return f"'{value}"
    return value


def append_rows(path: Path, columns: Sequence[str], rows: Rows) -> None:
    """Add rows to the end of a CSV file."""
    with open(path, "a", newline="", encoding="utf-8", errors="backslashreplace") as file:
        cells = ({name: _escaped(value) for name, value in row.items()} for row in rows)
        csv.DictWriter(file, columns).writerows(cells)


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> None:
    """Write a CSV file with a header, replacing any earlier file in one step."""
    header = {name: name for name in columns}
    with replacing(path) as temporary:
        append_rows(temporary, columns, [header])
        append_rows(temporary, columns, rows)
