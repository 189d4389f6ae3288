"""The one way in for data: from what a user names to a run's inputs, with their labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxperturb.checks import check_choice, check_count
from jaxperturb.io.array_inputs import SPLITS, dataset_inputs, read_npz, torch_inputs
from jaxperturb.io.datasets import Dataset, sample_over_classes
from jaxperturb.io.files import PathLike
from jaxperturb.io.inputs import Input, find_inputs
from jaxperturb.io.label_tables import TABLE_SUFFIXES, read_label_table
from jaxperturb.io.labels import FOLDERS, Classes, labelled
from jaxperturb.io.layout import ADVERSARIAL, RESTORED, is_run_folder
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import read_batch
from jaxperturb.runs.journal import Journal, Record

# Values of `labels` beside a table and `FOLDERS`: use none, or whatever the images bring.
NO_LABELS, OWN_LABELS = "none", "own"
# The images whose predictions are compared with their labels before a run.
_SHIFT_SAMPLE, _LEAST_SHIFTED_HITS = 64, 8


class NamedDataset(NamedTuple):
    name: str
    dataset: Dataset


@dataclass(frozen=True)
class Selection:
    """Which images to take, and where their labels are. `jp.run_files` documents the fields."""

    labels: PathLike | None = None
    label_column: str | None = None
    label_offset: int | None = None
    split: str | None = None
    limit: int | None = None
    seed: int = 0
    needs_labels: bool = False


def classes_of(
    model: Classifier, wordnet_ids: Callable[[int], Sequence[str]], offset: int = 0
) -> Classes:
    return Classes(model.class_count(), model.class_names, wordnet_ids, model.head().task, offset)


def _is_npz(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == ".npz"


def _npz_inputs(
    path: Path, split: str | None, model: Classifier, classes: Classes | None
) -> list[Input]:
    """By default the test images, or the only ones."""
    for name in [split] if split else ["test", "train"]:
        if dataset := read_npz(path, name, model.preprocessing.pixel_range):
            return dataset_inputs(f"{path}/{name}", dataset, classes)
    raise ValueError(f"{path} has no {split or ''} images under keys such as x, x_train or x_test.")


def _with_origins(inputs: Sequence[Input]) -> list[Input]:
    """An image that a run saved takes the folder and the label of the one it was made from."""
    runs = {item.path.absolute().parent for item in inputs}
    records: dict[Path, Record] = {}
    for saved in runs:
        if saved.name in (ADVERSARIAL, RESTORED) and is_run_folder(saved.parent):
            own = (
                record for record in Journal(saved.parent).records() if record["row"].get("saved")
            )
            records |= {saved.parent / record["row"]["saved"]: record for record in own}

    def traced(item: Input) -> Input:
        if (record := records.get(item.path.absolute())) is None:
            return item
        origin = Path(record.get("origin") or record["row"]["file"])
        label = record.get("label")
        return item._replace(
            origin=origin,
            folder=record.get("folder", origin.parent.name),
            label=tuple(label) if isinstance(label, list) else label,
            label_source="the run that saved the images",
        )

    return list(map(traced, inputs)) if records else list(inputs)


def _labels_from_npz(
    inputs: Sequence[Input], path: Path, model: Classifier, classes: Classes
) -> list[Input]:
    """For saved images, whose origins are such as data.npz/test/7."""
    splits = {item.origin.parent.name if item.origin else "" for item in inputs}
    if not splits <= SPLITS.keys():
        raise ValueError(f"{path} can label only images that a run has made from it.")
    known = {
        i.path.parts[-2:]: i for split in splits for i in _npz_inputs(path, split, model, classes)
    }
    sources = [known.get((item.origin or item.path).parts[-2:]) for item in inputs]
    if None in sources:
        raise ValueError(f"{path} lacks {inputs[sources.index(None)].origin}.")
    return [
        item._replace(label=source.label, label_source=source.label_source)
        for item, source in zip(inputs, sources, strict=True)
        if source
    ]


class Source:
    """What the user has named as the images. Files are listed at once, before a model is needed.

    Attributes:
        skipped: The files in folders that were passed over as not images.
    """

    def __init__(self, given: Any) -> None:
        self._data, self._table, self._files = None, None, list[Input]()
        self.skipped: list[Path] = []
        is_torch = hasattr(given, "batch_sampler") or any(
            kind.__module__.startswith("torch.") for kind in type(given).__mro__
        )
        if is_torch or isinstance(given, Dataset | NamedDataset):
            self._data = given
            return
        paths = [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))
        wholes = [
            p for p in paths if not p.is_dir() and p.suffix.lower() in (".npz", *TABLE_SUFFIXES)
        ]
        if len(paths) == 1 and _is_npz(paths[0]):
            self._data = paths[0]
        elif len(paths) == 1 and wholes:
            self._table, self._files = paths[0], find_inputs([paths[0].parent])[0]
        elif any(map(_is_npz, wholes)):
            raise ValueError("An .npz is a whole data set, so it must be the only input.")
        else:
            self._files, self.skipped = find_inputs(paths)

    def _from_data(
        self, model: Classifier, classes: Classes | None, split: str | None
    ) -> list[Input]:
        if isinstance(self._data, Path):
            return _npz_inputs(self._data, split, model, classes)
        if isinstance(self._data, NamedDataset):
            return dataset_inputs(*self._data, classes)
        if isinstance(self._data, Dataset):
            return dataset_inputs("dataset", self._data, classes)
        return torch_inputs(self._data, classes)

    def _from_files(self, model: Classifier, classes: Classes, selection: Selection) -> list[Input]:
        inputs, labels = _with_origins(self._files), selection.labels
        if self._table:
            paths = [item.path for item in inputs]
            named, _ = read_label_table(self._table, paths, selection.label_column, is_source=True)
            inputs, labels = [inputs[number] for number in sorted(named)], labels or OWN_LABELS
            if labels == OWN_LABELS:
                inputs = labelled(inputs, classes, self._table, selection.label_column)
        has_own = all(item.label is not None for item in inputs)
        if labels in (None, OWN_LABELS) and selection.needs_labels:
            labels = OWN_LABELS if has_own else FOLDERS
        if labels == OWN_LABELS and has_own:
            return inputs
        if labels is None or labels in (NO_LABELS, OWN_LABELS):
            return [item._replace(label=None) for item in inputs]
        if _is_npz(labels):
            return _labels_from_npz(inputs, Path(labels), model, classes)
        # For a sample, a table need name only some of the images.
        may_omit = selection.limit is not None and labels != FOLDERS
        return labelled(inputs, classes, labels, selection.label_column, may_omit=may_omit)

    def inputs(
        self, model: Classifier, selection: Selection, wordnet_ids: Callable[[int], Sequence[str]]
    ) -> list[Input]:
        """The chosen images, with labels in the order of the model's classes."""
        classes = classes_of(model, wordnet_ids, selection.label_offset or 0)
        if selection.split is not None:
            check_choice("split", selection.split, SPLITS)
            if not isinstance(self._data, Path | NamedDataset):
                raise ValueError(
                    "A split is chosen from an .npz or a named data set. For files, name its "
                    "folder."
                )
        if self._data is None:
            inputs = self._from_files(model, classes, selection)
        elif selection.labels in (None, OWN_LABELS, NO_LABELS) or _is_npz(selection.labels):
            inputs = self._from_data(
                model, None if selection.labels == NO_LABELS else classes, selection.split
            )
        else:
            unlabelled = self._from_data(model, None, selection.split)
            inputs = labelled(unlabelled, classes, selection.labels or "", selection.label_column)
        if selection.limit is not None:
            inputs = _sample(
                inputs, check_count("limit", selection.limit, 1, 2**62), selection.seed
            )
        if selection.label_offset is None and classes.task == "softmax":
            _refuse_shifted_labels(inputs, model)
        return inputs


