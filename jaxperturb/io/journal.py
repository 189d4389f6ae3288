"""The record of finished batches, from which a run's table, summary and report are derived."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np


class Record(TypedDict):
    """One input.

    Attributes:
        checksum: Of the input's bytes.
        files: The size of each file that was written for it, by its path in the run.
        preview: The strip that holds its preview, its place there, and the strip's length.
    """

    row: dict[str, Any]
    checksum: int | None
    files: dict[str, int]
    preview: tuple[str, int, int] | None
    details: Sequence[Any]


def plain(value: Any) -> Any:
    """For JSON. A float32 keeps its own short digits, which read back to the same float32."""
    if isinstance(value, np.floating):
        return float(str(value))
    return np.asarray(value).tolist()


class Journal:
    """A file for each host, with a line of JSON for each batch.

    A line is written after its files. One that a crash has torn is not JSON, and does not count.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def append(self, rank: int, batch: int, records: Sequence[Record]) -> None:
        line = json.dumps({"batch": batch, "time": time.time(), "records": records}, default=plain)
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / f"host-{rank}.jsonl", "a", encoding="ascii") as file:
            file.write(f"\n{line}")  # the line before may be torn

    def _places(self) -> dict[int, tuple[float, Path, int]]:
        """Where each batch's latest line is."""
        places: dict[int, tuple[float, Path, int]] = {}
        for path in self.folder.glob("host-*.jsonl"):
            with open(path, "rb") as file:
                for line in file:
                    try:
                        entry = json.loads(line)
                    except ValueError:
                        continue
                    place = entry["time"], path, file.tell() - len(line)
                    places[entry["batch"]] = max(place, places.get(entry["batch"], place))
        return places

    def batches(self) -> Iterator[tuple[int, list[Record]]]:
        """In order, with one in memory at a time."""
        for number, (_, path, offset) in sorted(self._places().items()):
            with open(path, "rb") as file:
                file.seek(offset)
                records = json.loads(file.readline())["records"]
            yield number, records

    def records(self) -> Iterator[Record]:
        return (record for _, records in self.batches() for record in records)

    def rows(self) -> Iterator[dict[str, Any]]:
        return (record["row"] for record in self.records())
