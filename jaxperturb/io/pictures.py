"""Arrays as pictures, and the figures that commands save."""

from collections.abc import Mapping, Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxperturb.io.images import matplotlib_data, to_picture
from jaxperturb.ops.windows import ceil_div

_PANEL_SIDE, _THUMBNAIL_SIDE, _PREVIEW_SIDE = 224, 160, 128


def small(pixels: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, C) at a preview's size, with three channels if it has any."""
    height, width = pixels.shape[:2]
    factor = ceil_div(max(height, width), _PREVIEW_SIDE)  # whole ones are several times faster
    size = max(1, width // factor), max(1, height // factor)
    shrunk = cv2.resize(np.asarray(pixels, np.float32), size, interpolation=cv2.INTER_AREA)
    return shrunk if shrunk.ndim == pixels.ndim else np.dstack([shrunk] * 3)


@cache
def _jet() -> np.ndarray:
    levels = np.arange(256, dtype=np.uint8)[:, None]
    return cv2.applyColorMap(levels, cv2.COLORMAP_JET)[:, 0, ::-1] / np.float32(255)


def heat_map(saliency: np.ndarray) -> np.ndarray:
    """Blue for 0, through green, to red for 1."""
    return _jet().take(np.intp(256 * np.asarray(saliency)), 0, mode="clip")


def overlay(image: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    total = heat_map(saliency) + image
    return total / total.max()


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
