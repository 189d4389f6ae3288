"""A replacement for `pickle` in `torch.load` that rebuilds only tensors and plain data.

Lightning's checkpoints name classes of the training code, which PyTorch's own safe reader
refuses and which users seldom have installed. Here each becomes an object that does nothing.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable

import torch


class _Inert:
    """Accepts, and ignores, every call that a pickle makes to build or fill an object."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


def _rebuild_tensor(*arguments: object) -> torch.Tensor:
    """Rebuild a tensor from its storage, offset, size and stride, without gradient or hooks."""
    rebuild: Callable[..., torch.Tensor] = torch._utils._rebuild_tensor_v2
    storage, offset, size, stride = arguments[:4]
    return rebuild(storage, offset, size, stride, False, None)


class Unpickler(pickle.Unpickler):
    """The class that `torch.load` looks up in its `pickle_module`."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        # A pickle can set attributes on what it gets here, so each result is immutable or new.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _rebuild_tensor(*arguments)
        return type("Inert", (_Inert,), {})
