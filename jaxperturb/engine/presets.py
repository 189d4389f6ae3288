"""Named settings that keywords override."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxperturb.checks import check_choice

Presets = Mapping[str, Mapping[str, Any]]


def resolve(presets: Presets, preset: str | None, **given: Any) -> dict[str, Any]:
    """The preset's settings, with each keyword that is not None in place of its own."""
    name = "default" if preset is None else preset
    check_choice("preset", name, presets)
    return {**presets[name], **{key: value for key, value in given.items() if value is not None}}


def is_small(size: Sequence[int]) -> bool:
    """Whether images of this (H, W) are like digits and thumbnails, and not like photographs.

    There an object fills the picture, and many regions hold its class. So the default masks also
    play the deletion game, which costs little at this size.
    """
    return min(size[:2]) <= 64
