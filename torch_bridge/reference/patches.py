"""A patch's training step, and the published defence's localisation with OpenCV."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.grad_cam import class_evidence


def train_patch(
    model: Callable[[Tensor], Tensor],
    images: Tensor,
    target: int,
    start: Tensor,
    indices: Tensor,
    corners: Tensor,
    *,
    lr: float,
    smoothness: float = 0,
) -> tuple[Tensor, Tensor]:
    """A square (C, h, w) patch and each step's loss. The draws lead with (steps, batch)."""
    patch = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([patch], lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(indices))
    (_, height, width), history = patch.shape, []
    for chosen, places in zip(indices, corners.tolist(), strict=True):
        batch = images[chosen]
        for image, (top, left) in zip(range(len(batch)), places, strict=True):
            batch[image, :, top : top + height, left : left + width] = patch
        roughness = (patch.diff(dim=1).abs().mean() + patch.diff(dim=2).abs().mean()) / 2
        targets = torch.full((len(batch),), target, device=images.device)
        loss = functional.cross_entropy(model(batch), targets) + smoothness * roughness
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        patch.data.clamp_(0, 1)
        history.append(loss.detach())
    return patch.detach(), torch.stack(history)


def _box(image: np.ndarray, evidence: np.ndarray) -> list[int]:
    cam = cv2.normalize(np.maximum(1 + evidence, 0), None, 0, 1, cv2.NORM_MINMAX)
    cam = cv2.resize(cam, image.shape[1::-1], interpolation=cv2.INTER_LANCZOS4)
    detail = cv2.Laplacian(image * cam[..., None], cv2.CV_32F)
    detail = cv2.GaussianBlur(cv2.normalize(detail, None, 0, 1, cv2.NORM_MINMAX), (5, 5), 0)
    mean, low = detail.mean(), detail.min()
    white = np.atleast_3d(detail >= mean + (mean - low) / 3.9).any(2)
    rows, columns = (np.flatnonzero(white.sum(axis) > 3) for axis in (1, 0))
    if not (len(rows) and len(columns) and mean > low):
        return [0, 0, 0, 0]
    return [rows[0], columns[0], rows[-1] + 1, columns[-1] + 1]


def locate_patch(model: Callable[[Tensor], Tensor], images: Tensor, **layer: Any) -> np.ndarray:
    """(N, 4) half-open boxes. The keywords are those of `class_evidence`."""
    evidence = class_evidence(model, images, **layer)[:, 0].cpu().numpy()
    pixels = images.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    return np.array([_box(*pair) for pair in zip(pixels, evidence, strict=True)])
