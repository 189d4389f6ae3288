"""One batch of a run: reading its inputs, doing the job on them, and saving what comes of it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxperturb.checks import NotFiniteError
from jaxperturb.io.fingerprints import checksum, file_checksum
from jaxperturb.io.images import UnreadableImageError, fit_pixels, load_image, save_image
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import ARRAYS, PICTURES, PREVIEWS
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.job import Job, Outcome
from jaxperturb.runs.journal import Record
from jaxperturb.runtime.chunks import share_of
from jaxperturb.runtime.threads import map_in_order, usable_cores
from jaxperturb.types import Progress
from jaxperturb.viz import pictures

COMMON_COLUMNS = ("file", "name", "id", "status", "error")
OK, UNREADABLE, FAILED = "ok", "unreadable", "failed"
# Small previews share a file of about this many pixels, since a file costs more than they do.
_STRIP_PIXELS = 250_000


class Failure(NamedTuple):
    status: str
    error: str


Result = Callable[[], Outcome] | Failure


class Batch(NamedTuple):
    """`images` has a row for each input that is not in `unreadable`."""

    inputs: Sequence[Input]
    checksums: Sequence[int | None]
    images: np.ndarray
    unreadable: dict[int, Failure]

    @property
    def readable(self) -> list[Input]:
        return [item for place, item in enumerate(self.inputs) if place not in self.unreadable]


def read_batch(inputs: Sequence[Input], model: Classifier) -> Batch:
    images = np.empty((len(inputs), *(model.input_shape or ())), np.float32)
    unreadable = {}

    def read(place: int) -> int | None:
        item = inputs[place]
        if item.pixels is not None:
            images[place] = fit_pixels(pixels := item.pixels(), model)
            return checksum(item, pixels)
        try:
            images[place] = load_image(item.path, model)
        except UnreadableImageError as error:
            unreadable[place] = Failure(UNREADABLE, error.reason)
        return checksum(item)

    checksums = list(_on_threads(read, len(inputs), has_files=inputs[0].pixels is None))
    kept = np.delete(images, list(unreadable), 0) if unreadable else images
    return Batch(inputs, checksums, kept, unreadable)


def _on_threads(function: Callable[[int], object], count: int, *, has_files: bool) -> Iterator:
    """Threads pay only where Pillow works without the interpreter's lock."""
    places = range(count)
    return map_in_order(function, places, usable_cores()) if has_files else map(function, places)


def _results(
    job: Job, images: np.ndarray, inputs: Sequence[Input], progress: Progress
) -> list[Result]:
    """An image on which the model gives NaN is found by halving, and costs only its own row."""
    if not inputs:
        return []
    try:
        outcome = job(images, inputs, progress)
        return [partial(outcome, row) for row in range(len(inputs))]
    except NotFiniteError as error:
        if len(inputs) == 1:
            return [Failure(FAILED, f"{error.cause}.")]
    halves = enumerate([slice(len(inputs) // 2), slice(len(inputs) // 2, None)])
    return [
        result
        for half, rows in halves
        for result in _results(job, images[rows], inputs[rows], share_of(progress, half, 1, 2))
    ]


def work_on(batch: Batch, job: Job, progress: Progress) -> list[Result]:
    """A result for each input."""
    found = iter(_results(job, batch.images, batch.readable, progress))
    return [batch.unreadable.get(place) or next(found) for place in range(len(batch.inputs))]


def _record_files(record: Record, folder: Path, paths: Sequence[str]) -> None:
    for path in paths:
        record["files"][path] = (folder / path).stat().st_size
        record["checksums"][path] = file_checksum(folder / path)


def _save_files(folder: Path, name: str, outcome: Outcome, has_figures: bool) -> list[str]:
    paths = []

    def new(path: str) -> Path:
        paths.append(path)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        return folder / path

    if arrays := {**outcome.arrays, **(outcome.copies if has_figures else {})}:
        np.savez(new(f"{ARRAYS}/{name}.npz"), **arrays)
    for title, picture in outcome.figures().items() if has_figures else ():
        picture.save(new(f"{PICTURES}/{name}/{title}.png"), compress_level=1)
    for path, pixels in outcome.files.items():
        for suffix in (".png", ".npy"):  # a broken run may have saved it as the other
            (folder / path).with_suffix(suffix).unlink(missing_ok=True)
        save_image(pixels, new(path))
    return paths


def _save_previews(folder: Path, previews: Sequence[tuple[Record, np.ndarray]]) -> None:
    (folder / PREVIEWS).mkdir(exist_ok=True)
    length = int(np.clip(_STRIP_PIXELS // previews[0][1][..., 0].size, 1, 256))
    for first in range(0, len(previews), length):
        records, parts = zip(*previews[first : first + length], strict=True)
        path = f"{PREVIEWS}/{records[0]['row']['name']}.jpg"
        pictures.to_picture(np.vstack(parts)).save(folder / path, quality=88)
        _record_files(records[0], folder, [path])
        for place, record in enumerate(records):
            record["preview"] = path, place, len(records)


def save_batch(
    folder: Path, batch: Batch, results: Sequence[Result], columns: Sequence[str], figures: int
) -> list[Record]:
    """Write the files of every input, and the figures of the first `figures`."""

    def save(place: int) -> tuple[Record, np.ndarray | None]:
        item, result = batch.inputs[place], results[place]
        row = dict.fromkeys(columns) | {"file": str(item.path), "name": item.name, "id": item.id}
        record = Record(
            row=row, checksum=batch.checksums[place], files={}, preview=None, details=()
        )
        record["checksums"], record["label"], record["folder"] = {}, item.label, item.folder
        record["origin"] = str(item.origin) if item.origin else None
        if isinstance(result, Failure):
            row |= result._asdict()
            return record, None
        outcome = result()
        row |= {"status": OK, **outcome.row}
        _record_files(record, folder, _save_files(folder, item.name, outcome, place < figures))
        record["details"] = outcome.details
        return record, np.hstack(outcome.preview)

    saved = list(_on_threads(save, len(results), has_files=batch.inputs[0].pixels is None))
    if previews := [(record, preview) for record, preview in saved if preview is not None]:
        _save_previews(folder, previews)
    return [record for record, _ in saved]
