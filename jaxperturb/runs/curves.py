"""A robustness curve as the Gabor paper's table, as a plot and as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxperturb.io.files import replacing
from jaxperturb.io.layout import CURVE_PLOT, CURVE_TABLE
from jaxperturb.io.tables import write_table
from jaxperturb.viz.wording import rate_cell

_COLUMNS = "epsilons", "test_set_accs", "flip_rates"


class Curve(NamedTuple):
    """E radii, and their `names` as typed. `correct` is (N,), and the other two are (E, N)."""

    eps: np.ndarray
    names: Sequence[str]
    correct: np.ndarray
    robust: np.ndarray
    flipped: np.ndarray
    norm: str = "linf"

    def counts(self) -> list[tuple[float, str, int, int]]:
        """Each radius in order, 0 first, with its name and how many are robust and flipped."""
        robust, flipped = self.robust.sum(1).tolist(), self.flipped.sum(1).tolist()
        rows = zip(self.eps.tolist(), self.names, robust, flipped, strict=True)
        by_radius = {row[0]: row for row in rows}
        by_radius[0.0] = 0.0, "0", int(self.correct.sum()), 0
        return sorted(by_radius.values())

    def table(self) -> list[list[str]]:
        total = len(self.correct)
        rows = [
            [name, rate_cell(robust, total), rate_cell(flipped, total)]
            for _, name, robust, flipped in self.counts()
        ]
        return [["eps", "accuracy (95% interval)", "flip rate (95% interval)"], *rows]


def save(folder: Path, curve: Curve) -> None:
    """Write the table, in percent, and the plot."""
    from jaxperturb.viz.plots import curve_plot, render  # Matplotlib takes half a second to import

    radii, names, *counts = zip(*curve.counts(), strict=True)
    accuracy, flips = np.round(100 * np.array(counts) / len(curve.correct), 6)
    rows = zip(radii, accuracy.tolist(), flips.tolist(), strict=True)
    write_table(folder / CURVE_TABLE, _COLUMNS, (dict(zip(_COLUMNS, r, strict=True)) for r in rows))
    plot = curve_plot(radii, names, {"accuracy": accuracy, "flip rate": flips}, curve.norm)
    with replacing(folder / CURVE_PLOT) as path:
        render(plot).save(path)
