"""What the runner asks of a command's work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from jaxperturb.engine.declaration import Declaration
from jaxperturb.engine.settings import Settings
from jaxperturb.io.inputs import Input
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.fitting import input_shape_of
from jaxperturb.model.heads import Cell
from jaxperturb.types import AnyArray, Json, Labels, Progress, PyTree
from jaxperturb.viz.wording import aligned, as_typed, rate

BOX_COLUMNS = ("top", "left", "bottom", "right")
# The cells of one line of a table, by their columns.
Row: TypeAlias = Mapping[str, Json]
# A batch holds this many times the devices' own, for a job whose images finish at different steps
# and so need others in waiting, or for one that is over too soon to keep the lanes busy.
QUEUED_WAVES, QUICK_WAVES = 16, 8
# A headline names a setting only if it has at most this many values.
_MOST_VALUES_SHOWN = 8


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
    arrays: Mapping[str, PyTree] = {}
    copies: Mapping[str, PyTree] = {}
    files: Mapping[str, AnyArray] = {}
    details: Sequence[Row] = ()


class Summary(NamedTuple):
    """What a whole run came to.

    Attributes:
        lines: Sentences for the terminal and the report.
        numbers: What `summary.json` holds.
        plots: The names of pictures in the run folder, for the report.
        table: Rows of text, the first of which holds the headings.
    """

    lines: Sequence[str]
    numbers: Mapping[str, Json]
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
    settings: Settings
    options: Settings
    columns: Sequence[str]
    verdicts: ClassVar[Sequence[str]]
    scores: Mapping[str, str]
    legend: ClassVar[str]
    shows_heat_maps = False
    waves = 1

    def __init__(self, model: Classifier) -> None:
        self.model = model
        self.image_shape = input_shape_of(model)
        self.head = model.head(self.image_shape)

    def labels(self, inputs: Sequence[Input]) -> np.ndarray | None:
        """The inputs' true labels in the head's form, or None if they have none."""
        labels: list = [item.label for item in inputs]
        return None if None in labels else self.check_labels("labels", labels, len(labels))

    def check_labels(self, name: str, labels: Labels, count: int) -> np.ndarray:
        return self.model.check_labels(name, labels, (count, *self.image_shape))

    def named(self, column: str, label: AnyArray) -> Row:
        """A label's cell, and that of its name."""
        name = self.head.label_name(label, self.model.class_names)
        return {column: self.head.cell(label), f"{column}_name": name}

    def truth(self, label: AnyArray | None, prediction: AnyArray) -> Row:
        """The cells "label" and "correct", where the true label is known."""
        if label is None:
            return {}
        is_correct = self.head.matches(prediction, label) if self.head.can_judge else None
        return {"label": self.head.cell(label), "correct": is_correct}

    def words(self, cell: Cell, probability: float | None = None) -> str:
        """A label's cell for a caption, such as "collie 99.7%"."""
        text = self.head.cell_text(cell, self.model.class_names)
        return text if probability is None else f"{text} {probability:.1%}"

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
        """Slow work before the first batch. `earlier` is the folder of a run that resumes."""

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        """Do the device's work now. The result is called later for each image, in any thread."""
        raise NotImplementedError

    def start(self, folder: Path) -> None:
        """Save what is known before the first row."""

    def verdict(self, row: Row) -> str:
        """One of the `verdicts`, by which the report sorts and filters."""
        return self.verdicts[0]

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        """Save what concerns the whole run. `rows` are those of the images that were done."""
        raise NotImplementedError


def ids_of(inputs: Sequence[Input]) -> np.ndarray:
    return np.array([item.id for item in inputs], np.uint32)


def target_text(target: Labels) -> str:
    """A target as it was typed. A regression's target is held as a row of values."""
    return " ".join(map(as_typed, np.ravel(target).tolist()))


def settings_text(settings: Settings) -> list[str]:
    """Each setting that is short enough for a headline, as its name and its value."""
    return [
        f"{name} {as_typed(value)}"
        for name, value in settings.items()
        if value is not None and not callable(value) and np.size(value) <= _MOST_VALUES_SHOWN
    ]


def accuracy_lines(correct: Iterable[object], title: str = "Clean accuracy") -> list[str]:
    """State the accuracy, from the rows' "correct" cells. They are None where no label is known."""
    verdicts = [bool(cell) for cell in correct if cell is not None]
    return [f"{title}: {rate(sum(verdicts), len(verdicts), 'images')}."] if verdicts else []


def all_settings(
    method: Declaration, image_shape: Sequence[int], given: Settings, own: Sequence[str] = ()
) -> Settings:
    """Every setting of a method with its value, apart from the `own` ones that the job sets."""
    given = method.bound | given
    method.refuse_unknown([name for name, value in given.items() if value is not None], own)
    settings = method.resolve(image_shape, given)
    for name, setting in method.settings.items():
        # The inputs come in batches, so values for each image would go to the wrong ones.
        if setting.has_rows(settings[name]) and np.ndim(settings[name]) == 1:
            raise ValueError(f"`{name}` is one number for a whole run, not {settings[name]!r}.")
    return {name: value for name, value in settings.items() if name not in own}
