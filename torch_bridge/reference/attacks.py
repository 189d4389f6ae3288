"""PGD, APGD and fooling with invisible noise. Every step runs, and the last point is returned."""

from collections.abc import Callable
from math import cos, pi
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_bridge.reference.common import Model


class AttackResult(NamedTuple):
    """The end of an attack.

    Attributes:
        adversarial: The (N, C, H, W) images after the last step.
        logits: The logits before the last step.
        gradient: The gradient that the last step descended.
    """

    adversarial: Tensor
    logits: Tensor
    gradient: Tensor


def _l2_norms(batch: Tensor) -> Tensor:
    return batch.flatten(1).norm(dim=1).view(-1, 1, 1, 1)


def _random_start(images: Tensor, eps: float, norm: str) -> Tensor:
    """Draw a point uniformly from the ball of radius `eps` around each image."""
    if norm == "linf":
        return images + torch.empty_like(images).uniform_(-eps, eps)
    noise = torch.randn_like(images)
    radius = eps * torch.rand_like(_l2_norms(noise)) ** (1 / noise[0].numel())
    return images + noise * radius / _l2_norms(noise)


def _classification_loss(logits: Tensor, labels: Tensor, loss: str) -> Tensor:
    """Sum the cross-entropy, or the margin of the best other class, over the batch."""
    if loss == "cross-entropy":
        return functional.cross_entropy(logits, labels, reduction="sum")
    best_other = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return (best_other - logits.gather(1, labels[:, None])[:, 0]).sum()


def pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int,
    step_size: float | None = None,
    norm: str = "linf",
    loss: str = "cross-entropy",
    targeted: bool = False,
    start: Tensor | None = None,
) -> AttackResult:
    """Run projected gradient descent from the images `start`, or else from a random point.

    Without a `step_size`, the step decays from `eps` to 0 along a cosine.
    """
    x = _random_start(images, eps, norm).clamp(0, 1) if start is None else start
    for step in range(steps):
        x = x.detach().requires_grad_()
        logits = model(x)
        (gradient,) = torch.autograd.grad(_classification_loss(logits, labels, loss), x)
        if not targeted:
            gradient = -gradient
        size = eps * cos(pi / 2 * step / steps) ** 2 if step_size is None else step_size
        if norm == "linf":
            delta = (x.detach() - size * gradient.sign() - images).clamp(-eps, eps)
        else:
            delta = x.detach() - size * (gradient / _l2_norms(gradient)).nan_to_num() - images
            delta = delta * (eps / _l2_norms(delta)).clamp(max=1)
        x = (images + delta).clamp(0, 1)
    return AttackResult(x, logits.detach(), gradient)


def apgd(
    measure: Callable[[Tensor], tuple[Tensor, Tensor]],
    images: Tensor,
    start: Tensor,
    *,
    eps: float,
    steps: int,
) -> list[Tensor]:
    """Run L∞ Auto-PGD (Croce and Hein, 2020), and return every point of its path, `start` first.

    `measure` takes a point, and returns each image's loss, which is maximised, and its gradient.
    """

    def project(x: Tensor) -> Tensor:
        return x.clamp(images - eps, images + eps).clamp(0, 1)

    def per_image(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition.view(-1, 1, 1, 1), if_true, if_false)

    # The step size is reviewed at checkpoints. The interval between them starts at 22% of the
    # steps, and shrinks by 3% each time, down to 6%.
    interval = max(steps * 22 // 100, 1)
    shrinkage = max(steps * 3 // 100, 1)
    least_interval = max(steps * 6 // 100, 1)
    checkpoint = interval

    x = previous = best = start
    points = [start]
    losses = []
    step_size = images.new_full((len(images), 1, 1, 1), 2 * eps)
    halved = torch.tensor(True)
    best_loss = best_at_checkpoint = images.new_full((len(images),), -torch.inf)
    best_gradient = torch.zeros_like(start)
    for step in range(steps):
        loss, gradient = measure(x)
        losses.append(loss)
        is_best = loss > best_loss
        best_loss = torch.maximum(loss, best_loss)
        best = per_image(is_best, x, best)
        best_gradient = per_image(is_best, gradient, best_gradient)

        if step == checkpoint:
            # An image that oscillates or stalls returns to its best point, with half the step.
            rises = (torch.stack(losses[-interval - 1 :]).diff(dim=0) > 0).sum(0)
            oscillates = rises <= 0.75 * interval
            stalls = ~halved & (best_loss <= best_at_checkpoint)
            halved = oscillates | stalls
            x = per_image(halved, best, x)
            gradient = per_image(halved, best_gradient, gradient)
            step_size = per_image(halved, step_size / 2, step_size)
            best_at_checkpoint = best_loss
            interval = max(interval - shrinkage, least_interval)
            checkpoint += interval

        following = project(x + step_size * gradient.sign())
        if step > 0:  # with momentum
            following = project(x + 0.75 * (following - x) + 0.25 * (x - previous))
        previous, x = x, following
        points.append(x)
    return points


def _clamp(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Clamp, with a gradient of 1 on the bounds, as PyTorch had when the method was published."""
    return torch.where(x < low, low, torch.where(x > high, high, x))


def fool(
    model: Model,
    images: Tensor,
    targets: Tensor,
    *,
    eps: float,
    steps: int,
    lr: float,
    goal: str = "probability",
    projected: bool = False,
    start: Tensor | None = None,
) -> AttackResult:
    """Optimise additive noise toward the target classes with Adam.

    The defaults are the published ones. `start` is the initial noise, by default a random one.
    """
    noise = 0.01 * torch.rand_like(images) if start is None else start.clone()
    optimizer = torch.optim.Adam([noise.requires_grad_()], lr=lr)

    def noisy_images() -> Tensor:
        return _clamp(images + _clamp(noise, -eps, eps), 0, 1)

    for _ in range(steps):
        logits = model(noisy_images())
        if goal == "probability":
            loss = 1 - logits.softmax(1).gather(1, targets[:, None])
        else:
            others = logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1, keepdim=True)
            loss = others - logits.gather(1, targets[:, None])
        (gradient,) = torch.autograd.grad(loss.sum(), noise)
        noise.grad = gradient
        optimizer.step()
        if projected:
            noise.data = noise.data.clamp(-eps, eps).clamp(-images, 1 - images)
    return AttackResult(noisy_images().detach(), logits.detach(), gradient)
