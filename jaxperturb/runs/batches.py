"""One batch of a run: reading its inputs, doing the job on them, and saving the results."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from jaxperturb.checks import NotFiniteError, as_floats, check_compact_images
from jaxperturb.io.images import UnreadableImageError, load_image, save_image, to_picture
from jaxperturb.io.inputs import Input, Pixels
from jaxperturb.io.layout import ARRAYS, PICTURES, PREVIEWS
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.decoding import decode
from jaxperturb.model.fitting import fit_picture, input_shape_of
from jaxperturb.runs.fingerprints import checksum, file_checksum
from jaxperturb.runs.job import Job, Outcome
from jaxperturb.runs.journal import Record
from jaxperturb.runtime.chunks import part_of
from jaxperturb.runtime.threads import map_in_order, usable_cores
from jaxperturb.types import Progress

# The first columns of every run's table.
COMMON_COLUMNS = ("file", "name", "id", "status", "error")
# The values of the column "status".
OK = "ok"
UNREADABLE = "unreadable"
FAILED = "failed"

# Small previews are stacked into a strip of about this many pixels, as a file costs more than they.
_STRIP_PIXELS = 250_000
_MAX_PREVIEWS_IN_STRIP = 256

_Value = TypeVar("_Value")


class Failure(NamedTuple):
    """Why an input has no result: its cells in the columns "status" and "error"."""

    status: str
    error: str


# An input's outcome is built only when it is saved, so that the devices need not wait for that.
Result = Callable[[], Outcome] | Failure


class Batch(NamedTuple):
    """Inputs that have been read.

    Attributes:
        inputs: All of them, readable or not.
        checksums: The checksum of each.
        images: (N, H, W, C), with a row for each readable input. They are uint8 if all of them
            are, which is a quarter to send to a card, and otherwise floats.
        unreadable: Why each of the others could not be read, by its position in `inputs`.
    """

    inputs: Sequence[Input]
    checksums: Sequence[int | None]
    images: np.ndarray
    unreadable: dict[int, Failure]

    @property
    def readable(self) -> list[Input]:
        """The inputs that have a row in `images`."""
        return [item for index, item in enumerate(self.inputs) if index not in self.unreadable]


def _for_each_position(function: Callable[[int], _Value], inputs: Sequence[Input]) -> list[_Value]:
    """Call the function with the position of each input, on threads if the inputs are files.

    Threads pay only for photographs, on which Pillow works without the interpreter's lock.
    """
    positions = range(len(inputs))
    if inputs[0].pixels is None:
        return list(map_in_order(function, positions, usable_cores()))
    return [function(position) for position in positions]


def _fit_dataset_image(pixels: Pixels, model: Classifier) -> np.ndarray:
    """Turn a data set's image into the model's input. It is resized only if its size differs."""
    if isinstance(pixels, Image.Image):
        picture = decode(pixels.copy(), model.preprocessing.pixel_range)
        return fit_picture(picture, model, may_be_fitted=True)
    (image,) = check_compact_images(pixels[None], pixels.shape)
    if image.shape == model.input_shape:
        return image
    if image.shape[2] not in (1, 3):
        raise ValueError(f"The model takes images of {model.input_shape}, not {image.shape}.")
    return fit_picture(to_picture(as_floats(image)), model, may_be_fitted=True)


def read_batch(inputs: Sequence[Input], model: Classifier) -> Batch:
    """Read the inputs, fitted to the model. An unreadable file is noted, and raises no error."""
    unreadable = {}

    def read(position: int) -> tuple[np.ndarray | None, int | None]:
        """Return one input's image, if it is readable, and its checksum."""
        item = inputs[position]
        if item.pixels is not None:
            pixels = item.pixels()
            return _fit_dataset_image(pixels, model), checksum(item, pixels)
        try:
            return load_image(item.path, model), checksum(item)
        except UnreadableImageError as error:
            unreadable[position] = Failure(UNREADABLE, error.reason)
            return None, checksum(item)

    results = _for_each_position(read, inputs)
    images = [image for image, _ in results if image is not None]
    if any(image.dtype != np.uint8 for image in images):
        images = [as_floats(image) for image in images]
    stacked = np.array(images).reshape(-1, *input_shape_of(model))
    return Batch(inputs, [its_checksum for _, its_checksum in results], stacked, unreadable)


