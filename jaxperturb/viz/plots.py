"""Line plots. Matplotlib takes half a second to import, so import this only to draw one."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image


def render(figure: Figure) -> Image.Image:
    """Through Agg directly: pyplot keeps global state, and may want a display."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def loss_plot(history: Mapping[str, np.ndarray]) -> Image.Image:
    """A panel for each term, since their scales differ by orders of magnitude."""
    figure = Figure((2.9 * len(history), 2.8), dpi=100)
    figure.subplots_adjust(0.05, 0.17, 0.99, 0.88, wspace=0.32)
    (row,) = figure.subplots(1, len(history), squeeze=False)
    for axes, name in zip(row, sorted(history, key=lambda name: name != "loss"), strict=True):
        axes.plot(history[name], marker="." if len(history[name]) < 20 else None)
        axes.set(title=name, xlabel="step")
        axes.locator_params(nbins=4)
    return render(figure)


def line_plots(
    x: np.ndarray,
    x_label: str,
    panels: Mapping[str, Mapping[str, np.ndarray]],
    x_names: Sequence[str] = (),
) -> Image.Image:
    """A panel for each y label, with a named line for each series. `x_names` mark the points."""
    figure = Figure((5.2 * len(panels), 3.8), dpi=100, layout="constrained")
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (y_label, lines) in zip(row, panels.items(), strict=True):
        for name, y in lines.items():
            axes.plot(x, y, marker="o" if len(x) < 30 else None, label=name)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.locator_params("x", nbins=6)
        if x_names:
            marked = [0]
            for index in range(1, len(x)):
                if x[index] - x[marked[-1]] > np.ptp(x) / 9:  # so that their text does not overlap
                    marked.append(index)
            axes.set_xticks(x[marked], [x_names[index] for index in marked])
        axes.legend()
    return render(figure)
