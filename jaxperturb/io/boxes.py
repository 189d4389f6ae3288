"""Object boxes for the pointing game: their JSON file, and their place on a model's input."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxperturb.checks import check_boxes
from jaxperturb.io.files import PathLike
from jaxperturb.io.images import original_size
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.fitting import place_boxes
from jaxperturb.model.inputs import check_model
from jaxperturb.model.preprocessing import Fit
from jaxperturb.types import AnyArray, Json


def read_boxes(path: Path) -> dict[str, Json]:
    """Read a JSON object that maps file names to lists of boxes. The boxes are not checked."""
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must map each file's name to its list of boxes.")
    return entries


def fit_boxes(
    boxes: Sequence[float] | Sequence[Sequence[float]] | AnyArray,
    path: PathLike,
    model: Classifier,
    *,
    fit: Fit | None = None,
) -> np.ndarray:
    """Move a photograph's boxes along with the resize and the crop of `load_images`.

    Args:
        boxes: One box (x0, y0, x1, y1), or (K, 4) of them, in the pixels of the upright photograph.
        path: The photograph's file, from which its size is read.
        model: Gives the `input_shape` and the `preprocessing`.
        fit: What was passed to `load_images`. None, the default, follows the model's preprocessing.

    Returns:
        (K, 4) boxes of (top, left, bottom, right) on the loaded image, as `score_maps` takes them.
        A box that the crop removes becomes empty.

    Example:
        >>> from PIL import Image
        >>> import jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> Image.new("RGB", (64, 32)).save("wide.png")
        >>> jp.fit_boxes([[20, 0, 40, 16]], "wide.png", model).tolist()
        [[0.0, 1.0, 4.0, 6.0]]
    """
    check_model(model)
    name = os.fspath(path)
    size, is_fitted = original_size(path, model)
    corners = check_boxes(name, boxes)
    return place_boxes(name, corners, size, model.with_fit(fit), is_fitted=is_fitted)
