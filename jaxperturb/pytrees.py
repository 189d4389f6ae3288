"""Frozen dataclasses that JAX can trace."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

import jax

Instance = TypeVar("Instance")
Value = TypeVar("Value")


class HasShortRepr:
    """A base for `pytree` classes that inherit a repr, instead of printing every field."""


def static(*, default: Value, kw_only: bool = False) -> Value:
    """Mark a field of a `pytree` class as not traced. A new value of it compiles a new program.

    Args:
        default: The field's default. Every value of the field must be hashable.
        kw_only: Whether the constructor takes the field by keyword only.

    Returns:
        The field, to assign in the body of the class.

    Example:
        >>> import jax, jaxperturb as jp
        >>> @jp.pytree
        ... class Blur:
        ...     sigma: float = 1.0
        ...     size: int = jp.static(default=5)
        >>> jax.tree.leaves(Blur())
        [1.0]
    """
    return field(default=default, kw_only=kw_only, metadata={"static": True})


def per_image(*, default: Value) -> Value:
    """Mark a field of a method that may hold one number for each image, or one for all.

    Args:
        default: The field's default.

    Returns:
        The field, to assign in the body of the class. The method's code always sees one number.

    Example:
        >>> import jaxperturb as jp
        >>> @jp.pytree
        ... class Ascent(jp.AttackMethod):
        ...     step_size: float = jp.per_image(default=0.01)
        >>> Ascent(step_size=[0.01, 0.02]).per_image_values(2)
        {'step_size': array([0.01, 0.02], dtype=float32)}
    """
    return field(default=default, metadata={"per_image": True})


@dataclass_transform(frozen_default=True, field_specifiers=(field, static, per_image))
def pytree(cls: type[Instance]) -> type[Instance]:
    """Make a class a frozen dataclass that can be passed to `jit`, `vmap` and `grad`.

    Its fields are traced unless they are `static`, so changing a number does not compile again.

    Args:
        cls: A class with annotated fields.

    Returns:
        The same class.

    Example:
        >>> import jax, jaxperturb as jp
        >>> @jp.pytree
        ... class Scale:
        ...     factor: float = 2.0
        >>> float(jax.jit(lambda scale: 3 * scale.factor)(Scale()))
        6.0
    """
    generates_repr = not issubclass(cls, HasShortRepr)
    return jax.tree_util.register_dataclass(dataclass(frozen=True, repr=generates_repr)(cls))
