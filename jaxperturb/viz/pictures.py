"""Arrays as pictures, and sheets of titled panels.

The commands draw their figures here, with Pillow, which is many times quicker than Matplotlib.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxperturb.io.images import matplotlib_data, to_picture, visible
from jaxperturb.ops.windows import ceil_div
from jaxperturb.types import AnyArray

# Sizes in pixels: of a figure's panel, of one in a contact sheet, and of one in the report.
_PANEL_SIDE = 224
_THUMBNAIL_SIDE = 160
_PREVIEW_SIDE = 128
_MARGIN = 8
_TITLE_HEIGHT = 48
_LINE_HEIGHT = 18
_COLOUR_BAR_HEIGHT = 20


class Panel(NamedTuple):
    """A picture of (H, W) or (H, W, C) values in [0, 1]. A heat map gets a colour bar."""

    title: str
    pixels: AnyArray
    is_heat_map: bool = False


class PanelRow(NamedTuple):
    """One row of a sheet, with a title to its left."""

    title: str
    panels: Sequence[Panel]


def small(pixels: AnyArray) -> np.ndarray:
    """Shrink (H, W) or (H, W, C) values to a preview's size. One channel becomes three."""
    pixels = visible(np.asarray(pixels))
    height, width = pixels.shape[:2]
    factor = ceil_div(max(height, width), _PREVIEW_SIDE)  # whole factors are several times faster
    size = max(1, width // factor), max(1, height // factor)
    shrunk = cv2.resize(np.asarray(pixels, np.float32), size, interpolation=cv2.INTER_AREA)
    return shrunk if shrunk.ndim == pixels.ndim else np.dstack([shrunk] * 3)


@cache
def _viridis() -> np.ndarray:
    levels = np.arange(256, dtype=np.uint8)[:, None]
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[:, 0, ::-1] / np.float32(255)


def heat_map(saliency: AnyArray) -> np.ndarray:
    """Dark violet for 0 to yellow for 1, in equal steps of lightness."""
    return _viridis().take(np.intp(256 * np.asarray(saliency)), 0, mode="clip")


def overlay(image: AnyArray, saliency: AnyArray) -> np.ndarray:
    """Lay a heat map over the image. The image is grey, so every colour belongs to the map."""
    grey = np.asarray(image) @ np.full((image.shape[2], 1), 1 / image.shape[2], np.float32)
    return 0.6 * heat_map(saliency) + 0.4 * grey


def amplified(noise: np.ndarray) -> tuple[np.ndarray, float]:
    """Noise around grey, as strong as fits, and the factor that it was multiplied by."""
    gain = 0.5 / (np.abs(noise).max() or 0.5)
    return 0.5 + gain * noise, gain


def signed_map(values: np.ndarray) -> np.ndarray:
    """Colour (H, W) values red where they are positive, blue where negative, and white at 0."""
    # A few gradients are far larger than the rest, and would leave all else white.
    sizes = np.abs(values)
    scaled = np.clip(values / (np.quantile(sizes, 0.995) or sizes.max() or 1), -1, 1)
    red, blue = scaled.clip(0), (-scaled).clip(0)
    return np.dstack([1 - blue, 1 - red - blue, 1 - red])


def attack_preview(image: AnyArray, adversarial: AnyArray) -> tuple[np.ndarray, np.ndarray]:
    """The attacked image and its amplified noise, at a preview's size."""
    attacked = small(adversarial)
    return attacked, amplified(attacked - small(image))[0]


def boxed(image: AnyArray, box: AnyArray) -> np.ndarray:
    """The image with a red outline on the (top, left, bottom, right) box, unless that is empty."""
    picture = to_picture(np.asarray(image)).convert("RGB")
    top, left, bottom, right = box.tolist()
    if bottom > top:
        outline = left, top, right - 1, bottom - 1
        ImageDraw.Draw(picture).rectangle(outline, outline="red", width=ceil_div(len(image), 128))
    return np.asarray(picture) / 255


def greyed_out(image: AnyArray, boxes: AnyArray) -> np.ndarray:
    """The image with grey in each of the (boxes, 4) boxes."""
    shown = np.array(image)
    for top, left, bottom, right in boxes.tolist():
        shown[top:bottom, left:right] = 0.5
    return shown


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(matplotlib_data("fonts/ttf/DejaVuSans.ttf"), 14)


def panel_pitch(height: int, width: int) -> int:
    """The pixels from one panel of `side_by_side` to the next."""
    return max(width * ceil_div(_PANEL_SIDE, max(height, width)), _PANEL_SIDE) + _MARGIN


def _draw_colour_bar(sheet: Image.Image, centre: int, top: int) -> None:
    bar = to_picture(heat_map(np.tile(np.linspace(0, 1, 160), (12, 1))))
    sheet.paste(bar, (centre - bar.width // 2, top))
    for text, side, anchor in (("0", -1, "rm"), ("1", 1, "lm")):
        place = centre + side * (bar.width // 2 + 6), top + bar.height // 2
        ImageDraw.Draw(sheet).text(place, text, "black", _font(), anchor)


def _shortened(title: str, width: int) -> str:
    lines = []
    for line in title.splitlines():
        while _font().getlength(line) > width:
            line = line[:-2] + "…"
        lines.append(line)
    return "\n".join(lines)


def side_by_side(panels: Sequence[Panel]) -> Image.Image:
    """Draw panels of one size in a row, under two-line titles. Small ones are enlarged."""
    height, width = panels[0].pixels.shape[:2]
    zoom, pitch = ceil_div(_PANEL_SIDE, max(height, width)), panel_pitch(height, width)
    size = width * zoom, height * zoom
    bottom = _TITLE_HEIGHT + size[1] + _MARGIN
    bar_height = _COLOUR_BAR_HEIGHT if any(panel.is_heat_map for panel in panels) else 0
    sheet = Image.new("RGB", (len(panels) * pitch, bottom + bar_height), "white")
    for index, panel in enumerate(panels):
        centre = pitch // 2 + index * pitch
        picture = to_picture(np.asarray(panel.pixels)).resize(size, Image.Resampling.NEAREST)
        sheet.paste(picture, (centre - size[0] // 2, _TITLE_HEIGHT))
        text = _shortened(panel.title, pitch - _MARGIN)
        ImageDraw.Draw(sheet).text((centre, 6), text, "black", _font(), "ma", align="center")
        if panel.is_heat_map:
            _draw_colour_bar(sheet, centre, bottom)
    return sheet


def grid_of(rows: Sequence[PanelRow]) -> Image.Image:
    """Draw rows of small panels. Each row has its title on the left, and each panel its below."""
    height, width = rows[0].panels[0].pixels.shape[:2]
    zoom, left = _THUMBNAIL_SIDE / max(height, width), _THUMBNAIL_SIDE
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    title_lines = max(row.title.count("\n") + 1 for row in rows)
    across = _THUMBNAIL_SIDE + 4
    down = max(size[1] + _LINE_HEIGHT + 4, _LINE_HEIGHT * title_lines)
    has_heat_maps = any(panel.is_heat_map for row in rows for panel in row.panels)
    bar_height = _COLOUR_BAR_HEIGHT if has_heat_maps else 0
    sheet_size = left + across * len(rows[0].panels), down * len(rows) + bar_height
    sheet = Image.new("RGB", sheet_size, "white")
    if has_heat_maps:
        _draw_colour_bar(sheet, left + across // 2 - 20, sheet.height - 16)
    draw = ImageDraw.Draw(sheet)
    for number, row in enumerate(rows):
        top = number * down
        draw.text((6, top + 2), row.title, "black", _font())
        for column, panel in enumerate(row.panels):
            picture = to_picture(np.asarray(panel.pixels)).resize(size, Image.Resampling.BOX)
            sheet.paste(picture, (left + column * across, top))
            draw.text((left + column * across, top + size[1] + 1), panel.title, "black", _font())
    return sheet
