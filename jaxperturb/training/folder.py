"""The folder that `jaxperturb train` writes, in the formats of the Gabor paper's script."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxperturb.gabor.filters import family_filters
from jaxperturb.gabor.spectrum import singular_values
from jaxperturb.io.files import remove_leftovers, replacing
from jaxperturb.io.layout import (
    BEST_CHECKPOINT,
    CURVE_PLOT,
    CURVE_TABLE,
    LAST_CHECKPOINT,
    is_run_folder,
)
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.network import Network
from jaxperturb.runs.replacement import Replacement
from jaxperturb.training.result import EpochLog, Training
from jaxperturb.viz.plots import render

LOG = "log.txt"
_PARAMS = "params.txt"
_PLOT = "training.png"
_FILTERS = "kernels_epoch_{}.pdf"
_SINGULAR_VALUES = "singular_values.npz"
# These describe the best model, so further epochs would outdate them.
_FINAL_NAMES = CURVE_TABLE, CURVE_PLOT, _SINGULAR_VALUES
_FIXED_NAMES = LAST_CHECKPOINT, BEST_CHECKPOINT, LOG, _PARAMS, _PLOT, *_FINAL_NAMES
_LOG_COLUMNS = "Learning Rate", "Train Loss", "Valid Loss", "Train Acc.", "Valid Acc."


def read_log(path: Path) -> list[EpochLog]:
    """Read the complete rows of a `log.txt`, ours or the authors'."""
    rows = [line.split() for line in path.read_text(encoding="utf-8").splitlines()[1:]]
    return [EpochLog(*map(float, row)) for row in rows if len(row) == len(_LOG_COLUMNS)]


def _is_training_file(name: str) -> bool:
    return name in _FIXED_NAMES or bool(re.fullmatch(_FILTERS.format(r"\d+"), name))


