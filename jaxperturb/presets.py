"""Named settings that keywords override."""

from collections.abc import Mapping
from typing import Any

from jaxperturb.checks import check_choice

Presets = Mapping[str, Mapping[str, Any]]


def resolve(presets: Presets, preset: str | None, **given: Any) -> dict[str, Any]:
    """The preset's settings, with each keyword that is not None in place of its own."""
    name = "default" if preset is None else preset
    check_choice("preset", name, presets)
    return {**presets[name], **{key: value for key, value in given.items() if value is not None}}
