"""Changing PyTorch's float32 precision settings for a while, and putting them back as they were.

PyTorch has an old interface to them (`allow_tf32`) and a new one (`fp32_precision`). Reading the
old one raises an error once the two disagree, so only the new one is changed here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_backends: Any = torch.backends  # PyTorch's type stubs lack the new interface.
_CUDNN = _backends.cudnn.conv, _backends.cudnn.rnn
_OPERATIONS = (*_CUDNN, _backends.cuda.matmul, _backends.mkldnn.conv, _backends.mkldnn.matmul)


@contextmanager
def _restoring_precision() -> Iterator[None]:
    before = [(setting, setting.fp32_precision) for setting in (_backends.cudnn, *_OPERATIONS)]
    try:
        yield
    finally:
        for setting, precision in before:
            # A setting of "none" inherits from its parent, and reads as the parent's value. So
            # "none" is tried first, in case that is where the earlier value came from.
            if setting.fp32_precision != precision:
                setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32 and bfloat16 in matrix products and convolutions."""
    with _restoring_precision():
        for setting in _OPERATIONS:
            if setting.fp32_precision not in ("none", "ieee"):
                setting.fp32_precision = "ieee"
        yield


def _can_read_old_flag() -> bool:
    try:
        _ = _backends.cudnn.allow_tf32
    except RuntimeError:
        return False
    return True


@contextmanager
def consistent_cudnn_flags() -> Iterator[None]:
    """Make the two interfaces agree for cuDNN, because `torch.export` reads the old one."""
    with _restoring_precision():
        for precision in ("tf32", "ieee"):
            if _can_read_old_flag():
                break
            for setting in _CUDNN:
                setting.fp32_precision = precision
        yield
