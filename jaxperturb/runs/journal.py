"""The record of finished batches, from which a run's table, summary and report are derived."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from jaxperturb.io.layout import JOURNAL, SUBFOLDERS, files_for


class Record(TypedDict):
    """One input. Format 1 lacks the fields that are not required.

    Attributes:
        checksum: Of the input's bytes.
        files: The size of each file that was written for it, by its path in the run.
        checksums: Those of the same files.
        preview: The strip that holds its preview, its place there, and the strip's length.
        label, folder, origin: The input's own, for a later run on the images that this one saves.
    """

    row: dict[str, Any]
    checksum: int | None
    files: dict[str, int]
    preview: tuple[str, int, int] | None
    details: Sequence[Any]
    checksums: NotRequired[dict[str, int | None]]
    label: NotRequired[Any]
    folder: NotRequired[str]
    origin: NotRequired[str | None]


def plain(value: Any) -> Any:
    """For JSON. A float32 keeps its own short digits, which read back to the same float32."""
    if isinstance(value, np.floating):
        return float(str(value))
    return np.asarray(value).tolist()


class Journal:
    """A file for each host, with two lines of JSON for each batch.

    The first names its inputs, before any of their files is written, and the second has their
    records, after the last. A line that a crash has torn is not JSON, and does not count.

    Args:
        run: Marks the lines of a run with these settings. With it, any other run's are refused.
    """

    def __init__(self, run_folder: Path, run: str | None = None) -> None:
        self.folder, self.run = run_folder / JOURNAL, run

    def _write(self, rank: int, entry: dict[str, Any]) -> None:
        line = json.dumps(entry, default=plain)
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / f"host-{rank}.jsonl", "a", encoding="ascii") as file:
            file.write(f"\n{line}")  # the line before may be torn

    def begin(self, rank: int, names: Sequence[str]) -> None:
        self._write(rank, {"begun": names})

    def append(self, rank: int, batch: int, records: Sequence[Record]) -> None:
        self._write(
            rank, {"batch": batch, "run": self.run, "time": time.time(), "records": records}
        )

    def _entries(self) -> Iterator[tuple[dict[str, Any], Path, int]]:
        """Each whole line, its file, and its place there."""
        for path in self.folder.glob("host-*.jsonl"):
            with open(path, "rb") as file:
                for line in file:
                    try:
                        entry = json.loads(line)
                    except ValueError:
                        continue
                    yield entry, path, file.tell() - len(line)

    def _places(self) -> dict[int, tuple[float, Path, int]]:
        """Where each batch's latest line is."""
        places: dict[int, tuple[float, Path, int]] = {}
        for entry, path, offset in self._entries():
            if self.run and entry.get("run", self.run) != self.run:
                raise ValueError(
                    f"{path} is from a run with other settings or another batch size than this "
                    "folder's. Only the folders of one command's hosts can be merged."
                )
            if "batch" in entry:
                place = entry["time"], path, offset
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

    def files(self) -> set[str]:
        """The journal's own files, those in its records, and those of batches that were cut off."""
        written, begun = set[str](), set[str]()
        for entry, _, _ in self._entries():
            begun.update(entry.get("begun", ()))
            for record in entry.get("records", ()):
                written.update(record["files"])
                begun.discard(record["row"]["name"])
        written.update(file for name in begun for file in files_for(name))
        written.update(f"{JOURNAL}/{path.name}" for path in self.folder.glob("host-*.jsonl"))
        return {name for name in written if name.partition("/")[0] in SUBFOLDERS}
