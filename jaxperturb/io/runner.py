"""Runs a command's job over image files, batch by batch, into a run folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from jaxperturb.batching import Progress, map_in_order
from jaxperturb.classifier import Classifier
from jaxperturb.io.images import UnreadableImageError, load_image
from jaxperturb.io.inputs import Input
from jaxperturb.io.run_folder import RunFolder
from jaxperturb.ops.devices import device_of, usable_cores
from jaxperturb.preprocessing import Fit

COMMON_COLUMNS = ("file", "name", "id", "status", "error")


class Outcome(NamedTuple):
    """What a job has found for one image."""

    row: Mapping[str, Any]
    arrays: Mapping[str, Any]
    pictures: Mapping[str, Image.Image]


class Job(Protocol):
    """A command's work on arrays. `settings` are saved, and `columns` name the rows' fields."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def columns(self) -> Sequence[str]: ...

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Iterable[Outcome]: ...


class Observer(Protocol):
    """Told how a run goes."""

    def advanced(self, images_done: float) -> None: ...

    def failed(self, error: UnreadableImageError) -> None: ...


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

    def read(item: Input) -> np.ndarray | UnreadableImageError:
        try:
            return load_image(item.path, model, fit=fit)
        except UnreadableImageError as error:
            observer.failed(error)
            return error

    if batch_size is None:
        capacity = model.capacity(model.input_shape or ())
        batch_size = capacity.lanes * capacity.batch
    done = 0
    waiting: list[tuple[Input, np.ndarray | UnreadableImageError]] = []
    for first in range(0, len(inputs), batch_size):
        batch = inputs[first : first + batch_size]
        loaded = dict(zip(batch, map_in_order(read, batch, usable_cores()), strict=True))
        images = {item: image for item, image in loaded.items() if isinstance(image, np.ndarray)}
        progress = _share_of(observer.advanced, first, len(batch))
        outcomes = iter(
            job(np.stack(list(images.values())), list(images), progress) if images else ()
        )
        # The folder is touched only once there is a result, so a typo cannot cost an earlier run.
        waiting += loaded.items()
        if images and not done:
            folder.start({**job.settings, **_describe(model, fit)}, [*COMMON_COLUMNS, *job.columns])
        done += len(images)
        while done and waiting:
            item, image = waiting.pop(0)
            row = {"file": str(item.path), "name": item.name, "id": item.id}
            if isinstance(image, UnreadableImageError):
                folder.add(row | {"status": "unreadable", "error": image.reason})
            else:
                outcome = next(outcomes)
                folder.add({**row, "status": "ok", **outcome.row}, outcome.arrays, outcome.pictures)
        observer.advanced(first + len(batch))
    if not done:
        raise ValueError("None of the images could be read.")
    return len(inputs) - done


def _share_of(advanced: Callable[[float], None], first: int, count: int) -> Progress:
    return lambda done, total: advanced(first + count * done / max(total, 1))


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
