"""Control flow on tensors that do not depend on the image, such as `if (std == 0).any()`.

`torch.export` traces without values, and so cannot follow it. The answers are recorded while the
module really runs, and given again while it is traced.
"""

import sys
from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

_READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")
# For each place in the code, what was read there, in order.
Answers = dict[Any, list[Any]]


def _caller() -> Any:
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class RecordReads(TorchFunctionMode):
    """Follows which tensors come from `image`, and notes what Python reads from the others."""

    def __init__(self, image: torch.Tensor) -> None:
        super().__init__()
        self._from_image: Any = WeakIdKeyDictionary({image: True})
        self._reads: Answers = defaultdict(list)
        self._reads_image: set[Any] = set()

    @property
    def answers(self) -> Answers:
        return {place: own for place, own in self._reads.items() if place not in self._reads_image}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        sees_image = any(tensor in self._from_image for tensor in inputs)
        if func.__name__ in _READS:
            self._reads[_caller()].append(result)
            if sees_image:
                self._reads_image.add(_caller())
        elif sees_image:
            written = args[:1] if func.__name__ == "__setitem__" else pytree.tree_leaves(result)
            for tensor in filter(torch.is_tensor, written):
                self._from_image[tensor] = True
                if tensor._base is not None and any(tensor is given for given in inputs):
                    self._from_image[tensor._base] = True  # changed in place, through a view
        return result


class ReplayReads(TorchFunctionMode):
    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self._waiting = {place: own[::-1] for place, own in answers.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _READS and self._waiting.get(_caller()):
            return self._waiting[_caller()].pop()
        return func(*args, **(kwargs or {}))
