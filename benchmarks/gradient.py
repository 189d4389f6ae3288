"""A forward pass and an input gradient, as plain gradient descent on the pixels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
import torch
from jax import Array

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close, torch_contenders
from benchmarks.workload import Workload

# Tiny, so that both sides stay on the image and their gradients can be compared.
RATE = 1e-12
_DESCENT = optax.sgd(RATE)


def _zeros(task: jp.Task, key: Array) -> Array:
    return jnp.zeros_like(task.image)


def _add(change: Array, task: jp.Task, noise: None) -> Array:
    return task.image + change


def _logit(logits: Array, task: jp.Task) -> Array:
    return logits[task.target]


def gradient(workload: Workload, count: int, steps: int) -> Case:
    images = workload.images(count)
    pixels = workload.tensor(images)

    def build_ours() -> Callable[[], Any]:
        problem = workload.model, images, _zeros, _add, _logit, None, _DESCENT
        return lambda: jp.optimize(*problem, steps=steps, targets=0).params

    def run_theirs(module: Any) -> Any:
        module(pixels)  # `optimize` also returns the logits of the untouched images
        change = torch.zeros_like(pixels, requires_grad=True)
        for _ in range(steps):
            (slope,) = torch.autograd.grad(module(pixels + change)[:, 0].sum(), change)
            change.data -= RATE * slope
        return change.detach().permute(0, 2, 3, 1).cpu()

    def check(changes: dict[str, Any]) -> None:
        for name, change in changes.items():
            require_close(f"{name}'s summed gradient", change, changes["plain"].numpy(), 0.1)

    contenders = {OURS: build_ours, **torch_contenders(workload, run_theirs)}
    return Case(f"{count} images × {steps} steps", count * steps, contenders, check)
