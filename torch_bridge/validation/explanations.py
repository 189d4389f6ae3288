"""Checking the mask methods and Grad-CAM against their PyTorch references, on the same noise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor, nn

from jaxperturb import Classifier, MeaningfulPerturbation, PixelMask, State, grad_cam
from jaxperturb.explain.mask_method import MaskMethod
from jaxperturb.model.grids import Grids
from jaxperturb.types import PyTree
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error, typical_error
from torch_bridge.validation.binary import symmetric_logits
from torch_bridge.validation.cam_layer import cam_keywords
from torch_bridge.validation.parity import METHOD_TOLERANCE


def _gradient_between(before: State, after: State) -> Array:
    """Recover a step's gradient from the change in Adam's running mean, whose β1 is 0.9."""
    return (after.optimizer_state[0].mu - 0.9 * before.optimizer_state[0].mu) / 0.1


@partial(jax.jit, static_argnames=("steps", "samples"))
def record(
    method: MaskMethod, model: Classifier, images: Array, starts: Array, steps: int, samples: int
) -> tuple[dict[str, Array], Array, PyTree]:
    """Run the method, and return its results, its targets and the noise that it drew.

    The first axes of the noise are (steps, images, samples).
    """

    def one_image(image: Array, start: Array, key: Array) -> tuple[dict[str, Array], Array, PyTree]:
        def take_step(state: State, key: Array) -> tuple[State, PyTree]:
            noise = method.draw(state, key, samples)
            next_state, terms = method.step(model, state, noise)
            # `draw` wraps the noise if the samples differ only in a stochastic model's own noise.
            noise = getattr(noise, "noise", noise)
            return next_state, (terms, _gradient_between(state, next_state), noise)

        state = method.init(model, image, mask_init=start)
        state, (terms, gradients, noise) = jax.lax.scan(
            take_step, state, jax.random.split(key, steps)
        )
        final = method.finish(state.params, state.task)
        results = terms | {
            "gradient": gradients[-1],
            "mask": final.mask,
            "saliency": final.saliency,
            "perturbed": final.perturbed,
        }
        return results, state.task.target, noise

    keys = jax.random.split(jax.random.key(0), len(images))
    return jax.vmap(one_image, out_axes=(0, 0, 1))(images, starts, keys)


def replay_mask_method(
    method: PixelMask | MeaningfulPerturbation,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    *,
    steps: int,
    samples: int,
    mask_init: float | None = None,
) -> tuple[Results, Results]:
    """Run a mask method on `model`, and then its reference on `module` with the same noise.

    `module` takes pixels in [0, 1]. Without a `mask_init` the masks start at random, which avoids
    the non-smooth points where the gradient of every term is 0.

    Returns:
        Our results and the reference's. Each has the history of every term of the loss, the last
        "gradient", the "mask" and the "saliency".
    """
    method = replace(method, steps=steps)
    shape = (len(images), *method.mask_shape(images.shape[1:]))
    if mask_init is None:
        starts = np.random.default_rng(0).uniform(0.6, 0.95, shape).astype(np.float32)
    else:
        starts = np.full(shape, mask_init, np.float32)
    ours, targets, noise = jax.device_get(record(method, model, images, starts, steps, samples))

    def replayed(draws: np.ndarray | None) -> Tensor | None:
        return None if draws is None else pixels_for(module, draws)

    pixels = pixels_for(module, images)
    classes = torch.tensor(targets, device=pixels.device).long()
    settings: dict[str, Any] = vars(method) | {
        "steps": steps,
        "decay": method.decay or 0.0,
        "noise_samples": samples,
        "mask_init": pixels.new_tensor(starts),
        "offsets": None if noise.offset is None else torch.tensor(noise.offset),
    }
    for name in ("relative", "guide"):  # the references do not have these settings
        settings.pop(name, None)
    if isinstance(method, PixelMask):
        result = reference.pixel_mask(
            module, pixels, classes, draws=replayed(noise.draws), **settings
        )
    else:
        result = reference.meaningful_perturbation(
            module,
            pixels,
            classes,
            std=pixels.new_tensor(model.std).view(1, -1, 1, 1),
            draws=replayed(noise.added),
            fill_draws=replayed(noise.fill),
            **settings,
        )
    theirs = result.history | {
        "gradient": result.gradient,
        "mask": result.mask,
        "saliency": result.saliency,
    }
    del ours["perturbed"]
    return ours, {name: tensor.cpu().numpy() for name, tensor in theirs.items()}


def _mask_checks(
    name: str,
    method: PixelMask | MeaningfulPerturbation,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    tolerance: float,
) -> Iterator[Check]:
    ours, theirs = replay_mask_method(method, model.frozen(), module, images, steps=1, samples=1)
    yield from step_checks(name, ours, theirs, method.lr, tolerance)


def step_checks(
    name: str, ours: Results, theirs: Results, lr: float, tolerance: float
) -> Iterator[Check]:
    """Compare the terms, the gradient and the update of a mask's first step."""
    for term in filter(ours.__contains__, ("loss", "l1", "tv", "spatial")):
        yield Check(f"{name} {term}", largest_error(ours[term], theirs[term]), METHOD_TOLERANCE)
    yield Check(f"{name} gradient", typical_error(ours["gradient"], theirs["gradient"]), tolerance)
    # Adam's first step follows the gradient's sign, so a few entries near 0 go the other way.
    # That is why the mean difference counts here, and not the largest.
    update_error = float(np.abs(ours["mask"] - theirs["mask"]).mean() / lr)
    yield Check(f"{name} update", update_error, tolerance)


def _grad_cam_check(model: Classifier, module: nn.Module, images: np.ndarray) -> Check:
    with symmetric_logits(module, model):
        pixels = pixels_for(module, images)
        expected = reference.grad_cam(module, pixels, **cam_keywords(module, model))
    saliency = grad_cam(model, images, preset="published").saliency
    error = largest_error(saliency, expected.cpu().numpy())
    return Check("grad-cam saliency", error, METHOD_TOLERANCE)


def explanation_checks(
    model: Classifier, module: nn.Module, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    """Check one step of each mask method, and Grad-CAM. `tolerance` is for the gradients."""
    # The published blur has 11 pixels. A smaller image takes an odd size that it can mirror.
    blur_size = min(11, min(images.shape[1:3]) // 2 * 2 + 1)
    methods: dict[str, PixelMask | MeaningfulPerturbation] = {
        "pixel-mask": PixelMask(),
        "meaningful": MeaningfulPerturbation(noise_std=0.1, blur_size=blur_size),
    }
    for name, method in methods.items():
        # With the log objective and light penalties, the network dominates the gradient.
        method = replace(method, objective="log", l1=1e-4, tv=1e-4, jitter=1)
        yield from _mask_checks(name, method, model, module, images, tolerance)
    if Grids(model).has_any:
        yield _grad_cam_check(model, module, images)
