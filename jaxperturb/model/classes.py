"""Finding a class by its index or its name."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np

from jaxperturb.checks import check_per_image


def _plain(name: str) -> str:
    return " ".join(normalize("NFC", name).replace("_", " ").casefold().split())


def find_class(name: str, class_names: Sequence[str] | None) -> int:
    """The index of a class name, or of one of its comma-separated synonyms, in any letter case."""
    if not class_names:
        raise ValueError(f"The model has no class names, so give an index instead of {name!r}.")
    synonyms = [[_plain(part) for part in (full, *full.split(","))] for full in class_names]
    # "missile" is one class's whole name and another's synonym: the closer match wins.
    matches = (
        [index for index, full in enumerate(class_names) if full == name]
        or [index for index, parts in enumerate(synonyms) if _plain(name) == parts[0]]
        or [index for index, parts in enumerate(synonyms) if _plain(name) in parts]
    )
    if len(matches) == 1:
        return matches[0]
    if matches:
        options = "; ".join(f"{index} ({class_names[index]})" for index in matches)
        raise ValueError(f"{name!r} names several classes: {options}. Give the index.")
    known = {part for parts in synonyms for part in parts[1:]}
    near = sorted(part for part in known if _plain(name) in part.split())[:8]
    near = near or get_close_matches(_plain(name), known)
    raise ValueError(f"No class is named {name!r}." + f" Close: {', '.join(near)}." * bool(near))


def check_classes(
    name: str, classes: Any, count: int, class_count: int, class_names: Sequence[str] | None
) -> np.ndarray:
    """One class index for each of `count` images, from indices or names, one or many."""
    if not hasattr(classes, "dtype"):
        classes = np.array(classes, dtype=object)  # keeps indices among names as numbers
    given = check_per_image(name, classes, count).tolist()
    named = {
        value: find_class(value, class_names) for value in set(given) if isinstance(value, str)
    }
    indices = np.array([named.get(value, value) for value in given])
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} are class indices or names, not {indices.dtype} values.")
    if len(outside := indices[(indices < 0) | (indices >= class_count)]):
        raise ValueError(
            f"Class {outside[0]} in {name} is out of range: the model's classes are 0 to "
            f"{class_count - 1}."
        )
    return indices.astype(np.int32)


def class_name(index: int, class_names: Sequence[str] | None) -> str:
    return class_names[index] if class_names else ""


def short_name(index: int, class_names: Sequence[str] | None) -> str:
    """A class's first synonym, to fit in a title."""
    return class_names[index].partition(",")[0][:22] if class_names else f"class {index}"
