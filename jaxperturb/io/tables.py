"""Writing CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxperturb.io.files import replacing

Rows = Iterable[Mapping[str, Any]]


def spreadsheet_cell(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return f"'{value}"
    return value


def append_rows(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with open(path, "a", newline="", encoding="utf-8", errors="backslashreplace") as file:
        cells = ({name: spreadsheet_cell(value) for name, value in row.items()} for row in rows)
        csv.DictWriter(file, columns).writerows(cells)


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(b"")
        append_rows(temporary, columns, [dict(zip(columns, columns, strict=True))])
        append_rows(temporary, columns, rows)
