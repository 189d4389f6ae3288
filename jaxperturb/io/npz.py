"""Data sets in .npz files, under the keys and in the layouts that people commonly use."""

import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxperturb.checks import check_images
from jaxperturb.io.datasets import Dataset
from jaxperturb.io.labels import TEST_SPLITS, TRAIN_SPLITS
from jaxperturb.model.decoding import PixelRange

IMAGE_KEYS = ("x", "images", "image", "data")
LABEL_KEYS = ("y", "labels", "label", "targets")
_CLASS_NAME_KEYS = ("classes", "class_names")
# How each split may be spelled in a key. Keys that name no split count as the training set.
SPLITS = {"train": (*TRAIN_SPLITS, ""), "test": TEST_SPLITS}
# A longer axis is taken for a side of the image.
_MAX_CHANNELS = 4


def channels_last(images: np.ndarray) -> np.ndarray:
    """Return (N, H, W, C), from that, from (N, C, H, W) or from (N, H, W)."""
    if images.ndim == 3:
        images = images[..., None]
    is_channels_first = images.ndim == 4 and images.shape[1] <= _MAX_CHANNELS < images.shape[3]
    return np.moveaxis(images, 1, 3) if is_channels_first else images


def class_indices(labels: np.ndarray) -> np.ndarray:
    """Turn one-hot rows, whole floats or booleans into integers. Return anything else as it is."""
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    if is_one_hot:
        return labels.argmax(1)
    is_whole = labels.dtype.kind in "fb" and (labels == np.rint(labels)).all()
    return labels.astype(int) if is_whole else labels


def _as_pixels(images: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Return uint8, or float32 in [0, 1]."""
    if images.dtype == np.uint8:
        return images
    if pixel_range:
        black, white = map(np.float32, pixel_range)
        return ((images.astype(np.float32) - black) / (white - black)).clip(0, 1)
    holds_bytes = images.dtype.kind in "iu" and images.min() >= 0 and 1 < images.max() <= 255
    if holds_bytes:
        return images.astype(np.uint8)
    return check_images(images.astype(np.float32), images.shape[1:])


def _find_key(keys: Iterable[str], words: Sequence[str], split: str = "") -> str | None:
    """Find the key that joins one of `words` and `split`, in either order and any letter case."""
    by_lower_case = {key.lower(): key for key in keys}
    for word in words:
        spellings = (f"{word}_{split}", f"{split}_{word}") if split else (word,)
        for spelling in spellings:
            if spelling in by_lower_case:
                return by_lower_case[spelling]
    return None


def has_splits(path: Path) -> bool:
    """Whether any key of images in the file names a split, as `x_test` does."""
    with np.load(path, allow_pickle=False) as file:
        return any(_find_key(file, IMAGE_KEYS, split) for split in TRAIN_SPLITS + TEST_SPLITS)


def read_npz(path: Path, split: str, pixel_range: PixelRange = None) -> Dataset | None:
    """Read the "train" or "test" images of a file, or return None if it lacks that split.

    The keys are such as `x_test` and `y_test`, or `test_images` and `test_labels`, with the class
    names under `classes`. If the file has no labels, the Dataset's are None.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is missing, damaged, or not an .npz file.")
    with np.load(path, allow_pickle=False) as file:
        for spelling in SPLITS[split]:
            if images_key := _find_key(file, IMAGE_KEYS, spelling):
                break
        else:
            return None
        labels_key = _find_key(file, LABEL_KEYS, spelling)
        names_key = _find_key(file, _CLASS_NAME_KEYS)
        try:
            labels = file[labels_key] if labels_key else None
            names = file[names_key].astype(str).tolist() if names_key else None
            images = _as_pixels(channels_last(file[images_key]), pixel_range)
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"Cannot read {path}: {error}") from error
    if images.ndim != 4 or (labels is not None and labels.shape[:1] != images.shape[:1]):
        raise ValueError(f"{path} has images of shape {images.shape}, which need one label each.")
    if labels is not None and labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return Dataset(images, labels, names)  # type: ignore[arg-type]
