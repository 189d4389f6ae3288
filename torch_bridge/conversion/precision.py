"""PyTorch's float32 precision settings, changed for a while and put back as they were.

PyTorch has an old and a new interface to them, and raises once the two disagree. Only the new one
can always be read, so only that is used here.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_backends: Any = torch.backends
_CUDNN = _backends.cudnn.conv, _backends.cudnn.rnn
_OPERATIONS = (*_CUDNN, _backends.cuda.matmul, _backends.mkldnn.conv, _backends.mkldnn.matmul)


@contextmanager
def _restoring() -> Iterator[None]:
    before = [(setting, setting.fp32_precision) for setting in (_backends.cudnn, *_OPERATIONS)]
    try:
        yield
    finally:
        for setting, precision in before:
            # "none" follows the setting above, so it is the way back wherever it fits.
            for value in ("none", precision):
                if setting.fp32_precision != precision:
                    setting.fp32_precision = value


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32 and no bfloat16 in products and convolutions."""
    with _restoring():
        for setting in _OPERATIONS:
            if setting.fp32_precision not in ("none", "ieee"):
                setting.fp32_precision = "ieee"
        yield


@contextmanager
def agreeing_interfaces() -> Iterator[None]:
    """A state in which `torch.export` can read cuDNN's old flag, as it does."""
    with _restoring():
        for precision in ("tf32", "ieee"):
            with suppress(RuntimeError):
                _ = _backends.cudnn.allow_tf32
                break
            for setting in _CUDNN:
                setting.fp32_precision = precision
        yield
