"""Turning what a user names as the data into a run's inputs, with their labels.

The commands and `run_files` all read their data through `Source`.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxperturb.checks import check_choice, check_count
from jaxperturb.io.datasets import Dataset, sample_over_classes
from jaxperturb.io.files import PathLike
from jaxperturb.io.inputs import Input, find_inputs
from jaxperturb.io.label_tables import TABLE_SUFFIXES
from jaxperturb.io.labels import FOLDERS, Classes, WordnetIds, labelled, listed_in
from jaxperturb.io.layout import IMAGE_FOLDERS, is_run_folder
from jaxperturb.io.npz import SPLITS, has_splits, read_npz
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import read_batch
from jaxperturb.runs.dataset_inputs import TorchData, dataset_inputs, is_torch_data, torch_inputs
from jaxperturb.runs.journal import Journal, Record

# Besides a table and `FOLDERS`, `labels` can ask for none, or for any that the images bring.
NO_LABELS = "none"
OWN_LABELS = "own"

# Before a run, the model's predictions on this many images are compared with their labels.
_SHIFT_SAMPLE = 64
# A shift of the labels is suspected only if it makes at least this many predictions right.
_MIN_SHIFTED_HITS = 8


class NamedDataset(NamedTuple):
    """A data set, with the name that stands for it in the results, such as "cifar10"."""

    name: str
    dataset: Dataset


@dataclass(frozen=True)
class Selection:
    """Which images to take, and where their labels are.

    Attributes:
        labels, label_column, label_offset, split, limit, seed: As in `jp.run_files`.
        needs_labels: Whether the job needs labels. Files that bring none then take those of their
            folders, unless `labels` says otherwise.
    """

    labels: PathLike | None = None
    label_column: str | None = None
    label_offset: int | None = None
    split: str | None = None
    limit: int | None = None
    seed: int = 0
    needs_labels: bool = False


def classes_of(model: Classifier, wordnet_ids: WordnetIds, offset: int = 0) -> Classes:
    """Return the reader of labels for this model."""
    return Classes(model.class_count(), model.class_names, wordnet_ids, model.head().task, offset)


def _is_npz(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npz"


def _npz_inputs(
    path: Path, split: str | None, model: Classifier, classes: Classes | None
) -> list[Input]:
    """Make inputs from a split of an .npz. None takes the test images, or else the only ones."""
    candidates = [split] if split else ["test", "train"]
    for candidate in candidates:
        dataset = read_npz(path, candidate, model.preprocessing.pixel_range)
        if dataset is not None:
            name = f"{path}/{candidate}" if has_splits(path) else str(path)
            return dataset_inputs(name, dataset, classes)
    images = f"{split} images" if split else "images"
    raise ValueError(f"{path} has no {images} under keys such as x, x_train or x_test.")


def _records_of_saved_images(inputs: Sequence[Input]) -> dict[Path, Record]:
    """Read the records of the runs that saved any of the inputs, by each image's absolute path."""
    records = {}
    for folder in {item.path.absolute().parent for item in inputs}:
        run_folder = folder.parent
        if folder.name in IMAGE_FOLDERS and is_run_folder(run_folder):
            for record in Journal(run_folder).records():
                if saved_image := record["row"].get("saved"):
                    records[run_folder / saved_image] = record
    return records


def _with_origins(inputs: Sequence[Input]) -> list[Input]:
    """Give each image that a run saved the folder and the label of the one it was made from."""
    records = _records_of_saved_images(inputs)

    def with_origin(item: Input) -> Input:
        record = records.get(item.path.absolute())
        if record is None:
            return item
        origin = Path(record.get("origin") or record["row"]["file"])
        label = record.get("label")
        return item._replace(
            origin=origin,
            folder=record.get("folder", origin.parent.name),
            label=tuple(label) if isinstance(label, list) else label,
            label_source="the run that saved the images",
        )

    return [with_origin(item) for item in inputs] if records else list(inputs)


def _labels_from_npz(
    inputs: Sequence[Input], path: Path, model: Classifier, classes: Classes
) -> list[Input]:
    """Label the images that a run saved, from the .npz that they were made from."""

    def split_and_index(origin: Path | None) -> tuple[str, str]:
        """Take apart an origin such as data.npz/test/7, or data.npz/7 in a file without splits."""
        if origin and origin.parent.name in SPLITS:
            return origin.parent.name, origin.name
        if origin and _is_npz(origin.parent):
            return "train", origin.name
        raise ValueError(f"{path} can label only images that a run has made from it.")

    keys = [split_and_index(item.origin) for item in inputs]
    originals = {
        (split, original.path.name): original
        for split in {split for split, _ in keys}
        for original in _npz_inputs(path, split, model, classes)
    }
    with_labels = []
    for item, key in zip(inputs, keys, strict=True):
        if key not in originals:
            raise ValueError(f"{path} lacks {item.origin}.")
        original = originals[key]
        with_labels.append(item._replace(label=original.label, label_source=original.label_source))
    return with_labels


def _labels_from_table_or_folders(
    inputs: Sequence[Input], classes: Classes, labels: PathLike, selection: Selection
) -> list[Input]:
    # For a sample, a table need name only some of the images.
    may_omit = selection.limit is not None and labels != FOLDERS
    return labelled(inputs, classes, labels, selection.label_column, may_omit=may_omit)


# What a user may name as a run's images.
Sources = PathLike | Sequence[PathLike] | Dataset | NamedDataset | TorchData


