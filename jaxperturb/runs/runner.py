"""Streams a job's images through the devices into a run folder, and resumes where it stopped.

Three batches are under way at once: one is read on a thread, the devices work on the one before,
and another thread writes the one before that.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

from jaxperturb.io.files import write_json
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import DEFAULT_FIGURES, FORMAT_KEY, RESULTS, SUMMARY, is_run_folder
from jaxperturb.io.tables import append_rows, write_table
from jaxperturb.model.fitting import input_shape_of
from jaxperturb.ops.backend import is_gpu
from jaxperturb.runs import format_1, locks
from jaxperturb.runs.batches import (
    COMMON_COLUMNS,
    OK,
    UNREADABLE,
    Batch,
    Failure,
    Result,
    read_batch,
    save_batch,
    work_on,
)
from jaxperturb.runs.fingerprints import checksum, file_checksum, fingerprint
from jaxperturb.runs.job import Job
from jaxperturb.runs.journal import Journal, Record
from jaxperturb.runs.report import write_report
from jaxperturb.runs.run_folder import (
    START_ANEW,
    Destination,
    HostRank,
    check_destination,
    refuse_another_run,
)
from jaxperturb.runs.settings import (
    RunSettings,
    describe_run,
    identity,
    identity_digest,
    read_settings,
)
from jaxperturb.runtime.chunks import part_of
from jaxperturb.runtime.devices import MEGABYTE, check_memory, memory_of
from jaxperturb.runtime.threads import map_in_order, usable_cores

# A wave is a full chunk for every lane. A batch of several waves has at most this much in pixels.
_MAX_BATCH_BYTES = 128 * MEGABYTE
# A card needs several chunks in a batch, so that one travels while it works on another.
_MAX_BATCH_BYTES_FOR_CARD = 1024 * MEGABYTE
# The memory that a run needs, in batches: the three under way, and the results of two of them.
_COPIES_OF_BATCH = 8
# Hosts must cut the same batches whatever their devices, so they all assume a wave of this size.
_WAVE_OF_ANY_HOST = 64


@dataclass(frozen=True)
class Plan:
    """Where and how to run a job.

    Attributes:
        out: The run folder. None chooses one in runs/ that the same job finds again.
        overwrite, figures, save_every, share: As in `jp.run_files`.
        source: Describes where the model is from, for settings.json and the report.
    """

    out: Path | None = None
    overwrite: bool = False
    figures: int = DEFAULT_FIGURES
    save_every: int | None = None
    share: HostRank = field(default_factory=HostRank)
    source: Mapping[str, object] | None = None


class Observer:
    """Is told how a run goes, in the caller's thread. Subclass it to show that."""

    def began(self, folder: Path, done: int, total: int) -> None:
        """Work starts. Of this host's `total` inputs, `done` are in the folder from before."""

    def advanced(self, done: float, total: float) -> None:
        """More of the work is done."""

    def failed(self, item: Input, failure: Failure) -> None:
        """An input gets no result."""


class Ending(NamedTuple):
    """How a run stands once this host has done its part.

    Attributes:
        folder: The run folder.
        statuses: How many rows have each status, over all hosts.
        lines: The summary as text, or None while other hosts have work left.
    """

    folder: Path
    statuses: Counter[str]
    lines: Sequence[str] | None


def _image_bytes(job: Job) -> int:
    return 4 * prod(input_shape_of(job.model))


