"""Each explanation method beside its PyTorch reference, on the same noise."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, MeaningfulPerturbation, PixelMask, grad_cam
from jaxperturb.explain.mask_method import MaskMethod
from jaxperturb.model.grids import Grids
from jaxperturb.model.layers import public_axes
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error, typical_error
from torch_bridge.validation.binary import reading_evidence
from torch_bridge.validation.parity import TOLERANCE


@partial(jax.jit, static_argnames=("steps", "samples"))
def _record(
    method: MaskMethod, model: Classifier, images: Any, starts: Any, steps: int, samples: int
) -> tuple[dict[str, Any], Any, Any]:
    """What the method finds, its targets, and the (steps, images, samples) noise that it drew."""

    def one_image(image: jax.Array, start: jax.Array, key: jax.Array) -> Any:
        def take_step(state: Any, key: jax.Array) -> Any:
            noise = method.draw(state, key, samples)
            moved, terms = method.step(model, state, noise)
            # Adam's running mean, with β1 = 0.9, gives away the gradient that it was fed.
            gradient = (moved.optimizer_state[0].mu - 0.9 * state.optimizer_state[0].mu) / 0.1
            return moved, (terms, gradient, getattr(noise, "noise", noise))

        state = method.init(model, image, mask_init=start)
        state, (terms, gradients, noise) = jax.lax.scan(
            take_step, state, jax.random.split(key, steps)
        )
        final = method.finish(state.params, state.task)
        found = terms | {
            "gradient": gradients[-1],
            "mask": final["mask"],
            "saliency": final["saliency"],
        }
        return found, state.task.target, noise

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
    """Our history, last gradient, mask and saliency; and the reference's, on `module` of pixels.

    By default the masks start at random, away from the kinks where every term's gradient is 0.
    """
    method = replace(method, steps=steps)
    shape = (len(images), *method.mask_shape(images.shape[1:]))
    random_start = np.random.default_rng(0).uniform(0.6, 0.95, shape)
    starts = np.full(shape, random_start if mask_init is None else mask_init, np.float32)
    ours, targets, noise = jax.device_get(_record(method, model, images, starts, steps, samples))

    like = pixels_for(module, images)

    def pixels(array: np.ndarray | None) -> Any:
        return None if array is None else pixels_for(module, array)

    options: dict[str, Any] = vars(method) | {
        "steps": steps,
        "decay": method.decay or 0.0,
        "noise_samples": samples,
        "mask_init": like.new_tensor(starts),
        "offsets": None if noise.offset is None else torch.tensor(noise.offset),
    }
    del options["relative"]
    problem = module, like, torch.tensor(targets, device=like.device).long()
    if isinstance(method, PixelMask):
        result = reference.pixel_mask(*problem, draws=pixels(noise.draws), **options)
    else:
        std = like.new_tensor(model.std).view(1, -1, 1, 1)
        result = reference.meaningful_perturbation(
            *problem, std=std, draws=pixels(noise.added), fill_draws=pixels(noise.fill), **options
        )
    theirs = result.history | {
        "gradient": result.gradient,
        "mask": result.mask,
        "saliency": result.saliency,
    }
    return ours, {name: tensor.cpu().numpy() for name, tensor in theirs.items()}


def has_grid(model: Classifier) -> bool:
    return any(map(Grids(model).of, model.layers()))


def default_cam_layer(model: Classifier) -> tuple[str, int, Callable[[Any], Any]]:
    """Grad-CAM's default layer in PyTorch: the module, its call, and its output as (N, C, h, w)."""
    size = (model.input_shape or ())[:2]
    grids = Grids(model)
    grid = grids.of(layer := grids.default_layer())
    assert grid is not None
    name, _, call = layer.name.partition("@")

    def to_map(output: torch.Tensor) -> torch.Tensor:
        if output.ndim == 4:
            return output.movedim(public_axes(layer, size)[-1], 1)
        tokens = output.movedim(layer.shape.index(1), 0)[:, grid.patches]
        return tokens.unflatten(1, grid[:2]).movedim(-1, 1)

    return name, int(call or 0), to_map


def _mask_checks(
    label: str, method: Any, model: Classifier, module: Any, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    ours, theirs = replay_mask_method(method, model.frozen(), module, images, steps=1, samples=1)
    for term in ("loss", "l1", "tv"):
        yield Check(f"{label} {term}", largest_error(ours[term], theirs[term]), 10 * TOLERANCE)
    yield Check(f"{label} gradient", typical_error(ours["gradient"], theirs["gradient"]), tolerance)
    # Adam's first step is the gradient's sign, so a few entries near 0 go the other way.
    moved = float(np.abs(ours["mask"] - theirs["mask"]).mean() / method.lr)
    yield Check(f"{label} update", moved, tolerance)


def _grad_cam_checks(model: Classifier, module: Any, images: np.ndarray) -> Iterator[Check]:
    if not has_grid(model):
        return
    pixels = pixels_for(module, images)
    name, call, to_map = default_cam_layer(model)
    layer = module.module.module.get_submodule(name)
    with reading_evidence(module, model):
        expected = reference.grad_cam(module, pixels, layer=layer, call=call, to_map=to_map)
    error = largest_error(
        grad_cam(model, images, preset="published").saliency, expected.cpu().numpy()
    )
    yield Check("grad-cam saliency", error, 10 * TOLERANCE)


def explanation_checks(
    model: Classifier, module: Any, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    # The log objective and light penalties let the network dominate the gradient.
    shared: dict[str, Any] = {"objective": "log", "l1": 1e-4, "tv": 1e-4, "jitter": 1}
    size = min(11, min(images.shape[1:3]) // 2 * 2 + 1)
    methods = {
        "pixel-mask": PixelMask(**shared),
        "meaningful": MeaningfulPerturbation(noise_std=0.1, blur_size=size, **shared),
    }
    for label, method in methods.items():
        yield from _mask_checks(label, method, model, module, images, tolerance)
    yield from _grad_cam_checks(model, module, images)
