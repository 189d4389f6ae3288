"""Frozen dataclasses that are pytrees."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import jax

Instance = TypeVar("Instance")


def static(*, default: Any, kw_only: bool = False) -> Any:
    """A field that is part of the structure: changing it compiles anew."""
    return field(default=default, kw_only=kw_only, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[Instance]) -> type[Instance]:
    """Make `cls` a frozen dataclass whose fields, unless `static`, are traced."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))
