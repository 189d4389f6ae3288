"""What the runner asks of a command's work."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from jaxperturb.io.images import input_shape_of
from jaxperturb.io.inputs import Input
from jaxperturb.model.classifier import Classifier
from jaxperturb.types import Progress
from jaxperturb.viz.wording import aligned, as_typed, rate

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
    """Of a whole run: sentences, numbers to save, pictures in the folder, and a headed table."""

    lines: Sequence[str]
    numbers: Mapping[str, Any]
    plots: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()

    def as_text(self) -> list[str]:
        return [*self.lines, *aligned(self.table)]


class Job:
    """A command's work on arrays. It keeps no totals, so any batch can be done at any time.

    Attributes:
        settings: All that decides the results, apart from the model and the inputs.
        options: The keywords for the method.
        columns: The names of the rows' fields.
        verdicts: What `verdict` can return, the worst first.
        scores: The columns that the report plots and sorts by, and what each means.
        legend: What the pictures of a preview are.
        shows_heat_maps: Whether they need a colour bar.
        waves: How many times the devices' own batch it takes in one call.
    """

    model: Classifier
    settings: dict[str, Any]
    options: dict[str, Any]
    columns: Sequence[str]
    verdicts: ClassVar[Sequence[str]]
    scores: Mapping[str, str]
    legend: ClassVar[str]
    shows_heat_maps = False
    waves = 1

    def __init__(self, model: Classifier) -> None:
        self.model, self.head = model, model.head(input_shape_of(model))

    def labels(self, inputs: Sequence[Input]) -> np.ndarray | None:
        """The inputs' true labels in the head's form, or None if they have none."""
        given = [item.label for item in inputs]
        return None if None in given else self.check_labels("labels", given, len(given))

    def check_labels(self, name: str, given: Any, count: int) -> np.ndarray:
        return self.model.check_labels(name, given, (count, *input_shape_of(self.model)))

    def named(self, column: str, label: Any) -> Row:
        """A label's cell, and that of its name."""
        name = self.head.label_name(label, self.model.class_names)
        return {column: self.head.cell(label), f"{column}_name": name}

    def truth(self, label: Any, prediction: Any) -> Row:
        """The cells "label" and "correct", where the true label is known."""
        if label is None:
            return {}
        is_correct = self.head.matches(prediction, label) if self.head.can_judge else None
        return {"label": self.head.cell(label), "correct": is_correct}

    def words(self, cell: Any, probability: float | None = None) -> str:
        """A label's cell for a caption, such as "collie 99.7%"."""
        text = self.head.cell_text(cell, self.model.class_names)
        return text if probability is None else f"{text} {probability:.1%}"

    def describe(self, logits: np.ndarray) -> str:
        return self.head.describe(logits, self.model.class_names)

    def headline(self) -> str:
        """What is run, in one sentence and in the user's own notation."""
        raise NotImplementedError

    def caption(self, row: Row) -> str:
        """What came of one image, for its card in the report."""
        return ""

    def changed_since_format_1(self) -> str | None:
        """Why this job now gives other rows than in run folders of format 1, if it does."""
        return None

    def completed(self, row: Row) -> Row:
        """A row of format 1, with the cells that came later."""
        return row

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


def target_text(target: Any) -> str:
    """As it was typed. A regression's target is held as a row of values."""
    return " ".join(map(as_typed, np.ravel(target).tolist()))


def accuracy_lines(correct: Iterable[Any], title: str = "Clean accuracy") -> list[str]:
    """From the rows' "correct" cells, which are empty where no label is known."""
    known = [bool(own) for own in correct if own is not None]
    return [f"{title}: {rate(sum(known), len(known), 'images')}."] if known else []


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
