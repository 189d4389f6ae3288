"""The folder that `jaxperturb train` writes, in the formats of the Gabor paper's script."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.io.files import remove_leftovers, replacing
from jaxperturb.io.layout import BEST, CURVE_PLOT, CURVE_TABLE, LAST, is_run_folder
from jaxperturb.runs.replacement import Replacement
from jaxperturb.training.epochs import Figures, Training
from jaxperturb.viz import plots

LOG = "log.txt"
_PARAMS, _PLOT, _FILTERS = "params.txt", "training.png", "kernels_epoch_{}.pdf"
_OUTPUTS = LAST, BEST, LOG, _PARAMS, _PLOT, CURVE_TABLE, CURVE_PLOT
_LOG_COLUMNS = ("Learning Rate", "Train Loss", "Valid Loss", "Train Acc.", "Valid Acc.")


def read_log(path: Path) -> list[Figures]:
    rows = [line.split() for line in path.read_text(encoding="utf-8").splitlines()[1:]]
    return [Figures(*map(float, row)) for row in rows if len(row) == len(_LOG_COLUMNS)]


class TrainFolder:
    """Nothing on disk changes until `start`. Every file is replaced whole or not at all.

    The caller holds the folder's lock.

    Attributes:
        path: Where the training writes. While it replaces another, that is a hidden folder.
    """

    def __init__(self, path: Path, resumed: Path | None, *, overwrite: bool) -> None:
        self.path, self._replacement = path, Replacement(path)
        self._replacement.finish()
        self.continues = resumed is not None and resumed.resolve() == (path / LAST).resolve()
        if is_run_folder(path):
            raise ValueError(
                f"{path} holds another command's results. Choose another --checkpoint."
            )
        taken = self._outputs()
        if self.continues or not taken:
            return
        if LAST not in taken and BEST not in taken:
            raise ValueError(
                f"{path} holds {taken[0]}, but no training that wrote it. Choose another "
                "--checkpoint."
            )
        if not overwrite:
            raise ValueError(
                f"{path} holds {taken[0]} from before. Go on with --resume {path / LAST}, "
                "choose another --checkpoint, or add --overwrite."
            )
        self.path = self._replacement.staging

    @property
    def is_replacing(self) -> bool:
        return self.path == self._replacement.staging

    def _outputs(self) -> list[str]:
        """The files in the user's folder that have the names of a training's."""
        names = sorted(path.name for path in self._replacement.folder.glob("*"))
        return [n for n in names if n in _OUTPUTS or re.fullmatch(_FILTERS.format(r"\d+"), n)]

    def start(self, *, trains: bool) -> None:
        """Clear what will no longer be true: the table of a run that goes on."""
        self._replacement.discard()
        self.path.mkdir(parents=True, exist_ok=True)
        if self.continues and trains:
            for name in (CURVE_TABLE, CURVE_PLOT):
                (self.path / name).unlink(missing_ok=True)
        remove_leftovers(self.path)

    def publish(self) -> None:
        """Put this training in place of the one that it replaces, once it has a model."""
        if self.is_replacing:
            self._replacement.commit(self._outputs())
            self.path = self._replacement.folder

    def _write(self, name: str, lines: Sequence[str]) -> None:
        with replacing(self.path / name) as path:
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def write_params(self, settings: Mapping[str, Any], network: GaborNetwork) -> None:
        layers = [f"{key}: {entry.shape}" for key, entry in network.entries("parameter").items()]
        first = " | ".join(f"{name}: {value}" for name, value in settings.items())
        self._write(_PARAMS, [first, *layers, f"Total params: {network.parameter_count}"])

    def write_log(self, run: Training) -> None:
        rows = [_LOG_COLUMNS, *([f"{value:.6f}" for value in row] for row in run.log)]
        self._write(LOG, ["".join(f"{cell}\t" for cell in row) for row in rows])

    def write_plot(self, run: Training) -> None:
        _, *losses, trained, valid = np.reshape(run.log, (-1, len(_LOG_COLUMNS))).T
        panels = {
            "cross-entropy": dict(zip(("train", "valid"), losses, strict=True)),
            "accuracy, percent": {"train": trained, "valid": valid},
        }
        epochs = np.arange(run.epochs - len(run.log), run.epochs) + 1
        with replacing(self.path / _PLOT) as path:
            plots.line_plots(epochs, "epoch", panels).save(path)

    def write_filters(self, run: Training) -> None:
        """The first Gabor layer's bank, a row for each family, each filter on its own scale."""
        if not run.network.gabor_layers:
            return
        bank = np.asarray(run.network.filters(run.weights, run.network.gabor_layers[0]))
        bank = bank / np.maximum(np.abs(bank).max((2, 3), keepdims=True), 1e-30)
        families, angles, size, _ = bank.shape
        framed = np.pad(bank, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
        figure = Figure((1 + 0.8 * min(angles, 24), 1 + 0.8 * min(families, 24)))
        axes = figure.subplots()
        sheet = framed.swapaxes(1, 2).reshape(families * (size + 1), -1)[:-1, :-1]
        axes.imshow(sheet, "RdBu_r", vmin=-1, vmax=1, interpolation="none")
        centres = np.arange(max(families, angles)) * (size + 1) + (size - 1) / 2
        axes.set_xticks(centres[:angles], [f"{360 * r / angles:.0f}°" for r in range(angles)])
        axes.set_yticks(centres[:families], [f"family {f + 1}" for f in range(families)])
        with replacing(self.path / _FILTERS.format(run.epochs)) as path:
            figure.savefig(path)
