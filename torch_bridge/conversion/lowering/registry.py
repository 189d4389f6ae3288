"""The table from the names of ATen operators to their lowerings."""

from collections.abc import Callable
from typing import TypeVar

# It takes the builder and then the operator's own arguments, and returns the operator's results.
Lowering = Callable[..., object]
_LoweringT = TypeVar("_LoweringT", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}
# The lowerings that handle `Complex` tensors. Any other would compute on the wrong numbers.
COMPLEX_LOWERINGS: set[Lowering] = set()


def lowers(*names: str, complex_numbers: bool = False) -> Callable[[_LoweringT], _LoweringT]:
    """A decorator that registers a lowering for these ATen operators.

    A name such as "add" serves every overload, and one such as "max.other" only that overload.
    """

    def register(lowering: _LoweringT) -> _LoweringT:
        LOWERINGS.update({f"aten.{name}": lowering for name in names})
        if complex_numbers:
            COMPLEX_LOWERINGS.add(lowering)
        return lowering

    return register


def find_lowering(operator: object) -> Lowering | None:
    """The lowering of an operator, if it has one. An in-place `add_` uses that of `add`."""
    name, _, overload = str(operator).rpartition(".")
    if not name.endswith("__"):  # `__and__` is not in-place.
        name = name.removesuffix("_")
    return LOWERINGS.get(f"{name}.{overload}") or LOWERINGS.get(name)
