"""Streams a job's images through the devices into a run folder, and goes on where it stopped."""

import json
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxperturb.batching import share_of
from jaxperturb.checks import check_count
from jaxperturb.io.batches import (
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
from jaxperturb.io.fingerprints import checksum, fingerprint, model_fingerprint
from jaxperturb.io.images import photograph_shape
from jaxperturb.io.inputs import Input
from jaxperturb.io.job import Job
from jaxperturb.io.journal import Journal, Record, plain
from jaxperturb.io.report import write_report
from jaxperturb.io.run_folder import (
    DEFAULT_FIGURES,
    JOURNAL,
    RESULTS,
    START_ANEW,
    SUMMARY,
    RunFolder,
    Share,
    identity,
    read_settings,
    write_json,
)
from jaxperturb.io.tables import append_rows, write_table
from jaxperturb.ops.devices import MEGABYTE, check_memory, device_of
from jaxperturb.preprocessing import Fit
from jaxperturb.threads import map_in_order, usable_cores

# A batch of several waves holds at most this much in pixels.
_BATCH_BYTES = 512 * MEGABYTE
# One batch is being read, one worked on and one written, and the last two have their results.
_COPIES_OF_BATCH = 8


@dataclass(frozen=True)
class Plan:
    """How to run a job. `jp.run_files` documents the fields. `source` describes the model."""

    out: Path | None = None
    overwrite: bool = False
    fit: Fit | None = None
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
        "input_shape": photograph_shape(model),
        "model_fingerprint": model_fingerprint(model),
        "files_fingerprint": fingerprint([(str(item.path), item.id) for item in inputs]),
        **job.settings,
        "labels_fingerprint": fingerprint([int(item.label) for item in inputs]),
        "inputs": len(inputs),
        "figures": check_count("figures", plan.figures, 0, 2**32),
        "bfloat16": model.searches_in_bfloat16,
        "mean": model.mean,
        "std": model.std,
        "preprocessing": asdict(model.preprocessing.with_fit(plan.fit)),
        "model": plan.source,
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


def _usual_batch_size(job: Job) -> int:
    shape = photograph_shape(job.model)
    capacity = job.model.capacity(shape)
    wave = capacity.lanes * capacity.batch
    return wave * max(1, min(job.waves, _BATCH_BYTES // (4 * wave * prod(shape))))


def _cut(count: int, size: int) -> list[slice]:
    """A few last images join the batch before, since they would compile a program of their own."""
    starts = range(0, max(1, count - size // 4), size)
    return [slice(*ends) for ends in pairwise([*starts, count])]


class _Run:
    def __init__(self, job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> None:
        self.job, self.inputs, self.plan, self.observer = job, inputs, plan, observer
        self.settings, self.columns = _settings(job, inputs, plan), [*COMMON_COLUMNS, *job.columns]
        # The same command must find the same folder.
        name = f"{job.settings['command']}-{fingerprint(identity(self.settings))[:8]}"
        self.path = plan.out or Path("runs", name)
        files = (item.path for item in inputs)
        self.folder = RunFolder(self.path, plan.share, plan.overwrite, files)
        self.journal, self.has_started = Journal(self.path / JOURNAL), False

    def _is_sound(self, records: Sequence[Record], inputs: Sequence[Input]) -> bool:
        """A power cut can lose files that were written before the journal's line."""
        is_sound = True
        sums = map_in_order(checksum, inputs, usable_cores())
        for record, item, now in zip(records, inputs, sums, strict=True):
            if now != record["checksum"] and record["row"]["status"] != UNREADABLE:
                raise ValueError(f"{item.path} has changed since {self.path} began. {START_ANEW}")
            files = {self.path / name: size for name, size in record["files"].items()}
            is_sound &= now == record["checksum"] and all(
                file.is_file() and file.stat().st_size == size for file, size in files.items()
            )
        return is_sound

    def work(self) -> None:
        earlier, (rank, hosts) = self.folder.earlier(self.settings), self.plan.share
        # Other batches would round differently, so a run keeps those that it began with.
        size = (earlier or self.settings).get("save_every") or _usual_batch_size(self.job)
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
            self.job.prepare(self.path if earlier else None, self.observer.advanced)
        self.observer.began(self.path, done, total)
        if todo:
            self._stream(todo, done, total, must_succeed=not earlier and hosts == 1)
        self.observer.advanced(total, total)

    def _stream(self, todo: dict[int, slice], done: int, total: int, must_succeed: bool) -> None:
        def read(part: slice) -> Batch:
            return read_batch(self.inputs[part], self.job.model, self.plan.fit)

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
        rank, hosts = self.plan.share
        if not self.has_started:
            self.folder.start(self.settings)
            self.job.start(self.path)
            if hosts == 1:
                write_table(self.path / RESULTS, self.columns, self.journal.rows())
            self.has_started = True
        records = save_batch(self.path, batch, results, self.columns, self.plan.figures - first)
        self.journal.append(rank, number, records)
        if hosts == 1:
            append_rows(self.path / RESULTS, self.columns, (record["row"] for record in records))

    def finish(self) -> Ending:
        """Whichever host finds every row there writes what concerns them all."""
        statuses = Counter(row["status"] for row in self.journal.rows())
        if statuses.total() < len(self.inputs):
            return Ending(self.path, statuses, None)
        with self.folder.alone():
            self.folder.tidy()
            write_table(self.path / RESULTS, self.columns, self.journal.rows())
            if not statuses[OK]:
                raise ValueError(f"None of the images could be done. See {self.path / RESULTS}.")
            records = (r for r in self.journal.records() if r["row"]["status"] == OK)
            summary = self.job.finish(
                self.path, (record["row"] | {"details": record["details"]} for record in records)
            )
            counts = {"images": statuses[OK], "not_done": statuses.total() - statuses[OK]}
            write_json(self.path / SUMMARY, counts | dict(summary.numbers))
            settings = read_settings(self.path)
            write_report(self.path, self.job, settings, summary, statuses, self.journal.records())
        return Ending(self.path, statuses, summary.lines)


def run_job(job: Job, inputs: Sequence[Input], plan: Plan, observer: Observer) -> Ending:
    """Do this host's share of what the folder lacks."""
    run = _Run(job, inputs, plan, observer)
    with run.folder.claimed():
        run.work()
        return run.finish()
