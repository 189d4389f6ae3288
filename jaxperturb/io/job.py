"""What the runner asks of a command's work."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from jaxperturb.batching import Progress
from jaxperturb.classifier import Classifier
from jaxperturb.io.inputs import Input

BOX_COLUMNS = ("top", "left", "bottom", "right")
Row = Mapping[str, Any]


class Outcome(NamedTuple):
    """What a job has found for one image.

    Attributes:
        row: Its line of the table.
        preview: Pictures of one size for the report, made with `pictures.small`.
        figures: Draws its large pictures, by name. Most images of a long run get none.
        arrays: Saved together.
        copies: Image-sized arrays that follow from the rest. They are saved only with figures.
        files: Images to read back, by their path in the run.
        details: More rows, which only `Job.finish` reads, as the row's "details".
    """

    row: Row
    preview: Sequence[np.ndarray]
    figures: Callable[[], Mapping[str, Image.Image]] = dict
    arrays: Mapping[str, Any] = {}
    copies: Mapping[str, Any] = {}
    files: Mapping[str, np.ndarray] = {}
    details: Sequence[Row] = ()


class Summary(NamedTuple):
    """Of a whole run: sentences for the user, numbers to save, and pictures in the folder."""

    lines: Sequence[str]
    numbers: Mapping[str, Any]
    plots: Sequence[str] = ()


class Job:
    """A command's work on arrays. It keeps no totals, so any batch can be done at any time.

    Attributes:
        settings: All that decides the results, apart from the model and the inputs.
        options: The keywords for the method.
        columns: The names of the rows' fields.
        verdicts: What `verdict` can return, the worst first.
        scores: The columns that the report plots and sorts by.
        legend: What the pictures of a preview are.
        waves: How many times the devices' own batch it takes in one call.
    """

    model: Classifier
    settings: dict[str, Any]
    options: dict[str, Any]
    columns: ClassVar[Sequence[str]]
    verdicts: ClassVar[Sequence[str]]
    scores: ClassVar[Sequence[str]]
    legend: ClassVar[str]
    waves = 1

    def prepare(self, earlier: Path | None, progress: Progress) -> None:
        """Slow work before the first batch. `earlier` is the folder of a run that goes on."""

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        """Do the device's work now. The result is called later for each image, in any thread."""
        raise NotImplementedError

    def start(self, folder: Path) -> None:
        """Save what is known before the first row."""

    def verdict(self, row: Row) -> str:
        return self.verdicts[0]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        """Save what concerns the whole run. `rows` are those of the images that were done."""
        raise NotImplementedError


def with_defaults(function: Callable[..., Any], **given: Any) -> dict[str, Any]:
    """The given keywords, with the function's own default for each None, so that all are saved."""
    parameters = inspect.signature(function).parameters
    return {
        name: parameters[name].default if value is None else value
        for name, value in given.items()
        if name in parameters
    }


def all_settings(
    function: Callable[..., Any], given: Row, own: Iterable[str] = ()
) -> dict[str, Any]:
    """Every keyword of a driver, but for those that the runner or the job's `own` code sets."""
    reserved = {"key", "ids", "progress", *own}
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in reserved]
    for name in (name for name, value in given.items() if name not in names and value is not None):
        raise ValueError(f"{name} is not a setting of {function.__name__}.")
    return with_defaults(function, **{name: given.get(name) for name in names})
