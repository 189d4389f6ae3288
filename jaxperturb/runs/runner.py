"""Streams a job's images through the devices into a run folder, and goes on where it stopped."""

import json
import os
import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxperturb.checks import check_count
from jaxperturb.io.files import write_json
from jaxperturb.io.fingerprints import checksum, file_checksum, fingerprint, model_fingerprint
from jaxperturb.io.images import input_shape_of
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import (
    DEFAULT_FIGURES,
    FORMAT_KEY,
    RESULTS,
    SUMMARY,
    identity,
    is_run_folder,
    read_settings,
    run_mark,
)
from jaxperturb.io.tables import append_rows, write_table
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
from jaxperturb.runs.job import Job
from jaxperturb.runs.journal import Journal, Record, plain
from jaxperturb.runs.report import write_report
from jaxperturb.runs.run_folder import START_ANEW, RunFolder, Share, differences
from jaxperturb.runtime.chunks import share_of
from jaxperturb.runtime.devices import MEGABYTE, check_memory, device_of, memory_of
from jaxperturb.runtime.threads import map_in_order, usable_cores

# A batch of several waves holds at most this much in pixels.
_BATCH_BYTES = 128 * MEGABYTE
# One batch is being read, one worked on and one written, and the last two have their results.
_COPIES_OF_BATCH = 8
# Hosts must cut the same batches whatever their devices, so they all reckon with this wave.
_WAVE_OF_ANY_HOST = 64


@dataclass(frozen=True)
class Plan:
    """How to run a job. `jp.run_files` documents the fields. `source` describes the model."""

    out: Path | None = None
    overwrite: bool = False
    figures: int = DEFAULT_FIGURES
    save_every: int | None = None
    share: Share = field(default_factory=Share)
    source: Mapping[str, Any] | None = None


class Observer:
    """Told how a run goes, in the caller's thread."""

    def began(self, folder: Path, done: int, total: int) -> None:
        """`done` inputs of this host's share are there from before."""

    def advanced(self, done: float, total: float) -> None: ...

    def failed(self, item: Input, failure: Failure) -> None: ...


class Ending(NamedTuple):
    """`statuses` counts the rows of all hosts. `lines` is None while other hosts have work left."""

    folder: Path
    statuses: Counter[str]
    lines: Sequence[str] | None


def _storable(value: Any) -> Any:
    return f"array {fingerprint(value)}" if np.size(value) > 64 else plain(value)


def _settings(job: Job, inputs: Sequence[Input], plan: Plan) -> dict[str, Any]:
    """As they read back from JSON."""
    model, device = job.model, device_of(job.model.weights)
    libraries = {name: version(name) for name in ("jaxperturb", "jax", "optax", "numpy", "pillow")}
    settings = {
        "command": job.settings["command"],
        "input_shape": input_shape_of(model),
        "model_fingerprint": model_fingerprint(model),
        "files_fingerprint": fingerprint([(item.name, item.id) for item in inputs]),
        **job.settings,
        "labels_fingerprint": fingerprint([-1 if i.label is None else i.label for i in inputs]),
        "inputs": len(inputs),
        "figures": check_count("figures", plan.figures, 0, 2**32),
        "bfloat16": model.searches_in_bfloat16,
        "mean": model.mean,
        "std": model.std,
        "preprocessing": asdict(model.preprocessing),
        **job.head.keywords(),
        "model": plan.source,
        "data": {
            "first": str(inputs[0].path),
            "labels": inputs[0].label_source if inputs[0].label is not None else None,
        },
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "cores": usable_cores(),
        },
        "versions": libraries | {"python": platform.python_version()},
    }
    if plan.save_every is not None:
        settings["save_every"] = check_count("save_every", plan.save_every, 1, 2**32)
    return json.loads(json.dumps(settings, default=_storable))


