"""Matplotlib figures. Matplotlib takes half a second to import, so import this only to draw one."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from PIL import Image

from jaxperturb.io.images import to_picture
from jaxperturb.types import AnyArray
from jaxperturb.viz.pictures import PanelRow
from jaxperturb.viz.wording import NORM_NAMES

_DPI = 100
_PANEL_INCHES = 2.2
_TITLE_INCHES = 0.5
_TITLE_CHARACTERS = 28
# Points are marked on lines that have fewer than this many.
_FEW_STEPS, _FEW_POINTS = 20, 30


class InlineFigure(Figure):
    """A figure that a notebook shows by itself.

    It is not known to pyplot, which keeps global state and may want a display.
    """

    def _repr_png_(self) -> bytes:
        file = BytesIO()
        render(self).save(file, "PNG")
        return file.getvalue()


def render(figure: Figure) -> Image.Image:
    """Draw a figure as a picture."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def history_plot(history: Mapping[str, AnyArray]) -> Figure:
    """Plot (steps,) or (images, steps) terms, each in its own panel, as their scales differ."""
    if not history:
        raise ValueError("This result has no history, since its method takes no steps.")
    figure = InlineFigure((2.9 * len(history), 2.8), dpi=_DPI)
    figure.subplots_adjust(0.05, 0.17, 0.99, 0.88, wspace=0.32)
    (row,) = figure.subplots(1, len(history), squeeze=False)
    for axes, name in zip(row, sorted(history, key=lambda name: name != "loss"), strict=True):
        lines = np.asarray(history[name]).T
        axes.plot(lines, marker="." if len(lines) < _FEW_STEPS else None)
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(nbins=4)
    if len(history) < 3:
        figure.set_layout_engine("constrained")  # slower, but the margins above would be too thin
    return figure


def _name_points(axes: Axes, x: np.ndarray, names: Sequence[str]) -> None:
    """Put names on the x axis, leaving out those that would overlap."""
    marked = [0]
    for index in range(1, len(x)):
        if x[index] - x[marked[-1]] > np.ptp(x) / 9:
            marked.append(index)
    axes.set_xticks(x[marked], [names[index] for index in marked])


def line_plots(
    x: np.ndarray,
    x_label: str,
    panels: Mapping[str, Mapping[str, np.ndarray]],
    x_names: Sequence[str] = (),
) -> Figure:
    """Draw a panel for each y label, with a named line for each series.

    `x_names` are shown in place of the numbers in `x`.
    """
    figure = InlineFigure((5.2 * len(panels), 3.8), dpi=_DPI, layout="constrained")
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (y_label, lines) in zip(row, panels.items(), strict=True):
        for name, y in lines.items():
            axes.plot(x, y, marker="o" if len(x) < _FEW_POINTS else None, label=name)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.locator_params("x", nbins=6)
        if x_names:
            _name_points(axes, x, x_names)
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
    return figure


def curve_plot(
    radii: Sequence[float], names: Sequence[str], lines: Mapping[str, np.ndarray], norm: str
) -> Figure:
    """Plot percentages over rising radii, which are shown by their `names`."""
    return line_plots(np.array(radii), f"eps ({NORM_NAMES[norm]})", {"percent": lines}, names)


def _shortened(title: str) -> str:
    return "\n".join(
        line if len(line) <= _TITLE_CHARACTERS else f"{line[: _TITLE_CHARACTERS - 1]}…"
        for line in title.split("\n")
    )


def panel_plot(rows: Sequence[PanelRow]) -> Figure:
    """Draw rows of panels. Their titles stay text in a PDF or SVG, and pixels stay sharp."""
    height, width = rows[0].panels[0].pixels.shape[:2]
    columns = len(rows[0].panels)
    has_heat_maps = any(panel.is_heat_map for row in rows for panel in row.panels)
    has_row_titles = any(row.title for row in rows)
    title_lines = max(panel.title.count("\n") + 1 for row in rows for panel in row.panels)
    row_inches = _PANEL_INCHES * min(height / width, 2) + _TITLE_INCHES * title_lines / 2
    across = _PANEL_INCHES * columns + (1.2 if has_row_titles else 0)
    down = row_inches * len(rows) + (_TITLE_INCHES if has_heat_maps else 0)
    figure = InlineFigure((across, down), dpi=_DPI, layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for row, row_axes in zip(rows, grid, strict=True):
        for panel, axes in zip(row.panels, row_axes, strict=True):
            picture = to_picture(np.asarray(panel.pixels)).convert("RGB")
            axes.imshow(picture, interpolation="none" if max(height, width) <= 256 else "auto")
            # A class name may hold dollar signs, which are not mathematics.
            axes.set_title(_shortened(panel.title), fontsize=10, parse_math=False)
            axes.set(xticks=[], yticks=[])
        row_axes[0].set_ylabel(row.title, rotation=0, ha="right", va="center", parse_math=False)
    with_bar = [a for a, panel in zip(grid[-1], rows[-1].panels, strict=True) if panel.is_heat_map]
    if with_bar:
        bar_axes = with_bar[0].inset_axes((0.1, -0.12, 0.8, 0.06))
        figure.colorbar(ScalarMappable(cmap="viridis"), bar_axes, location="bottom", ticks=[0, 1])
    return figure
