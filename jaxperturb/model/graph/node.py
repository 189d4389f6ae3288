"""One node of a graph."""

from typing import Any, NamedTuple, TypeAlias

# The name under which nodes read the batch of images.
INPUT = "<input>"
# That under which the nodes that draw noise read a random key for each image.
KEYS = "<keys>"
# The hashable value of an operator's keyword argument. Its type depends on the operator.
Setting: TypeAlias = Any


class Node(NamedTuple):
    """One call of an operator.

    Attributes:
        name: The name under which other nodes read the result.
        op: The operator's name, a key of `OPERATORS`.
        inputs: The positional arguments. Each is a number, or the name of a node or a weight.
        shape: The result's shape, without the batch axis that every value has in front.
        settings: The keyword arguments, as (name, value) pairs. Axes count the batch axis as 0.
    """

    name: str
    op: str
    inputs: tuple[str | float, ...]
    shape: tuple[int, ...]
    settings: tuple[tuple[str, Setting], ...] = ()

    def setting(self, name: str) -> Setting:
        """Return the value of one keyword argument."""
        return dict(self.settings)[name]
