"""Following control flow on tensors that do not depend on the image, as in `if (std == 0).any()`.

To branch, Python must read a value out of a tensor. `torch.export` traces without values, and so
cannot. These reads are therefore recorded while the module really runs, and replayed in the trace.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

# The tensor methods that return a Python value.
_READ_METHODS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")
# A function's code, and the offset of one instruction in it.
CallSite = tuple[CodeType, int]
# The values that were read at each call site, in order.
RecordedReads = dict[CallSite, list[object]]


def _call_site() -> CallSite:
    """Where the module made the call. Only `__torch_function__` itself may call this."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class RecordReads(TorchFunctionMode):
    """Tracks which tensors depend on `image`, and records what Python reads from the others."""

    def __init__(self, image: torch.Tensor) -> None:
        super().__init__()
        self._from_image = WeakIdKeyDictionary({image: True})  # used as a set
        self._reads: RecordedReads = defaultdict(list)
        self._sites_that_read_image: set[CallSite] = set()

    @property
    def constant_reads(self) -> RecordedReads:
        """The reads at each call site that never read a tensor which depends on the image."""
        return {
            site: values
            for site, values in self._reads.items()
            if site not in self._sites_that_read_image
        }

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        depends_on_image = any(tensor in self._from_image for tensor in inputs)
        if func.__name__ in _READ_METHODS:
            site = _call_site()
            self._reads[site].append(result)
            if depends_on_image:
                self._sites_that_read_image.add(site)
        elif depends_on_image:
            written = args[:1] if func.__name__ == "__setitem__" else pytree.tree_leaves(result)
            for tensor in filter(torch.is_tensor, written):
                self._from_image[tensor] = True
                was_changed_in_place = any(tensor is argument for argument in inputs)
                if was_changed_in_place and tensor._base is not None:
                    self._from_image[tensor._base] = True  # Writing to a view changes its base.
        return result


class ReplayReads(TorchFunctionMode):
    """Answers each read with the next value that was recorded at its call site."""

    def __init__(self, reads: RecordedReads) -> None:
        super().__init__()
        self._remaining = {site: values[::-1] for site, values in reads.items()}

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func.__name__ in _READ_METHODS:
            remaining = self._remaining.get(_call_site())
            if remaining:
                return remaining.pop()
        return func(*args, **(kwargs or {}))
