"""Runs a command's job over image files, batch by batch, into a run folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from PIL import Image

from jaxperturb.batching import Progress, map_in_order, share_of
from jaxperturb.classifier import Classifier
from jaxperturb.io.images import UnreadableImageError, fit_pixels, load_image
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import RunFolder
from jaxperturb.ops.devices import device_of, usable_cores
from jaxperturb.preprocessing import Fit

COMMON_COLUMNS = ("file", "name", "id", "status", "error")
BOX_COLUMNS = ("top", "left", "bottom", "right")


class Outcome(NamedTuple):
    """What a job has found for one image. `files` are images to read back, by path in the run."""

    row: Mapping[str, Any]
    arrays: Mapping[str, Any]
    pictures: Mapping[str, Image.Image]
    files: Mapping[str, np.ndarray]


class Job:
    """A command's work on arrays.

    Attributes:
        settings: What is saved as the run's settings.
        columns: The names of the rows' fields.
        batches: How many times the device's own batch it takes in one call.
    """

    settings: Mapping[str, Any]
    columns: ClassVar[Sequence[str]]
    batches: ClassVar[int] = 1

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterable[Outcome]:
        """Do the work now, so that bad settings fail early. Only pictures may wait."""
        raise NotImplementedError

    def start(self, folder: Path) -> None:
        """Save what is known before the first row."""

    def finish(self, folder: Path) -> list[str]:
        """Save what concerns the whole run, and return lines to tell the user."""
        return []


class Observer(Protocol):
    """Told how a run goes."""

    def advanced(self, done: float, total: float | None = None) -> None: ...

    def failed(self, error: UnreadableImageError) -> None: ...


def read_inputs(
    inputs: Sequence[Input], model: Classifier, fit: Fit | None
) -> Iterator[np.ndarray | UnreadableImageError]:
    def read(item: Input) -> np.ndarray | UnreadableImageError:
        if item.pixels is not None:
            return fit_pixels(item.pixels, model, fit=fit)
        try:
            return load_image(item.path, model, fit=fit)
        except UnreadableImageError as error:
            return error

    return map_in_order(read, inputs, usable_cores())


def run_job(
    job: Job,
    model: Classifier,
    inputs: Sequence[Input],
    folder: RunFolder,
    observer: Observer,
    *,
    fit: Fit | None = None,
    batch_size: int | None = None,
) -> int:
    """Write a row for every input, in order. Returns how many could not be read."""
    if batch_size is None:
        capacity = model.capacity(model.input_shape or ())
        batch_size = capacity.lanes * capacity.batch * job.batches
    done = 0
    waiting: list[tuple[Input, np.ndarray | UnreadableImageError]] = []
    for first in range(0, len(inputs), batch_size):
        batch = inputs[first : first + batch_size]
        loaded = list(zip(batch, read_inputs(batch, model, fit), strict=True))
        for _, image in loaded:
            if isinstance(image, UnreadableImageError):
                observer.failed(image)
        readable = [item for item, image in loaded if isinstance(image, np.ndarray)]
        images = [image for _, image in loaded if isinstance(image, np.ndarray)]
        progress = share_of(observer.advanced, first, len(batch), len(inputs))
        outcomes = iter(job(np.stack(images), readable, progress) if images else ())
        # The folder is touched only once there is a result, so a typo cannot cost an earlier run.
        waiting += loaded
        if images and not done:
            folder.start({**job.settings, **_describe(model, fit)}, [*COMMON_COLUMNS, *job.columns])
            job.start(folder.path)
        done += len(images)
        while done and waiting:
            item, image = waiting.pop(0)
            row = {"file": str(item.path), "name": item.name, "id": item.id}
            if isinstance(image, UnreadableImageError):
                folder.add(row | {"status": "unreadable", "error": image.reason})
            else:
                found, *to_save = next(outcomes)
                folder.add({**row, "status": "ok", **found}, *to_save)
        observer.advanced(first + len(batch))
    if not done:
        raise ValueError("None of the images could be read.")
    return len(inputs) - done


def _describe(model: Classifier, fit: Fit | None) -> dict[str, Any]:
    device = device_of(model.weights)
    return {
        "input_shape": model.input_shape,
        "mean": model.mean,
        "std": model.std,
        "preprocessing": asdict(model.preprocessing.with_fit(fit)),
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "cores": usable_cores(),
        },
    }
