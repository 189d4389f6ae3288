"""Arrays as pictures, and the figures that commands save."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxperturb.io.images import matplotlib_data, to_picture, visible
from jaxperturb.ops.windows import ceil_div

_PANEL_SIDE, _THUMBNAIL_SIDE, _PREVIEW_SIDE = 224, 160, 128
_MARGIN = 8


def small(pixels: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, C) at a preview's size, with three channels if it has any."""
    pixels = visible(pixels)
    height, width = pixels.shape[:2]
    factor = ceil_div(max(height, width), _PREVIEW_SIDE)  # whole ones are several times faster
    size = max(1, width // factor), max(1, height // factor)
    shrunk = cv2.resize(np.asarray(pixels, np.float32), size, interpolation=cv2.INTER_AREA)
    return shrunk if shrunk.ndim == pixels.ndim else np.dstack([shrunk] * 3)


@cache
def _viridis() -> np.ndarray:
    levels = np.arange(256, dtype=np.uint8)[:, None]
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[:, 0, ::-1] / np.float32(255)


def heat_map(saliency: np.ndarray) -> np.ndarray:
    """Dark violet for 0 to yellow for 1, in equal steps of lightness."""
    return _viridis().take(np.intp(256 * np.asarray(saliency)), 0, mode="clip")


def overlay(image: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """The image is grey, so that every colour belongs to the map."""
    grey = image @ np.full((image.shape[2], 1), 1 / image.shape[2], np.float32)
    return 0.6 * heat_map(saliency) + 0.4 * grey


def amplified(noise: np.ndarray) -> tuple[np.ndarray, float]:
    """Noise around grey, as strong as fits, and the factor that it was multiplied by."""
    gain = 0.5 / (np.abs(noise).max() or 0.5)
    return 0.5 + gain * noise, gain


def attack_preview(image: np.ndarray, adversarial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    attacked = small(adversarial)
    return attacked, amplified(attacked - small(image))[0]


def boxed(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The image with a red outline on the (top, left, bottom, right) box, unless that is empty."""
    picture, (top, left, bottom, right) = to_picture(image).convert("RGB"), box.tolist()
    if bottom > top:
        outline = left, top, right - 1, bottom - 1
        ImageDraw.Draw(picture).rectangle(outline, outline="red", width=ceil_div(len(image), 128))
    return np.asarray(picture) / 255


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


def side_by_side(panels: Mapping[str, np.ndarray], heat_maps: Collection[str] = ()) -> Image.Image:
    """Pictures of one size in a row, under two-line titles. Small ones are enlarged.

    The panels named in `heat_maps` get a colour bar below them.
    """
    height, width = next(iter(panels.values())).shape[:2]
    zoom, pitch, header = ceil_div(_PANEL_SIDE, max(height, width)), panel_pitch(height, width), 48
    size = width * zoom, height * zoom
    bottom = header + size[1] + _MARGIN
    sheet = Image.new("RGB", (len(panels) * pitch, bottom + (20 if heat_maps else 0)), "white")
    for index, (title, pixels) in enumerate(panels.items()):
        centre = pitch // 2 + index * pitch
        panel = to_picture(pixels).resize(size, Image.Resampling.NEAREST)
        sheet.paste(panel, (centre - size[0] // 2, header))
        text = _shortened(title, pitch - _MARGIN)
        ImageDraw.Draw(sheet).text((centre, 6), text, "black", _font(), "ma", align="center")
        if title in heat_maps:
            _draw_colour_bar(sheet, centre, bottom)
    return sheet


def grid_of(
    lines: Sequence[tuple[str, Sequence[tuple[np.ndarray, str]]]], has_heat_maps: bool
) -> Image.Image:
    """Rows of (picture, caption), each with its title on the left."""
    height, width = lines[0][1][0][0].shape[:2]
    zoom, left = _THUMBNAIL_SIDE / max(height, width), _THUMBNAIL_SIDE
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    across, down = (
        _THUMBNAIL_SIDE + 4,
        max(size[1] + 22, 18 * max(t.count("\n") + 1 for t, _ in lines)),
    )
    sheet = Image.new("RGB", (left + across * len(lines[0][1]), down * len(lines)), "white")
    if has_heat_maps:
        sheet = sheet.resize((sheet.width, sheet.height + 20))
        _draw_colour_bar(sheet, left + across // 2 - 20, sheet.height - 16)
    draw = ImageDraw.Draw(sheet)
    for row, (title, panels) in enumerate(lines):
        draw.text((6, row * down + 2), title, "black", _font())
        for column, (pixels, caption) in enumerate(panels):
            x, y = left + column * across, row * down
            sheet.paste(to_picture(pixels).resize(size, Image.Resampling.BOX), (x, y))
            draw.text((x, y + size[1] + 1), caption, "black", _font())
    return sheet
