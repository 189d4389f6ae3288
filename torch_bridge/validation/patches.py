"""Patch training and the published localisation beside their references."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, apply_patch, locate_patch
from jaxperturb.attack.patch import PatchMethod, patch_sides
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error
from torch_bridge.validation.binary import reading_evidence
from torch_bridge.validation.explanations import default_cam_layer, has_grid
from torch_bridge.validation.parity import TOLERANCE

_LR = 0.05


@jax.jit
def _record(method: PatchMethod, model: Classifier, image: Any, keys: jax.Array) -> Any:
    def take_step(state: Any, key: jax.Array) -> Any:
        scenes = method.draw(state, key, 2)
        moved, terms = method.step(model, state, scenes)
        return moved, (terms["loss"], scenes)

    first = method.init(model, image, 0)
    last, (losses, scenes) = jax.lax.scan(take_step, first, keys)
    return first.params, last.params, losses, scenes


def replay_patch(
    model: Classifier, module: nn.Module, images: np.ndarray, *, steps: int, smoothness: float
) -> tuple[Results, Results]:
    """Our patch and losses, and the reference's from the same start and placements."""
    mask, pool = jnp.ones(patch_sides(None, images.shape[1:3])), jnp.asarray(images)
    method = PatchMethod(mask, steps, _LR, smoothness, pool=pool, pool_size=len(pool))
    keys = jax.random.split(jax.random.key(0), steps)
    start, patch, losses, scenes = jax.device_get(_record(method, model, images[0], keys))
    pixels, first = pixels_for(module, images), pixels_for(module, start)
    draws = torch.tensor(scenes.image).long(), torch.tensor(scenes.placement.corner)
    theirs = reference.train_patch(module, pixels, 0, first, *draws, lr=_LR, smoothness=smoothness)
    return {"patch": patch, "loss": losses}, {
        "patch": theirs[0].movedim(0, -1).cpu().numpy(),
        "loss": theirs[1].cpu().numpy(),
    }


def with_noise_patch(images: np.ndarray) -> np.ndarray:
    sides = patch_sides(None, images.shape[1:3])
    noise = np.random.default_rng(0).random((*sides, images.shape[3]), np.float32)
    return np.asarray(apply_patch(images, noise, np.array(sides)))


def patch_checks(
    model: Classifier, module: Any, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    ours, theirs = replay_patch(model.frozen(), module, images, steps=1, smoothness=1e-3)
    yield Check("patch loss", largest_error(ours["loss"], theirs["loss"]), 10 * TOLERANCE)
    moved = float(np.abs(ours["patch"] - theirs["patch"]).mean() / _LR)
    yield Check("patch update", moved, tolerance)
    size = images.shape[1:3]
    if min(size) < 4 or not has_grid(model):
        return
    patched = with_noise_patch(images)
    name, call, to_map = default_cam_layer(model)
    layer, pixels = module.module.module.get_submodule(name), pixels_for(module, patched)
    with reading_evidence(module, model):
        expected = reference.locate_patch(module, pixels, layer=layer, call=call, to_map=to_map)
    boxes = np.asarray(locate_patch(model, patched, preset="published"))
    # One pixel on the threshold can move a side far, so the median side is what counts.
    yield Check("published patch box, in pixels", float(np.median(np.abs(boxes - expected))), 0.25)
