"""A forward pass and an input gradient, as plain gradient descent on the pixels."""

import jax.numpy as jnp
import optax
import torch
from jax import Array
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.case import OURS, Case, Output, after_conversion, require_close, torch_contenders
from benchmarks.workload import Workload

# So small that both sides stay on the image, and their gradients can be compared.
LEARNING_RATE = 1e-12
_SGD = optax.sgd(LEARNING_RATE)


def _zeros(task: jp.Task, key: Array) -> Array:
    return jnp.zeros_like(task.image)


def _add(perturbation: Array, task: jp.Task, noise: None) -> Array:
    return task.image + perturbation


def _logit(logits: Array, task: jp.Task) -> Array:
    return logits[task.target]


def gradient(workload: Workload, count: int, steps: int) -> Case:
    images = workload.images(count)
    pixels = workload.tensor(images)

    def ours() -> Output:
        return jp.optimize(
            workload.model, images, _zeros, _add, _logit, None, _SGD, steps=steps, targets=0
        ).params

    def theirs(module: nn.Module) -> Tensor:
        module(pixels)  # `optimize` also returns the logits of the untouched images
        perturbation = torch.zeros_like(pixels, requires_grad=True)
        for _ in range(steps):
            logits = module(pixels + perturbation)
            (step_gradient,) = torch.autograd.grad(logits[:, 0].sum(), perturbation)
            perturbation.data -= LEARNING_RATE * step_gradient
        return perturbation.detach().permute(0, 2, 3, 1).cpu()

    def check(perturbations: dict[str, Output]) -> None:
        plain = perturbations["plain"].numpy()
        for name, perturbation in perturbations.items():
            require_close(f"{name}'s summed gradient", perturbation, plain, 0.1)

    contenders = {OURS: after_conversion(workload, ours), **torch_contenders(workload, theirs)}
    return Case(f"{count} images × {steps} steps", count * steps, contenders, check)
