"""A robustness curve as the Gabor paper's table, as a plot and as text."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxperturb.attack.robustness import Robustness
from jaxperturb.io import pictures
from jaxperturb.io.files import replacing
from jaxperturb.io.run_folder import CURVE_PLOT, CURVE_TABLE

# eps, accuracy and flip rate, the last two in percent.
Row = tuple[float, float, float]


def curve_rows(eps: Sequence[float], found: Robustness) -> list[Row]:
    """The clean row, and then each radius in order. `eps` is as given, before float32."""
    percent = (np.round(100 * share, 6).tolist() for share in (found.accuracy, found.flip_rate))
    attacked = {row for row in zip(eps, *percent, strict=True) if row[0] > 0}
    return [(0.0, round(100 * found.clean_accuracy, 6), 0.0), *sorted(attacked)]


def save(folder: Path, eps: Sequence[float], found: Robustness) -> list[str]:
    """Write the table and the plot. Returns the table and any warnings, as lines to print."""
    rows = curve_rows(eps, found)
    with replacing(folder / CURVE_TABLE) as path, path.open("w", newline="") as file:
        csv.writer(file).writerows([("epsilons", "test_set_accs", "flip_rates"), *rows])
    radii, accuracy, flips = np.transpose(rows)
    label = f"eps ({'L∞' if found.norm == 'linf' else 'L2'})"
    plot = pictures.line_plots(
        radii, label, {"percent": {"accuracy": accuracy, "flip rate": flips}}
    )
    with replacing(folder / CURVE_PLOT) as path:
        plot.save(path)
    lines = [f"{eps:10.5g} {accuracy:8.2f}% {flips:9.2f}%" for eps, accuracy, flips in rows]
    warnings = [f"Warning: {sign}" for sign in found.warnings]
    return [f"{'eps':>10} {'accuracy':>9} {'flip rate':>10}", *lines, *warnings]
