"""Labelled images in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    """(N, H, W, C) uint8 `images`, and (N,) class indices."""

    images: np.ndarray
    labels: np.ndarray
    class_names: Sequence[str] | None = None
