"""PGD, APGD and fooling with invisible noise. Every step runs, and the last point is returned."""

from collections.abc import Callable
from math import cos, pi
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Model = Callable[[Tensor], Tensor]


class AttackResult(NamedTuple):
    """`logits` are from before the last step, and `gradient` is what that step went down."""

    adversarial: Tensor
    logits: Tensor
    gradient: Tensor


def _lengths(batch: Tensor) -> Tensor:
    return batch.flatten(1).norm(dim=1).view(-1, 1, 1, 1)


def _random_start(images: Tensor, eps: float, norm: str) -> Tensor:
    if norm == "linf":
        return images + torch.empty_like(images).uniform_(-eps, eps)
    noise = torch.randn_like(images)
    radius = eps * torch.rand_like(_lengths(noise)) ** (1 / noise[0].numel())
    return images + noise * radius / _lengths(noise)


def _badness(logits: Tensor, labels: Tensor, loss: str) -> Tensor:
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
    x = _random_start(images, eps, norm).clamp(0, 1) if start is None else start
    for step in range(steps):
        x = x.detach().requires_grad_()
        logits = model(x)
        (gradient,) = torch.autograd.grad(_badness(logits, labels, loss), x)
        gradient = gradient if targeted else -gradient
        size = eps * cos(pi / 2 * step / steps) ** 2 if step_size is None else step_size
        if norm == "linf":
            delta = (x.detach() - size * gradient.sign() - images).clamp(-eps, eps)
        else:
            delta = x.detach() - size * (gradient / _lengths(gradient)).nan_to_num() - images
            delta = delta * (eps / _lengths(delta)).clamp(max=1)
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
    """The points of L∞ APGD, `start` first. `measure` gives each image's loss and its gradient."""

    def project(x: Tensor) -> Tensor:
        return x.clamp(images - eps, images + eps).clamp(0, 1)

    def choose(wanted: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return torch.where(wanted.view(-1, 1, 1, 1), first, second)

    gap, shorter, least = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    x = before = best = start
    points, losses, checkpoint = [start], [], gap
    size, was_halved = images.new_full((len(images), 1, 1, 1), 2 * eps), torch.tensor(True)
    best_loss = best_at_checkpoint = images.new_full((len(images),), -torch.inf)
    best_gradient = torch.zeros_like(start)
    for step in range(steps):
        loss, gradient = measure(x)
        losses.append(loss)
        is_best, best_loss = loss > best_loss, torch.maximum(loss, best_loss)
        best, best_gradient = choose(is_best, x, best), choose(is_best, gradient, best_gradient)
        if step == checkpoint:
            rises = (torch.stack(losses[-gap - 1 :]).diff(dim=0) > 0).sum(0)
            was_halved = (rises <= 0.75 * gap) | (~was_halved & (best_loss <= best_at_checkpoint))
            x, gradient = choose(was_halved, best, x), choose(was_halved, best_gradient, gradient)
            size, best_at_checkpoint = choose(was_halved, size / 2, size), best_loss
            gap = max(gap - shorter, least)
            checkpoint += gap
        ahead = project(x + size * gradient.sign())
        x, before = project(x + 0.75 * (ahead - x) + 0.25 * (x - before)) if step else ahead, x
        points.append(x)
    return points


def _clamp(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Passes the gradient on a bound, as PyTorch did when the method was published."""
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
    """The defaults are the published ones. `start` is the first noise."""
    noise = (0.01 * torch.rand_like(images) if start is None else start.clone()).requires_grad_()
    optimizer = torch.optim.Adam([noise], lr=lr)

    def noisy() -> Tensor:
        return _clamp(images + _clamp(noise, -eps, eps), 0, 1)

    for _ in range(steps):
        logits = model(noisy())
        if goal == "probability":
            loss = 1 - logits.softmax(1).gather(1, targets[:, None])
        else:
            others = logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1, keepdim=True)
            loss = others - logits.gather(1, targets[:, None])
        (noise.grad,) = torch.autograd.grad(loss.sum(), noise)
        optimizer.step()
        if projected:
            noise.data = noise.data.clamp(-eps, eps).clamp(-images, 1 - images)
    return AttackResult(noisy().detach(), logits.detach(), gradient=noise.grad)  # type: ignore[arg-type]