def _results(
    job: Job, images: np.ndarray, inputs: Sequence[Input], progress: Progress
) -> list[Result]:
    """Do the job. An image on which the model gives NaN is found by bisection, and fails alone."""
    if not inputs:
        return []
    try:
        outcome_of = job(images, inputs, progress)
        return [partial(outcome_of, row) for row in range(len(inputs))]
    except NotFiniteError as error:
        if len(inputs) == 1:
            return [Failure(FAILED, f"{error.cause}.")]
    middle = len(inputs) // 2
    first_half = _results(job, images[:middle], inputs[:middle], part_of(progress, 0, 1, 2))
    second_half = _results(job, images[middle:], inputs[middle:], part_of(progress, 1, 1, 2))
    return first_half + second_half


def work_on(batch: Batch, job: Job, progress: Progress) -> list[Result]:
    """Do the job on the batch, and return a result for each input, readable or not."""
    results = iter(_results(job, batch.images, batch.readable, progress))
    return [
        batch.unreadable[position] if position in batch.unreadable else next(results)
        for position in range(len(batch.inputs))
    ]


def _record_files(record: Record, folder: Path, paths: Sequence[str]) -> None:
    """Add the sizes and checksums of these files to the record."""
    for path in paths:
        record["files"][path] = (folder / path).stat().st_size
        record["checksums"][path] = file_checksum(folder / path)


def _save_files(folder: Path, name: str, outcome: Outcome, has_figures: bool) -> list[str]:
    """Write one input's arrays, figures and images. Return their paths within the folder."""
    paths = []

    def new_file(path: str) -> Path:
        paths.append(path)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        return folder / path

    arrays = dict(outcome.arrays)
    if has_figures:
        arrays.update(outcome.copies)
    if arrays:
        np.savez(new_file(f"{ARRAYS}/{name}.npz"), **arrays)
    if has_figures:
        for title, picture in outcome.figures().items():
            picture.save(new_file(f"{PICTURES}/{name}/{title}.png"), compress_level=1)
    for path, pixels in outcome.files.items():
        for suffix in (".png", ".npy"):  # an interrupted run may have saved it in the other format
            (folder / path).with_suffix(suffix).unlink(missing_ok=True)
        save_image(pixels, new_file(path))
    return paths


def _save_previews(folder: Path, previews: Sequence[tuple[Record, np.ndarray]]) -> None:
    """Stack the previews into strips, and note in each record where its preview is."""
    (folder / PREVIEWS).mkdir(exist_ok=True)
    _, first_preview = previews[0]
    height, width = first_preview.shape[:2]
    strip_length = int(np.clip(_STRIP_PIXELS // (height * width), 1, _MAX_PREVIEWS_IN_STRIP))
    for first in range(0, len(previews), strip_length):
        records, pictures = zip(*previews[first : first + strip_length], strict=True)
        path = f"{PREVIEWS}/{records[0]['row']['name']}.jpg"
        to_picture(np.vstack(pictures)).save(folder / path, quality=88)
        _record_files(records[0], folder, [path])
        for position, record in enumerate(records):
            record["preview"] = path, position, len(records)


def _empty_record(item: Input, input_checksum: int | None, columns: Sequence[str]) -> Record:
    """Return an input's record, as yet without results and files."""
    return Record(
        row=dict.fromkeys(columns) | {"file": str(item.path), "name": item.name, "id": item.id},
        checksum=input_checksum,
        files={},
        preview=None,
        details=(),
        checksums={},
        label=item.label,
        folder=item.folder,
        origin=str(item.origin) if item.origin else None,
    )


def save_batch(
    folder: Path, batch: Batch, results: Sequence[Result], columns: Sequence[str], figures: int
) -> list[Record]:
    """Write every input's files, and return the records. The first `figures` get large pictures."""

    def save(position: int) -> tuple[Record, np.ndarray | None]:
        """Write one input's files, and return its record and its preview."""
        item = batch.inputs[position]
        result = results[position]
        record = _empty_record(item, batch.checksums[position], columns)
        if isinstance(result, Failure):
            record["row"].update(status=result.status, error=result.error)
            return record, None
        outcome = result()
        record["row"].update({"status": OK, **outcome.row})
        record["details"] = outcome.details
        paths = _save_files(folder, item.name, outcome, has_figures=position < figures)
        _record_files(record, folder, paths)
        return record, np.hstack(outcome.preview)

    saved = _for_each_position(save, batch.inputs)
    if previews := [(record, preview) for record, preview in saved if preview is not None]:
        _save_previews(folder, previews)
    return [record for record, _ in saved]