def _sample(inputs: Sequence[Input], count: int, seed: int) -> list[Input]:
    """Without class labels, the folders stand for the classes."""
    groups = [item.label if isinstance(item.label, int) else item.folder for item in inputs]
    return [inputs[row] for row in sample_over_classes(groups, count, seed)]


def _refuse_shifted_labels(inputs: Sequence[Input], model: Classifier) -> None:
    """Labels that count from 1 would give an accuracy near 0, and attacks that succeed at once."""
    known = [item for item in inputs if item.label is not None]
    labels = {item.label for item in known}
    shifts = [s for s in (-1, 1) if all(0 <= label + s < model.class_count() for label in labels)]
    if not shifts or len(labels) < 2 or len(known) < _LEAST_SHIFTED_HITS:
        return
    batch = read_batch(_sample(known, _SHIFT_SAMPLE, 0), model)
    if not len(batch.images):
        return
    given = np.array([i.label for i in batch.readable])
    predicted = np.argmax(model(batch.images), 1)
    right = int((predicted == given).sum())
    for shift in shifts:
        hits = given[np.asarray(predicted) == given + shift]
        if len(hits) >= max(_LEAST_SHIFTED_HITS, 4 * right, len(given) / 3) and len(set(hits)) > 1:
            raise ValueError(
                f"The labels look shifted by one. As they are, the model gets {right} of "
                f"{len(given)} sampled images right, and with {shift:+d} it gets {len(hits)}. Give "
                f"--label-offset {shift} to read them so, or --label-offset 0 to keep them."
            )