def _draw_filters(bank: np.ndarray) -> Figure:
    """Draw (families, angles, size, size) filters in a grid, each on its own colour scale."""
    families, angles, size, _ = bank.shape
    bank = bank / np.maximum(np.abs(bank).max((2, 3), keepdims=True), 1e-30)
    # A line of NaN, which is drawn blank, separates the filters.
    framed = np.pad(bank, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    sheet = framed.swapaxes(1, 2).reshape(families * (size + 1), -1)[:-1, :-1]
    figure = Figure((1 + 0.8 * min(angles, 24), 1 + 0.8 * min(families, 24)))
    axes = figure.subplots()
    axes.imshow(sheet, "RdBu_r", vmin=-1, vmax=1, interpolation="none")
    centres = np.arange(max(families, angles)) * (size + 1) + (size - 1) / 2
    axes.set_xticks(centres[:angles], [f"{360 * i / angles:.0f}°" for i in range(angles)])
    axes.set_yticks(centres[:families], [f"family {i + 1}" for i in range(families)])
    return figure


class TrainFolder:
    """A training's folder, whose lock the caller holds.

    No file is written or deleted before `start`, and each is replaced whole or not at all.

    Args:
        path: The folder that the user named.
        resumed: The checkpoint that is resumed, if any.
        overwrite: Whether an earlier training in the folder may be replaced.

    Attributes:
        path: Where the files are written. Until it has replaced an earlier training, that is a
            hidden folder inside the user's.
        resumes_in_place: Whether the training resumes this folder's own last checkpoint.
    """

    def __init__(self, path: Path, resumed: Path | None, *, overwrite: bool) -> None:
        self.path = path
        self._replacement = Replacement(path)
        self._replacement.finish()  # in case a crash has cut one short
        self.resumes_in_place = (
            resumed is not None and resumed.resolve() == (path / LAST_CHECKPOINT).resolve()
        )
        if is_run_folder(path):
            raise ValueError(
                f"{path} holds another command's results. Choose another `checkpoint`."
            )
        existing = self._existing_files()
        if self.resumes_in_place or not existing:
            return
        if LAST_CHECKPOINT not in existing and BEST_CHECKPOINT not in existing:
            raise ValueError(
                f"{path} holds {existing[0]}, but no training that wrote it. Choose another "
                "`checkpoint`."
            )
        if not overwrite:
            raise ValueError(
                f"{path} holds {existing[0]} from before. Resume it with `resume` "
                f"{path / LAST_CHECKPOINT}, choose another `checkpoint`, or add `overwrite=True`."
            )
        self.path = self._replacement.staging

    @property
    def is_replacing(self) -> bool:
        """Whether an earlier training is still in the user's folder, waiting to be replaced."""
        return self.path == self._replacement.staging

    @property
    def best_checkpoint(self) -> Path:
        """The best epoch's checkpoint, or the last one if no epoch was saved as the best."""
        best = self.path / BEST_CHECKPOINT
        return best if best.exists() else self.path / LAST_CHECKPOINT

    def _existing_files(self) -> list[str]:
        """List the files in the user's folder that have names which a training writes."""
        names = (path.name for path in self._replacement.folder.glob("*"))
        return sorted(filter(_is_training_file, names))

    def start(self, *, has_epochs_left: bool) -> None:
        """Make the folder, and delete the results that further epochs would outdate."""
        self._replacement.discard()
        self.path.mkdir(parents=True, exist_ok=True)
        if self.resumes_in_place and has_epochs_left:
            for name in _FINAL_NAMES:
                (self.path / name).unlink(missing_ok=True)
        remove_leftovers(self.path)

    def publish(self) -> None:
        """Put this training in place of the earlier one, if there is one."""
        if self.is_replacing:
            self._replacement.commit(self._existing_files())
            self.path = self._replacement.folder

    def _write_lines(self, name: str, lines: Sequence[str]) -> None:
        with replacing(self.path / name) as temporary:
            temporary.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def write_params(self, settings: Mapping[str, object], network: Network) -> None:
        """Write the settings, the shape of each parameter, and the number of weights."""
        settings_line = " | ".join(f"{name}: {value}" for name, value in settings.items())
        shapes = [f"{key}: {entry.shape}" for key, entry in network.entries("parameter").items()]
        total = f"Total params: {network.parameter_count}"
        self._write_lines(_PARAMS, [settings_line, *shapes, total])

    def write_log(self, training: Training) -> None:
        """Write a row for each epoch. As in the authors' log, every cell ends with a tab."""
        rows = [_LOG_COLUMNS, *([f"{value:.6f}" for value in row] for row in training.log)]
        self._write_lines(LOG, ["".join(f"{cell}\t" for cell in row) for row in rows])

    def write_plot(self, training: Training) -> None:
        """Write the learning curves."""
        with replacing(self.path / _PLOT) as temporary:
            render(training.plot()).save(temporary)

    def write_filters(self, training: Training) -> None:
        """Write a picture of the first Gabor layer's filters, if the network has such a layer."""
        network = training.network
        if not network.gabor_layers:
            return
        bank = np.asarray(family_filters(network, training.weights, network.gabor_layers[0]))
        with replacing(self.path / _FILTERS.format(training.epochs - 1)) as temporary:
            _draw_filters(bank).savefig(temporary)

    def renumber_filters(self, epochs: int, saved_settings: Mapping[str, object]) -> None:
        """Count the pictures from 0, if version 0.1.0 has counted them from 1 up to `epochs`."""
        if not saved_settings or "optimizer" in saved_settings:  # which only later versions save
            return
        paths = [self.path / _FILTERS.format(number) for number in range(epochs + 1)]
        # Each moves down into the gap below it, so a crash leaves the rest to be moved next time.
        gap = max((n for n, path in enumerate(paths) if not path.exists()), default=epochs)
        for number in range(gap, epochs):
            paths[number + 1].replace(paths[number])

    def write_singular_values(self, model: Classifier) -> None:
        """Write the singular values of the model's first convolutions, under their names."""
        with replacing(self.path / _SINGULAR_VALUES) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **singular_values(model))