def _usual_batch_size(job: Job, hosts: int) -> int:
    shape = input_shape_of(job.model)
    if hosts > 1:
        return max(1, min(_WAVE_OF_ANY_HOST * job.waves, _BATCH_BYTES // (4 * prod(shape))))
    capacity = job.model.capacity(shape)
    wave = capacity.lanes * capacity.batch
    most_bytes = min(_BATCH_BYTES, memory_of() / (4 * _COPIES_OF_BATCH))
    return wave * int(max(1, min(job.waves, most_bytes // (4 * wave * prod(shape)))))


def _cut(count: int, size: int) -> list[slice]:
    """A few last images join the batch before, since they would compile a program of their own."""
    starts = range(0, max(1, count - size // 4), size)
    return [slice(*ends) for ends in pairwise([*starts, count])]


class _Run:
    def __init__(self, job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> None:
        self.job, self.inputs, self.plan, self.observer = job, inputs, plan, observer
        self.settings, self.columns = _settings(job, inputs, plan), [*COMMON_COLUMNS, *job.columns]
        self.path, self.has_started = plan.out or self._default_folder(), False
        files = (item.path for item in inputs if item.pixels is None)
        self.folder = RunFolder(self.path, plan.share, plan.overwrite, files)

    def _default_folder(self) -> Path:
        """The same command must find the same folder, and the same names in another place not."""
        command = self.settings["command"]
        older = fingerprint(format_1.settings_of(self.settings, self.inputs))
        if is_run_folder(
            path := Path("runs", f"{command}-{older[:8]}")
        ) and not format_1.what_changed(self.job):
            return path
        place = self.inputs[0].path.parent.resolve()
        digest = fingerprint(
            identity(self.settings),
            os.path.relpath(place),
            checksum(self.inputs[0]) if self.inputs[0].pixels else None,
        )
        return Path("runs", f"{command}-{digest[:8]}")

    @property
    def journal(self) -> Journal:
        return Journal(self.folder.writing, run_mark(self.settings))

    def _records(self) -> Iterator[Record]:
        """With every column, also where an older release wrote the row."""
        for record in self.journal.records():
            row = (
                self.job.completed(record["row"])
                if record["row"]["status"] == OK
                else record["row"]
            )
            record["row"] = {column: row.get(column) for column in self.columns}
            yield record

    def _rows(self) -> Iterator[dict[str, Any]]:
        return (record["row"] for record in self._records())

    def _refuse_another_run(self, stored: Mapping[str, Any]) -> None:
        wanted = self.settings
        if stored[FORMAT_KEY] == 1:
            wanted = format_1.settings_of(self.settings, self.inputs)
            if stored["command"] == wanted["command"] and (
                change := format_1.what_changed(self.job)
            ):
                raise ValueError(
                    f"{self.path} is from jaxperturb 0.1.0, and {change} since. Its rows cannot be "
                    f"mixed with new ones, so the run has to start again. {START_ANEW}"
                )
        if found := differences(stored, wanted):
            raise ValueError(f"{self.path} holds a run with {', '.join(found[:3])}. {START_ANEW}")

    def _has_its_files(self, record: Record) -> bool:
        """A power cut can lose or zero files that were written before the journal's line."""
        for name, size in record["files"].items():
            file = self.folder.writing / name
            if not file.is_file() or file.stat().st_size != size:
                return False
            if "checksums" in record and file_checksum(file) != record["checksums"][name]:
                return False
        return True

    def _is_sound(self, records: Sequence[Record], inputs: Sequence[Input]) -> bool:
        is_sound = all(map_in_order(self._has_its_files, records, usable_cores()))
        sums = map_in_order(checksum, inputs, usable_cores())
        for record, item, now in zip(records, inputs, sums, strict=True):
            if now != record["checksum"] and record["row"]["status"] != UNREADABLE:
                raise ValueError(f"{item.path} has changed since {self.path} began. {START_ANEW}")
            is_sound &= now == record["checksum"]
        return is_sound

    def work(self) -> None:
        earlier, (rank, hosts) = self.folder.open(self.settings), self.plan.share
        if earlier:
            self._refuse_another_run(earlier)
        # Other batches would round differently, so a run keeps those that it began with.
        size = (earlier or self.settings).get("save_every") or _usual_batch_size(self.job, hosts)
        self.settings["save_every"], held = size, min(size, len(self.inputs))
        needed = _COPIES_OF_BATCH * 4 * held * prod(self.settings["input_shape"])
        check_memory(f"A batch of {held:,} images", needed)
        todo = dict(list(enumerate(_cut(len(self.inputs), size)))[rank::hosts])
        total = sum(part.stop - part.start for part in todo.values())
        for number, records in self.journal.batches() if earlier else ():
            if number in todo and self._is_sound(records, self.inputs[todo[number]]):
                del todo[number]
        done = total - sum(part.stop - part.start for part in todo.values())
        if todo:
            self.job.prepare(self.folder.writing if earlier else None, self.observer.advanced)
        self.observer.began(self.path, done, total)
        if todo:
            self._stream(todo, done, total, must_succeed=not earlier and hosts == 1)
        self.observer.advanced(total, total)

    def _stream(self, todo: dict[int, slice], done: int, total: int, must_succeed: bool) -> None:
        def read(part: slice) -> Batch:
            return read_batch(self.inputs[part], self.job.model)

        waiting: list[tuple[int, int, Batch, list[Result]]] = []
        writing: Future[None] | None = None
        with (
            ThreadPoolExecutor(1) as writer,
            closing(map_in_order(read, todo.values(), 1)) as ahead,
        ):
            for (number, part), batch in zip(todo.items(), ahead, strict=True):
                progress = share_of(self.observer.advanced, done, len(batch.inputs), total)
                results = work_on(batch, self.job, progress)
                for item, result in zip(batch.inputs, results, strict=True):
                    if isinstance(result, Failure):
                        self.observer.failed(item, result)
                        cause = f"{item.path}: {result.error}"
                waiting.append((number, part.start, batch, results))
                # The folder is touched only once there is a result, so a typo costs no earlier run.
                must_succeed &= all(isinstance(result, Failure) for result in results)
                if must_succeed and len(batch.images) > 1:
                    break  # the model fails on all
                while waiting and not must_succeed:
                    if writing:
                        writing.result()
                    writing = writer.submit(self._save, *waiting.pop(0))
                self.observer.advanced(done := done + len(batch.inputs), total)
            if writing is None:
                raise ValueError(f"None of the images could be done. {cause}")
            writing.result()

    def _save(self, number: int, first: int, batch: Batch, results: list[Result]) -> None:
        (rank, hosts), folder = self.plan.share, self.folder.writing
        if not self.has_started:
            self.folder.start(self.settings)
            self.job.start(folder)
            if hosts == 1:
                write_table(folder / RESULTS, self.columns, self._rows())
            self.has_started = True
        self.journal.begin(rank, [item.name for item in batch.inputs])
        records = save_batch(folder, batch, results, self.columns, self.plan.figures - first)
        self.journal.append(rank, number, records)
        if hosts == 1:
            append_rows(folder / RESULTS, self.columns, (record["row"] for record in records))

    def finish(self) -> Ending:
        """Whichever host finds every row there writes what concerns them all."""
        statuses = Counter(row["status"] for row in self.journal.rows())
        folder = self.folder.writing
        if statuses.total() < len(self.inputs):
            return Ending(self.path, statuses, None)
        with locks.alone(self.path):
            self.folder.tidy()
            write_table(folder / RESULTS, self.columns, self._rows())
            if not statuses[OK]:
                raise ValueError(f"None of the images could be done. See {folder / RESULTS}.")
            done = (record for record in self._records() if record["row"]["status"] == OK)
            summary = self.job.finish(
                folder, (own["row"] | {"details": own["details"]} for own in done)
            )
            counts = {"images": statuses[OK], "not_done": statuses.total() - statuses[OK]}
            write_json(folder / SUMMARY, counts | dict(summary.numbers))
            write_report(
                folder, self.job, read_settings(folder), summary, statuses, self._records()
            )
        self.folder.publish()
        return Ending(self.path, statuses, [self.job.headline(), *summary.as_text()])


def run_job(job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> Ending:
    """Do this host's share of what the folder lacks."""
    run = _Run(job, inputs, plan, observer)
    with locks.claimed(run.path, *plan.share):
        run.work()
        return run.finish()
