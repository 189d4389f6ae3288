"""Checking extremal perturbations against their PyTorch reference, from the same start."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import torch
from jax import Array
from torch import nn

from jaxperturb import Classifier, ExtremalPerturbation, extremal_perturbation
from jaxperturb.engine.declaration import declaration_of
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error, typical_error
from torch_bridge.validation.binary import symmetric_logits
from torch_bridge.validation.parity import METHOD_TOLERANCE

_AREA = 0.2


@partial(jax.jit, static_argnames="steps")
def _record(
    method: ExtremalPerturbation, model: Classifier, images: Array, steps: int
) -> tuple[dict[str, Array], Array, Array]:
    """Run the method, and return its results, the cells that it started from and its targets."""

    def one_image(image: Array, key: Array) -> tuple[dict[str, Array], Array, Array]:
        state = method.init(model, image, area=_AREA)
        # The usual start is all ones, and the order of ties in the area term's sort is undefined.
        start = jax.random.uniform(key, state.params.cells.shape, minval=0.3, maxval=0.9)
        state = replace(state, params=state.params._replace(cells=start))
        state, terms = jax.lax.scan(lambda state, _: method.step(model, state), state, length=steps)
        results = {
            "region": method.finish(state.params, state.task)["region"],
            "loss": terms["loss"],
            "momentum": state.optimizer_state.cells,
        }
        return results, start, state.task.target

    return jax.vmap(one_image)(images, jax.random.split(jax.random.key(0), len(images)))


def replay_extremal(
    method: ExtremalPerturbation,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    steps: int,
) -> tuple[Results, Results]:
    """Run the method on `model`, and its reference on `module`, which takes pixels in [0, 1].

    Returns:
        Our results and the reference's. Each has the "region", the "loss" of every step, and the
        "momentum". That compares only after one step, when it is the gradient.
    """
    ours, start, targets = jax.device_get(_record(method, model, images, steps))
    pixels = pixels_for(module, images)
    result = reference.extremal_perturbation(
        module,
        pixels,
        torch.tensor(targets, device=pixels.device).long(),
        area=_AREA,
        steps=steps,
        start=pixels.new_tensor(start),
        **{name: value for name, value in vars(method).items() if name != "relative"},
    )
    theirs = {"region": result.region, "loss": result.loss, "momentum": result.gradient}
    return ours, {name: tensor.cpu().numpy() for name, tensor in theirs.items()}


def extremal_checks(
    model: Classifier, module: nn.Module, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    """Check the loss and the gradient of one step. `tolerance` is for the gradient."""
    defaults = declaration_of(extremal_perturbation).resolve(images.shape[1:], {})
    geometry = {name: defaults[name] for name in ("spacing", "mask_sigma", "blur_sigma", "border")}
    # With a light area term, the network dominates the gradient.
    method = ExtremalPerturbation(area_weight=1.0, **geometry)
    with symmetric_logits(module, model):
        ours, theirs = replay_extremal(method, model.frozen(), module, images, steps=1)
    yield Check("extremal loss", largest_error(ours["loss"], theirs["loss"]), METHOD_TOLERANCE)
    yield Check("extremal gradient", typical_error(ours["momentum"], theirs["momentum"]), tolerance)
