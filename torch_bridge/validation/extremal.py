"""Extremal perturbations beside their reference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, ExtremalPerturbation
from jaxperturb.explain.extremal import presets
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error, typical_error
from torch_bridge.validation.binary import reading_evidence
from torch_bridge.validation.parity import TOLERANCE

_AREA = 0.2


@partial(jax.jit, static_argnames="steps")
def _record(method: ExtremalPerturbation, model: Classifier, images: Any, steps: int) -> Any:
    def one_image(image: jax.Array, key: jax.Array) -> Any:
        state = method.init(model, image, area=_AREA)
        # A random start has no ties, whose order in a sort is not defined.
        start = jax.random.uniform(key, state.params.cells.shape, minval=0.3, maxval=0.9)
        state = replace(state, params=state.params._replace(cells=start))
        state, terms = jax.lax.scan(lambda s, _: method.step(model, s), state, length=steps)
        region = method.finish(state.params, state.task)["region"]
        found = {"region": region, "loss": terms["loss"], "momentum": state.optimizer_state.cells}
        return found, start, state.task.target

    return jax.vmap(one_image)(images, jax.random.split(jax.random.key(0), len(images)))


def replay_extremal(
    method: ExtremalPerturbation,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    steps: int,
) -> tuple[Results, Results]:
    """Our regions and losses, and the reference's. After one step, "momentum" is the gradient."""
    ours, start, targets = jax.device_get(_record(method, model, images, steps))
    pixels = pixels_for(module, images)
    pixels, classes = (
        pixels,
        torch.tensor(targets, device=pixels.device),
    )
    theirs = reference.extremal_perturbation(
        module,
        pixels,
        classes.long(),
        area=_AREA,
        steps=steps,
        start=pixels.new_tensor(start),
        **{name: value for name, value in vars(method).items() if name != "relative"},
    )
    names = "region", "loss", "momentum"
    return ours, {name: t.cpu().numpy() for name, t in zip(names, theirs, strict=True)}


def extremal_checks(
    model: Classifier, module: Any, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    usual = presets(images.shape[1:])["default"]
    geometry = {name: usual[name] for name in ("spacing", "mask_sigma", "blur_sigma", "border")}
    # A light area term lets the network dominate the gradient.
    method = ExtremalPerturbation(area_weight=1.0, **geometry)
    with reading_evidence(module, model):
        ours, theirs = replay_extremal(method, model.frozen(), module, images, 1)
    yield Check("extremal loss", largest_error(ours["loss"], theirs["loss"]), 10 * TOLERANCE)
    yield Check("extremal gradient", typical_error(ours["momentum"], theirs["momentum"]), tolerance)
