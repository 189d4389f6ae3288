"""A stand-in for `pickle` in `torch.load`, under which only tensors and plain data come to life.

Lightning's checkpoints name classes of the training code, which PyTorch's own safe reader
refuses and which users seldom have installed. Here each becomes an object that does nothing.
"""

import pickle
from collections import OrderedDict
from typing import Any

import torch


class _Inert:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each result is immutable or new, since a pickle can set attributes on what it gets.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *layout: torch._utils._rebuild_tensor_v2(*layout[:4], False, None)  # type: ignore[call-arg]
        return type("Inert", (_Inert,), {})
