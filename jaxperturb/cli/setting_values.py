"""Reading the value of a method's setting from the text that was typed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from jaxperturb.cli.options import fraction, split_numbers

if TYPE_CHECKING:
    from jaxperturb.engine.settings import Setting

_WORDS = {"true": True, "false": False}


def option_name(setting: str) -> str:
    """A setting's option, without its two dashes."""
    return setting.replace("_", "-")


def guess_value(setting: Setting | None, text: str) -> object:
    """Read one value as a whole number, a number, true or false, or else as text."""
    if setting and setting.is_text:
        return text
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return fraction("set", text)
    return _WORDS.get(text.lower(), text)


def _number(setting: Setting, text: str) -> float:
    if int in setting.types and float not in setting.types:
        with suppress(ValueError):
            return int(text)
    return fraction(option_name(setting.name), text)


def parse_value(setting: Setting | None, text: str) -> object:
    """Read a value by its setting's type. A setting that `**settings` takes has none."""
    if setting and (setting.is_text or text in setting.choices):
        return text
    if text.lower().endswith(".npy"):
        return _load_array(text)
    if not setting or not {int, float} & set(setting.types):
        takes_several = setting and {Sequence, tuple, list} & set(setting.types)
        values = [guess_value(None, part.strip()) for part in text.split(",")]
        return values if takes_several or len(values) > 1 else values[0]
    if setting.choices and isinstance(guess_value(None, text), str):
        return text  # the setting's own check then lists its choices
    numbers = [_number(setting, part) for part in split_numbers(text) or [text]]
    return numbers[0] if len(numbers) == 1 else numbers


def _load_array(path: str) -> object:
    import numpy as np

    try:
        return np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def split_assignments(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Split each NAME=VALUE of --set. The name may have dashes, as an option does."""
    pairs = []
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise ValueError(f"--set takes NAME=VALUE or NAME=VALUE,VALUE,..., not {text!r}.")
        pairs.append((name.replace("-", "_"), value))
    return pairs