class Source:
    """What the user has named as the images. Files are listed at once, before a model is needed.

    Args:
        images: Files and folders; a table of files and labels; an .npz; a `Dataset`; or a PyTorch
            Dataset or DataLoader.

    Attributes:
        skipped: The files in folders that were skipped as not images.
    """

    def __init__(self, images: Sources) -> None:
        # Either a data set, or files. With a table, the files are all those below its folder.
        self._dataset: Path | Dataset | NamedDataset | TorchData | None = None
        self._files: list[Input] = []
        self._table: Path | None = None
        self.skipped: list[Path] = []
        if isinstance(images, Dataset | NamedDataset) or is_torch_data(images):
            self._dataset = images
            return
        paths = [Path(images)] if isinstance(images, str | os.PathLike) else list(map(Path, images))
        files = [path for path in paths if not path.is_dir()]
        is_one_file = len(paths) == len(files) == 1
        if is_one_file and _is_npz(files[0]):
            self._dataset = files[0]
        elif is_one_file and files[0].suffix.lower() in TABLE_SUFFIXES:
            self._table = files[0]
            self._files, _ = find_inputs([self._table.parent])
        elif any(map(_is_npz, files)):
            raise ValueError("An .npz is a whole data set, so it must be the only input.")
        else:
            self._files, self.skipped = find_inputs(paths)

    def _read_dataset(
        self, model: Classifier, classes: Classes | None, split: str | None
    ) -> list[Input]:
        """Make inputs from the data set, with its own labels unless `classes` is None."""
        if isinstance(self._dataset, Path):
            return _npz_inputs(self._dataset, split, model, classes)
        if isinstance(self._dataset, NamedDataset):
            return dataset_inputs(self._dataset.name, self._dataset.dataset, classes)
        if isinstance(self._dataset, Dataset):
            return dataset_inputs("dataset", self._dataset, classes)
        return torch_inputs(self._dataset, classes)

    def _from_dataset(
        self, model: Classifier, classes: Classes, selection: Selection
    ) -> list[Input]:
        labels = selection.labels
        if labels is None or labels == OWN_LABELS or _is_npz(labels):
            return self._read_dataset(model, classes, selection.split)
        inputs = self._read_dataset(model, None, selection.split)
        if labels == NO_LABELS:
            return inputs
        return _labels_from_table_or_folders(inputs, classes, labels, selection)

    def _from_files(self, model: Classifier, classes: Classes, selection: Selection) -> list[Input]:
        inputs = _with_origins(self._files)
        labels = selection.labels
        if self._table:
            labels = labels or OWN_LABELS
            table_classes = classes if labels == OWN_LABELS else None
            inputs = listed_in(self._table, inputs, table_classes, selection.label_column)
        bring_labels = all(item.label is not None for item in inputs)
        if labels in (None, OWN_LABELS) and selection.needs_labels:
            labels = OWN_LABELS if bring_labels else FOLDERS
        if labels == OWN_LABELS and bring_labels:
            return inputs
        if labels is None or labels in (NO_LABELS, OWN_LABELS):
            return [item._replace(label=None) for item in inputs]
        if _is_npz(labels):
            return _labels_from_npz(inputs, Path(labels), model, classes)
        return _labels_from_table_or_folders(inputs, classes, labels, selection)

    def inputs(
        self, model: Classifier, selection: Selection, wordnet_ids: WordnetIds
    ) -> list[Input]:
        """Return the selected images, with labels in the order of the model's classes."""
        classes = classes_of(model, wordnet_ids, selection.label_offset or 0)
        if selection.split is not None:
            check_choice("split", selection.split, SPLITS)
            if not isinstance(self._dataset, Path | NamedDataset):
                raise ValueError(
                    "A split is chosen from an .npz or a named data set. For files, name its "
                    "folder."
                )
        if self._dataset is None:
            inputs = self._from_files(model, classes, selection)
        else:
            inputs = self._from_dataset(model, classes, selection)
        if selection.limit is not None:
            limit = check_count("limit", selection.limit, 1, 2**62)
            inputs = _sample(inputs, limit, selection.seed)
        if selection.label_offset is None and classes.task == "softmax":
            _refuse_shifted_labels(inputs, model)
        return inputs


def _sample(inputs: Sequence[Input], count: int, seed: int) -> list[Input]:
    """Draw a sample over all classes. Without class labels, the folders stand for the classes."""
    groups = [item.label if isinstance(item.label, int) else item.folder for item in inputs]
    return [inputs[row] for row in sample_over_classes(groups, count, seed)]


def _refuse_shifted_labels(inputs: Sequence[Input], model: Classifier) -> None:
    """Raise if the model's predictions fit the labels far better when those are shifted by one.

    Labels that count from 1 would give an accuracy near 0, and attacks that succeed at once.
    """
    with_labels = [item for item in inputs if item.label is not None]
    present = {item.label for item in inputs if isinstance(item.label, int)}
    if len(present) < 2 or len(with_labels) < _MIN_SHIFTED_HITS:
        return
    shifts = [
        shift
        for shift in (-1, 1)
        if min(present) + shift >= 0 and max(present) + shift < model.class_count()
    ]
    if not shifts:
        return
    batch = read_batch(_sample(with_labels, _SHIFT_SAMPLE, 0), model)
    if not len(batch.images):
        return
    labels = np.array([item.label for item in batch.readable])
    predictions = np.asarray(model(batch.images)).argmax(1)
    correct = int((predictions == labels).sum())
    for shift in shifts:
        hits = labels[predictions == labels + shift]
        fits_far_better = len(hits) >= max(_MIN_SHIFTED_HITS, 4 * correct, len(labels) / 3)
        # A model that always predicts one class has all its hits there, whatever the labels.
        spans_classes = len(set(hits)) > 1
        if fits_far_better and spans_classes:
            raise ValueError(
                f"The labels look shifted by one. As they are, the model gets {correct} of "
                f"{len(labels)} sampled images right, and with {shift:+d} it gets {len(hits)}. "
                f"Give `label_offset={shift}` to read them so, or `label_offset=0` to keep them."
            )
