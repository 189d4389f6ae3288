"""The record of finished batches, from which a run's table, summary and report are derived."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from jaxperturb.io.layout import JOURNAL, SUBFOLDERS, files_for
from jaxperturb.types import Json


class Record(TypedDict):
    """What the journal keeps for one input. Format 1 lacks the fields that are not required.

    Attributes:
        row: The input's row of results.csv.
        checksum: The CRC-32 of the input's bytes.
        files: The size of each file that was written for it, by its path in the run folder.
        preview: The file that holds its preview, its position there, and how many that file holds.
        details: Further rows, which only the job's summary reads.
        checksums: The CRC-32 of each of `files`.
        label, folder, origin: Those of the `Input`, for a later run on the images saved here.
    """

    row: dict[str, Json]
    checksum: int | None
    files: dict[str, int]
    preview: tuple[str, int, int] | None
    details: Sequence[Json]
    checksums: NotRequired[dict[str, int | None]]
    label: NotRequired[Json]
    folder: NotRequired[str]
    origin: NotRequired[str | None]


def to_json(value: object) -> Json:
    """Turn a NumPy or JAX value into plain Python.

    A float32 keeps its own short digits, which read back to the same float32.
    """
    if isinstance(value, np.floating):
        return float(str(value))
    return np.asarray(value).tolist()


class _Line(NamedTuple):
    """When a batch's line was written, and where. A later line compares as greater."""

    time: float
    path: Path
    offset: int


class Journal:
    """A file for each host, with two lines of JSON for each batch.

    The first line names the batch's inputs, before any of their files is written. The second has
    their records, and follows the last file. A line that a crash has cut off is not valid JSON, so
    it is skipped.

    Args:
        run_folder: The folder of the run.
        run_digest: The `identity_digest` of its settings, which is stored with every batch. A
            batch with another digest raises an error when it is read. None accepts any.
    """

    def __init__(self, run_folder: Path, run_digest: str | None = None) -> None:
        self.folder = run_folder / JOURNAL
        self.run_digest = run_digest

    def _write(self, rank: int, entry: dict[str, Json]) -> None:
        line = json.dumps(entry, default=to_json)
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / f"host-{rank}.jsonl", "a", encoding="ascii") as file:
            file.write(f"\n{line}")  # the newline comes first, as the last line may be cut off

    def begin(self, rank: int, names: Sequence[str]) -> None:
        """Note that host `rank` is about to write the files of the inputs with these names."""
        self._write(rank, {"begun": names})

    def append(self, rank: int, batch: int, records: Sequence[Record]) -> None:
        """Note that host `rank` has finished the batch with this number."""
        entry = {"batch": batch, "run": self.run_digest, "time": time.time(), "records": records}
        self._write(rank, entry)

    def _host_files(self) -> Iterator[Path]:
        return self.folder.glob("host-*.jsonl")

    def _entries(self) -> Iterator[tuple[dict[str, Json], Path, int]]:
        """Yield each whole line, with its file and its offset there."""
        for path in self._host_files():
            with open(path, "rb") as file:
                for line in file:
                    try:
                        entry = json.loads(line)
                    except ValueError:
                        continue
                    yield entry, path, file.tell() - len(line)

    def _latest_lines(self) -> dict[int, _Line]:
        """Find each batch's latest line. A batch that was done again has several."""
        latest: dict[int, _Line] = {}
        for entry, path, offset in self._entries():
            if self.run_digest and "run" in entry and entry["run"] != self.run_digest:
                raise ValueError(
                    f"{path} is from a run with other settings or another batch size than this "
                    "folder's. Only the folders of one command's hosts can be merged."
                )
            if "batch" in entry:
                line = _Line(entry["time"], path, offset)
                latest[entry["batch"]] = max(line, latest.get(entry["batch"], line))
        return latest

    def batches(self) -> Iterator[tuple[int, list[Record]]]:
        """Yield each finished batch's number and records, in order, reading one at a time."""
        for number, line in sorted(self._latest_lines().items()):
            with open(line.path, "rb") as file:
                file.seek(line.offset)
                records = json.loads(file.readline())["records"]
            yield number, records

    def records(self) -> Iterator[Record]:
        return (record for _, records in self.batches() for record in records)

    def rows(self) -> Iterator[dict[str, Json]]:
        return (record["row"] for record in self.records())

    def files(self) -> set[str]:
        """Return the paths of all that the run may have written in its subfolders.

        These are the journal's own files, those in its records, and those of unfinished batches.
        """
        paths: set[str] = set()
        unfinished: set[str] = set()
        for entry, _, _ in self._entries():
            unfinished.update(entry.get("begun", ()))
            for record in entry.get("records", ()):
                paths.update(record["files"])
                unfinished.discard(record["row"]["name"])
        paths.update(path for name in unfinished for path in files_for(name))
        paths.update(f"{JOURNAL}/{path.name}" for path in self._host_files())
        return {path for path in paths if path.partition("/")[0] in SUBFOLDERS}
