"""PatchCleanser in plain PyTorch. Like the authors' code, it fills the whole table."""

import math
from collections import Counter
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn


def _spans(length: int, patch: int, count: int) -> list[slice]:
    stride = math.ceil((length - patch + 1) / count)
    side = min(patch + stride - 1, length)
    starts = sorted({*range(0, length - side + 1, stride), length - side})
    return [slice(start, start + side) for start in starts]


@torch.no_grad()
def mask_table(
    module: nn.Module, images: Tensor, fill: Tensor, size: int, masks: int, batch: int = 16
) -> Tensor:
    """Return the (N, K, K) classes of (N, C, H, W) images under every two masks.

    `fill` is the (C,) colour of a mask. The module sees `batch` masked copies at a time.
    """
    height, width = images.shape[2:]
    boxes = [(r, c) for r in _spans(height, size, masks) for c in _spans(width, size, masks)]
    pairs = list(combinations_with_replacement(range(len(boxes)), 2))
    entries = [(image, *pair) for image in range(len(images)) for pair in pairs]
    table = torch.empty(len(images), len(boxes), len(boxes), dtype=torch.long, device=images.device)
    for start in range(0, len(entries), batch):
        part = entries[start : start + batch]
        rows, first, second = zip(*part, strict=True)
        copies = images[list(rows)]
        for copy, (_, *pair) in zip(copies, part, strict=True):
            for mask in pair:
                copy[:, *boxes[mask]] = fill[:, None, None]
        table[rows, first, second] = table[rows, second, first] = module(copies).argmax(1)
    return table


def double_masking(table: Tensor) -> int:
    """Return the defence's class from one image's (K, K) table."""
    diagonal = table.diagonal().tolist()
    ((majority, _),) = Counter(diagonal).most_common(1)
    for row, answer in zip(table, diagonal, strict=True):
        if answer != majority and (row == answer).all():
            return answer
    return majority
