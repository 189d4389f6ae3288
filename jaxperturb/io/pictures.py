"""Arrays as pictures, and the figures that commands save."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import colormaps, get_data_path
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from jaxperturb.io.images import to_picture
from jaxperturb.ops.windows import ceil_div

_PANEL_SIDE, _THUMBNAIL_SIDE = 224, 160


def heat_map(saliency: np.ndarray) -> np.ndarray:
    """Blue for 0, through green, to red for 1."""
    return colormaps["jet"](saliency)[..., :3]


def overlay(image: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    total = heat_map(saliency) + image
    return total / total.max()


def amplified(noise: np.ndarray) -> tuple[np.ndarray, float]:
    """Noise around grey, as strong as fits, and the factor that it was multiplied by."""
    gain = 0.5 / (np.abs(noise).max() or 0.5)
    return 0.5 + gain * noise, gain


def boxed(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The image with a red outline on the (top, left, bottom, right) box, unless that is empty."""
    picture, (top, left, bottom, right) = to_picture(image).convert("RGB"), box.tolist()
    if bottom > top:
        outline = left, top, right - 1, bottom - 1
        ImageDraw.Draw(picture).rectangle(outline, outline="red", width=ceil_div(len(image), 128))
    return np.asarray(picture) / 255


def render(figure: Figure) -> Image.Image:
    """Through Agg directly: pyplot keeps global state, and may want a display."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)


def side_by_side(panels: Mapping[str, np.ndarray]) -> Image.Image:
    """Pictures of one size in a row, under two-line titles. Small ones are enlarged."""
    height, width = next(iter(panels.values())).shape[:2]
    zoom, margin, header = ceil_div(_PANEL_SIDE, max(height, width)), 8, 48
    size = width * zoom, height * zoom
    pitch = max(size[0], _PANEL_SIDE) + margin
    sheet = Image.new("RGB", (margin + len(panels) * pitch, header + size[1] + margin), "white")
    for index, (title, pixels) in enumerate(panels.items()):
        centre = (margin + pitch) // 2 + index * pitch
        panel = to_picture(pixels).resize(size, Image.Resampling.NEAREST)
        sheet.paste(panel, (centre - size[0] // 2, header))
        ImageDraw.Draw(sheet).text((centre, 6), title, "black", _font(), "ma", align="center")
    return sheet


def grid_of(lines: Sequence[tuple[str, Sequence[tuple[np.ndarray, str]]]]) -> Image.Image:
    """Rows of (picture, caption), each with its title on the left."""
    height, width = lines[0][1][0][0].shape[:2]
    zoom, left = _THUMBNAIL_SIDE / max(height, width), _THUMBNAIL_SIDE
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    across, down = (
        _THUMBNAIL_SIDE + 4,
        max(size[1] + 22, 18 * max(t.count("\n") + 1 for t, _ in lines)),
    )
    sheet = Image.new("RGB", (left + across * len(lines[0][1]), down * len(lines)), "white")
    draw = ImageDraw.Draw(sheet)
    for row, (title, panels) in enumerate(lines):
        draw.text((6, row * down + 2), title, "black", _font())
        for column, (pixels, caption) in enumerate(panels):
            x, y = left + column * across, row * down
            sheet.paste(to_picture(pixels).resize(size, Image.Resampling.BOX), (x, y))
            draw.text((x, y + size[1] + 1), caption, "black", _font())
    return sheet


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
    x: np.ndarray, x_label: str, panels: Mapping[str, Mapping[str, np.ndarray]]
) -> Image.Image:
    """A panel for each y label, with a named line for each series."""
    figure = Figure((5.2 * len(panels), 3.8), dpi=100, layout="constrained")
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (y_label, lines) in zip(row, panels.items(), strict=True):
        for name, y in lines.items():
            axes.plot(x, y, marker="o" if len(x) < 30 else None, label=name)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.legend()
    return render(figure)
