"""A robustness curve as the Gabor paper's table, as a plot and as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxperturb.io.files import replacing
from jaxperturb.io.run_folder import CURVE_PLOT, CURVE_TABLE
from jaxperturb.io.tables import write_table

_COLUMNS = "epsilons", "test_set_accs", "flip_rates"


class Curve(NamedTuple):
    """`eps` is as given, before float32. The shares are fractions."""

    eps: np.ndarray
    clean_accuracy: float
    accuracy: np.ndarray
    flip_rate: np.ndarray
    norm: str = "linf"

    def rows(self) -> list[tuple[float, float, float]]:
        """eps, and then accuracy and flip rate in percent: clean, and at each radius in order."""
        percent = (np.round(100 * share, 6).tolist() for share in (self.accuracy, self.flip_rate))
        attacked = {row for row in zip(self.eps.tolist(), *percent, strict=True) if row[0] > 0}
        return [(0.0, round(100 * float(self.clean_accuracy), 6), 0.0), *sorted(attacked)]


def save(folder: Path, curve: Curve, warnings: Sequence[str]) -> list[str]:
    """Write the table and the plot. Returns the table and the warnings, as lines to print."""
    from jaxperturb.io.plots import line_plots

    rows = curve.rows()
    write_table(folder / CURVE_TABLE, _COLUMNS, (dict(zip(_COLUMNS, r, strict=True)) for r in rows))
    radii, accuracy, flips = np.transpose(rows)
    label = f"eps ({'L∞' if curve.norm == 'linf' else 'L2'})"
    plot = line_plots(radii, label, {"percent": {"accuracy": accuracy, "flip rate": flips}})
    with replacing(folder / CURVE_PLOT) as path:
        plot.save(path)
    lines = [f"{eps:10.5g} {accuracy:8.2f}% {flips:9.2f}%" for eps, accuracy, flips in rows]
    header = f"{'eps':>10} {'accuracy':>9} {'flip rate':>10}"
    return [header, *lines, *(f"Warning: {sign}" for sign in warnings)]
