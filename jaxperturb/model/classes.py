"""Finding a class by its index or its name."""

from collections.abc import Sequence
from difflib import get_close_matches
from unicodedata import normalize

import numpy as np

from jaxperturb.checks import check_per_image
from jaxperturb.types import Labels

_MAX_SUGGESTIONS = 8
_MAX_TITLE_LENGTH = 22


def _canonical(name: str) -> str:
    """A form of `name` in which letter case, underscores and extra spaces do not matter."""
    return " ".join(normalize("NFC", name).replace("_", " ").casefold().split())


def _synonyms(full_name: str) -> list[str]:
    return [_canonical(synonym) for synonym in full_name.split(",")]


def _best_matches(name: str, class_names: Sequence[str]) -> list[int]:
    """The classes that `name` matches most closely.

    In ImageNet, "missile" is one class's whole name and another's synonym. The whole name wins.
    """
    wanted = _canonical(name)
    exact = [index for index, full in enumerate(class_names) if full == name]
    if exact:
        return exact
    by_whole_name = [index for index, full in enumerate(class_names) if _canonical(full) == wanted]
    if by_whole_name:
        return by_whole_name
    return [index for index, full in enumerate(class_names) if wanted in _synonyms(full)]


def _suggestions(name: str, class_names: Sequence[str]) -> list[str]:
    """The synonyms that have `name` as one of their words, or else those spelled like it."""
    wanted = _canonical(name)
    synonyms = {synonym for full in class_names for synonym in _synonyms(full)}
    containing = sorted(synonym for synonym in synonyms if wanted in synonym.split())
    return containing[:_MAX_SUGGESTIONS] or get_close_matches(wanted, synonyms)


def find_class(name: str, class_names: Sequence[str] | None) -> int:
    """The index of a class name, or of one of its comma-separated synonyms, in any letter case."""
    if not class_names:
        raise ValueError(f"The model has no class names, so give an index instead of {name!r}.")
    matches = _best_matches(name, class_names)
    if len(matches) == 1:
        return matches[0]
    if matches:
        options = "; ".join(f"{index} ({class_names[index]})" for index in matches)
        raise ValueError(f"{name!r} names several classes: {options}. Give the index.")
    similar = _suggestions(name, class_names)
    hint = f" Close: {', '.join(similar)}." if similar else ""
    raise ValueError(f"No class is named {name!r}.{hint}")


def check_classes(
    name: str, classes: Labels, count: int, class_count: int, class_names: Sequence[str] | None
) -> np.ndarray:
    """Return a class index for each of `count` images, as int32.

    `classes` holds indices or names: one for all images, or one for each. `name` is what the
    caller's argument is called, for error messages.
    """
    if not hasattr(classes, "dtype"):
        # Without `object`, NumPy would turn the indices in a list such as [3, "cat"] into strings.
        classes = np.array(classes, dtype=object)
    entries = check_per_image(name, classes, count).tolist()
    index_by_name = {
        entry: find_class(entry, class_names) for entry in set(entries) if isinstance(entry, str)
    }
    indices = np.array([index_by_name.get(entry, entry) for entry in entries])
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} are class indices or names, not {indices.dtype} values.")
    out_of_range = indices[(indices < 0) | (indices >= class_count)]
    if len(out_of_range):
        raise ValueError(
            f"Class {out_of_range[0]} in {name} is out of range: the model's classes are 0 to "
            f"{class_count - 1}."
        )
    return indices.astype(np.int32)


def class_name(index: int, class_names: Sequence[str] | None) -> str:
    """A class's full name, or "" if the model has no class names."""
    return class_names[index] if class_names else ""


def short_name(index: int, class_names: Sequence[str] | None) -> str:
    """A class's first synonym, cut to fit in a title."""
    if not class_names:
        return f"class {index}"
    return class_names[index].partition(",")[0][:_MAX_TITLE_LENGTH]
