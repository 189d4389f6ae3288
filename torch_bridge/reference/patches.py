"""Training an adversarial patch, and locating one as the published defence does, with OpenCV."""

from typing import Unpack

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.common import Model
from torch_bridge.reference.grad_cam import CamLayer, class_evidence

# The published defence's constants. A pixel is marked if its detail exceeds the mean by
# (mean − minimum) / 3.9, and a row or column belongs to the patch if it has more than 3 of them.
_THRESHOLD_DIVISOR = 3.9
_STRAY_PIXELS = 3


def train_patch(
    model: Model,
    images: Tensor,
    target: int,
    start: Tensor,
    indices: Tensor,
    corners: Tensor,
    *,
    lr: float,
    smoothness: float = 0,
) -> tuple[Tensor, Tensor]:
    """Train a rectangular patch that makes the model predict `target`.

    Args:
        model, images, target, lr, smoothness: As in `jaxperturb.train_patch`.
        start: The initial (C, h, w) patch.
        indices: (steps, batch), the images that each step trains on.
        corners: (steps, batch, 2), the top and left of the patch on each of them.

    Returns:
        The trained patch, and the loss of each step.
    """
    patch = start.clone().requires_grad_()
    _, height, width = patch.shape
    optimizer = torch.optim.Adam([patch], lr, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(indices))
    losses = []
    for step_indices, step_corners in zip(indices, corners.tolist(), strict=True):
        batch = images[step_indices]
        for row, (top, left) in enumerate(step_corners):
            batch[row, :, top : top + height, left : left + width] = patch
        variation = (patch.diff(dim=1).abs().mean() + patch.diff(dim=2).abs().mean()) / 2
        targets = torch.full((len(batch),), target, device=images.device)
        loss = functional.cross_entropy(model(batch), targets) + smoothness * variation
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        patch.data.clamp_(0, 1)
        losses.append(loss.detach())
    return patch.detach(), torch.stack(losses)


def _box(image: np.ndarray, evidence: np.ndarray) -> list[int]:
    """Return the box around the fine detail of an (H, W, C) image, weighted by Grad-CAM."""
    height, width = image.shape[:2]
    cam = cv2.normalize(np.maximum(1 + evidence, 0), None, 0, 1, cv2.NORM_MINMAX)
    cam = cv2.resize(cam, (width, height), interpolation=cv2.INTER_LANCZOS4)
    detail = cv2.Laplacian(image * cam[..., None], cv2.CV_32F)
    detail = cv2.GaussianBlur(cv2.normalize(detail, None, 0, 1, cv2.NORM_MINMAX), (5, 5), 0)
    mean, minimum = detail.mean(), detail.min()
    marked = np.atleast_3d(detail >= mean + (mean - minimum) / _THRESHOLD_DIVISOR).any(2)
    rows = np.flatnonzero(marked.sum(1) > _STRAY_PIXELS)
    columns = np.flatnonzero(marked.sum(0) > _STRAY_PIXELS)
    has_detail = mean > minimum
    if not has_detail or len(rows) == 0 or len(columns) == 0:
        return [0, 0, 0, 0]
    return [rows[0], columns[0], rows[-1] + 1, columns[-1] + 1]


def locate_patch(model: Model, images: Tensor, **where: Unpack[CamLayer]) -> np.ndarray:
    """Return (N, 4) boxes as (top, left, bottom, right), which exclude the bottom and the right."""
    evidence = class_evidence(model, images, **where)[:, 0].cpu().numpy()
    pixels = images.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    return np.array([_box(*pair) for pair in zip(pixels, evidence, strict=True)])