def _default_batch_size(job: Job, hosts: int) -> int:
    """Return the size of the job's waves, or of as many of them as the memory allows."""
    image_bytes = _image_bytes(job)
    if hosts > 1:
        return max(1, min(_WAVE_OF_ANY_HOST * job.waves, _MAX_BATCH_BYTES // image_bytes))
    capacity = job.model.capacity(input_shape_of(job.model))
    wave = capacity.lanes * capacity.batch
    wanted = _MAX_BATCH_BYTES
    if is_gpu(capacity.device):
        wanted = capacity.lanes * _MAX_BATCH_BYTES_FOR_CARD
    # All copies of the batch together take at most a quarter of the host's memory.
    max_bytes = min(wanted, memory_of() / (4 * _COPIES_OF_BATCH))
    return wave * int(max(1, min(job.waves, max_bytes // (wave * image_bytes))))


def _cut_into_batches(count: int, size: int) -> list[slice]:
    """Cut `count` inputs into batches of `size`.

    A rest of up to a quarter of that joins the last batch, as it would compile its own program.
    """
    starts = range(0, max(1, count - size // 4), size)
    return [slice(start, stop) for start, stop in pairwise([*starts, count])]


def _input_count(batches: Iterable[slice]) -> int:
    return sum(rows.stop - rows.start for rows in batches)


def _default_folder(job: Job, inputs: Sequence[Input], settings: RunSettings) -> Path:
    """Name a folder in runs/ by a digest, so that the same command finds it again."""

    def folder_for(digest: str) -> Path:
        return Path("runs", f"{settings['command']}-{digest[:8]}")

    older_folder = folder_for(fingerprint(format_1.identity_of(settings, inputs)))
    if is_run_folder(older_folder) and not format_1.what_changed(job):
        return older_folder
    # Files of the same names in another place, or other arrays, must get another folder.
    first = inputs[0]
    place = first.path.parent.resolve()
    if first.pixels and first.path.parent.suffix.lower() == ".npz":
        place /= "train"  # stored runs count an .npz without splits as its training set
    contents = checksum(first) if first.pixels else None
    return folder_for(fingerprint(identity(settings), os.path.relpath(place), contents))


class _Runner:
    """Does one host's part of a run. Call `work` and then `finish`, while holding its lock."""

    def __init__(self, job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> None:
        self.job = job
        self.inputs = inputs
        self.plan = plan
        self.observer = observer
        self.settings = describe_run(job, inputs, plan.figures, plan.save_every, plan.source)
        self.columns = [*COMMON_COLUMNS, *job.columns]
        self.path = plan.out or _default_folder(job, inputs, self.settings)
        files = (item.path for item in inputs if item.pixels is None)
        check_destination(self.path, plan.share, plan.overwrite, files)
        self.destination = Destination(self.path, plan.overwrite)
        self.has_started = False

    @property
    def journal(self) -> Journal:
        # The working folder and the settings' batch size are not final until `work` begins.
        return Journal(self.destination.working_folder, identity_digest(self.settings))

    def _records(self) -> Iterator[Record]:
        """Yield the journal's records with every column, also where format 1 wrote the row."""
        for record in self.journal.records():
            stored = record["row"]
            row = self.job.completed(stored) if stored["status"] == OK else stored
            record["row"] = {column: row.get(column) for column in self.columns}
            yield record

    def _write_results(self) -> None:
        """Write results.csv anew from the journal."""
        rows = (record["row"] for record in self._records())
        write_table(self.destination.working_folder / RESULTS, self.columns, rows)

    def _check_resumable(self, stored: RunSettings) -> None:
        """Raise unless the folder's stored run is this one."""
        wanted: RunSettings = self.settings
        if stored[FORMAT_KEY] == 1:
            wanted = format_1.identity_of(self.settings, self.inputs)
            change = format_1.what_changed(self.job)
            if change and stored["command"] == wanted["command"]:
                raise ValueError(
                    f"{self.path} is from jaxperturb 0.1.0, and {change} since. Its rows cannot be "
                    f"mixed with new ones, so the run has to start again. {START_ANEW}"
                )
        refuse_another_run(self.path, stored, wanted)

    def _has_intact_files(self, record: Record) -> bool:
        """Whether a record's files are as they were written. A power cut can lose or zero them."""
        for name, size in record["files"].items():
            file = self.destination.working_folder / name
            if not file.is_file() or file.stat().st_size != size:
                return False
            if "checksums" in record and file_checksum(file) != record["checksums"][name]:
                return False
        return True

    def _can_keep(self, records: Sequence[Record], inputs: Sequence[Input]) -> bool:
        """Whether a stored batch need not be done again. Raise if a readable input has changed."""
        can_keep = all(map_in_order(self._has_intact_files, records, usable_cores()))
        checksums = map_in_order(checksum, inputs, usable_cores())
        for record, item, current in zip(records, inputs, checksums, strict=True):
            if current == record["checksum"]:
                continue
            if record["row"]["status"] != UNREADABLE:
                raise ValueError(f"{item.path} has changed since {self.path} began. {START_ANEW}")
            can_keep = False  # the file may have been mended
        return can_keep

    def _own_batches(self, stored: RunSettings | None) -> dict[int, slice]:
        """Settle the batch size, and return this host's batches by their numbers."""
        rank, hosts = self.plan.share
        # Other batches would round differently, so a run keeps the size that it began with.
        size = (stored or self.settings).get("save_every") or _default_batch_size(self.job, hosts)
        self.settings["save_every"] = size
        in_memory = min(size, len(self.inputs))
        needed = _COPIES_OF_BATCH * in_memory * _image_bytes(self.job)
        check_memory(f"A batch of {in_memory:,} images", needed)
        batches = _cut_into_batches(len(self.inputs), size)
        return {number: batches[number] for number in range(rank, len(batches), hosts)}

    def work(self) -> None:
        """Do those of this host's batches that the folder lacks."""
        stored = self.destination.open(self.settings)
        if stored:
            self._check_resumable(stored)
        todo = self._own_batches(stored)
        total = _input_count(todo.values())
        if stored:
            for number, records in self.journal.batches():
                if number in todo and self._can_keep(records, self.inputs[todo[number]]):
                    del todo[number]
        done = total - _input_count(todo.values())
        if todo:
            resumed_folder = self.destination.working_folder if stored else None
            self.job.prepare(resumed_folder, self.observer.advanced)
        self.observer.began(self.path, done, total)
        if todo:
            is_new_and_alone = not stored and self.plan.share.hosts == 1
            self._stream(todo, done, total, awaits_success=is_new_and_alone)
        self.observer.advanced(total, total)

    def _stream(self, todo: dict[int, slice], done: int, total: int, awaits_success: bool) -> None:
        """Read, work on and save the batches. `done` and `total` count inputs, for the progress.

        With `awaits_success`, nothing is saved until one image has a result. So a mistyped path
        leaves no folder behind, and costs no earlier run.
        """

        def read(rows: slice) -> Batch:
            return read_batch(self.inputs[rows], self.job.model)

        # Each batch's number, the position of its first input, the batch, and its results.
        unsaved: list[tuple[int, int, Batch, list[Result]]] = []
        saving: Future[None] | None = None
        last_failure = ""
        with (
            ThreadPoolExecutor(1) as writer,
            closing(map_in_order(read, todo.values(), 1)) as batches,
        ):
            for (number, rows), batch in zip(todo.items(), batches, strict=True):
                progress = part_of(self.observer.advanced, done, len(batch.inputs), total)
                results = work_on(batch, self.job, progress)
                for item, result in zip(batch.inputs, results, strict=True):
                    if isinstance(result, Failure):
                        self.observer.failed(item, result)
                        last_failure = f"{item.path}: {result.error}"
                    else:
                        awaits_success = False
                unsaved.append((number, rows.start, batch, results))
                if awaits_success and len(batch.images) > 1:
                    break  # the model has failed on every readable image, so it is at fault
                while unsaved and not awaits_success:
                    if saving:
                        saving.result()
                    saving = writer.submit(self._save, *unsaved.pop(0))
                done += len(batch.inputs)
                self.observer.advanced(done, total)
            if saving is None:
                raise ValueError(f"None of the images could be done. {last_failure}")
            saving.result()

    def _save(self, number: int, first: int, batch: Batch, results: list[Result]) -> None:
        """Write a batch's files and records. `first` is the position of its first input."""
        rank, hosts = self.plan.share
        folder = self.destination.working_folder
        # Several hosts would mix up their rows, so for them `finish` alone writes results.csv.
        keeps_table = hosts == 1
        if not self.has_started:
            self.destination.start(self.settings)
            self.job.start(folder)
            if keeps_table:
                self._write_results()
            self.has_started = True
        self.journal.begin(rank, [item.name for item in batch.inputs])
        records = save_batch(folder, batch, results, self.columns, self.plan.figures - first)
        self.journal.append(rank, number, records)
        if keeps_table:
            append_rows(folder / RESULTS, self.columns, (record["row"] for record in records))

    def finish(self) -> Ending:
        """Write the table, the summary and the report, unless another host still has work."""
        statuses = Counter(row["status"] for row in self.journal.rows())
        if statuses.total() < len(self.inputs):
            return Ending(self.path, statuses, None)
        folder = self.destination.working_folder
        with locks.shared_files_lock(self.path):
            self.destination.tidy()
            self._write_results()
            if not statuses[OK]:
                raise ValueError(f"None of the images could be done. See {folder / RESULTS}.")
            rows = (
                record["row"] | {"details": record["details"]}
                for record in self._records()
                if record["row"]["status"] == OK
            )
            summary = self.job.finish(folder, rows)
            counts = {"images": statuses[OK], "not_done": statuses.total() - statuses[OK]}
            write_json(folder / SUMMARY, {**counts, **summary.numbers})
            settings = read_settings(folder)
            write_report(folder, self.job, settings, summary, statuses, self._records())
        self.destination.publish()
        return Ending(self.path, statuses, [self.job.headline(), *summary.as_text()])


def run_job(job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> Ending:
    """Do this host's part of what the run folder lacks. The last host to finish summarises it."""
    runner = _Runner(job, inputs, plan, observer)
    with locks.claimed(runner.path, plan.share.rank, plan.share.hosts):
        runner.work()
        return runner.finish()
