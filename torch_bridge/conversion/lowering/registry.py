"""The table from ATen operator names to their lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# A lowering takes the builder and then the operator's own arguments.
LOWERINGS: dict[str, Callable[..., Any]] = {}
# The lowerings that know `Complex`. Any other would compute on the wrong numbers.
COMPLEX: set[Callable[..., Any]] = set()


def lowers(*names: str, complex_numbers: bool = False) -> Callable[[Lowering], Lowering]:
    """Register for ATen operators: "add" serves every overload, "max.other" only that one."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update({f"aten.{name}": lowering for name in names})
        if complex_numbers:
            COMPLEX.add(lowering)
        return lowering

    return register


def find_lowering(operator: object) -> Callable[..., Any] | None:
    """An in-place operator shares the lowering of its pure twin."""
    packet, _, overload = str(operator).rpartition(".")
    if not packet.endswith("__"):
        packet = packet.removesuffix("_")
    return LOWERINGS.get(f"{packet}.{overload}") or LOWERINGS.get(packet)
