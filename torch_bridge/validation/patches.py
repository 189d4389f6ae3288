"""Checking patch training and the published patch localisation against their references."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import nn

from jaxperturb import Classifier, State, apply_patch, locate_patch
from jaxperturb.attack.patch import PatchMethod, patch_sides
from jaxperturb.model.grids import Grids
from jaxperturb.types import PyTree
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error
from torch_bridge.validation.binary import symmetric_logits
from torch_bridge.validation.cam_layer import cam_keywords
from torch_bridge.validation.parity import METHOD_TOLERANCE

_LR = 0.05
_TARGET = 0
_BATCH_SIZE = 2
# The published localisation needs more than 3 marked pixels in a row and in a column.
_SMALLEST_IMAGE_SIDE = 4
_BOX_TOLERANCE_IN_PIXELS = 0.25


@jax.jit
def _record(
    method: PatchMethod, model: Classifier, image: Array, keys: Array
) -> tuple[Array, Array, Array, PyTree]:
    """Take a step for each key. Return the first and last patch, the losses and the scenes.

    A scene is the index of an image, with the placement of the patch on it.
    """

    def take_step(state: State, key: Array) -> tuple[State, PyTree]:
        scenes = method.draw(state, key, _BATCH_SIZE)
        next_state, terms = method.step(model, state, scenes)
        return next_state, (terms["loss"], scenes)

    first = method.init(model, image, _TARGET)
    last, (losses, scenes) = jax.lax.scan(take_step, first, keys)
    return first.params, last.params, losses, scenes


def replay_patch(
    model: Classifier, module: nn.Module, images: np.ndarray, *, steps: int, smoothness: float
) -> tuple[Results, Results]:
    """Train a patch on `model`, and then on `module` from the same start and placements.

    Returns:
        Our results and the reference's. Each has the "patch", and the "loss" of every step.
    """
    mask = jnp.ones(patch_sides(None, images.shape[1:3]))
    method = PatchMethod(
        mask, steps, _LR, smoothness, pool=jnp.asarray(images), pool_size=len(images)
    )
    keys = jax.random.split(jax.random.key(0), steps)
    start, patch, losses, scenes = jax.device_get(_record(method, model, images[0], keys))
    their_patch, their_losses = reference.train_patch(
        module,
        pixels_for(module, images),
        _TARGET,
        start=pixels_for(module, start),
        indices=torch.tensor(scenes.image).long(),
        corners=torch.tensor(scenes.placement.corner),
        lr=_LR,
        smoothness=smoothness,
    )
    ours = {"patch": patch, "loss": losses}
    theirs = {"patch": their_patch.movedim(0, -1).cpu().numpy(), "loss": their_losses.cpu().numpy()}
    return ours, theirs


def with_noise_patch(images: np.ndarray) -> np.ndarray:
    """Paste one square of random colours, of the default patch size, on every image."""
    sides = patch_sides(None, images.shape[1:3])
    noise = np.random.default_rng(0).random((*sides, images.shape[3]), np.float32)
    corner = np.array(sides)
    return np.asarray(apply_patch(images, noise, corner))


def _localisation_check(model: Classifier, module: nn.Module, images: np.ndarray) -> Check:
    patched = with_noise_patch(images)
    with symmetric_logits(module, model):
        pixels = pixels_for(module, patched)
        expected = reference.locate_patch(module, pixels, **cam_keywords(module, model))
    boxes = np.asarray(locate_patch(model, patched, preset="published"))
    # One pixel on the threshold can move a side of a box far, so the median side is what counts.
    error = float(np.median(np.abs(boxes - expected)))
    return Check("published patch box, in pixels", error, _BOX_TOLERANCE_IN_PIXELS)


def patch_checks(
    model: Classifier, module: nn.Module, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    """Check one training step, and the localisation. `tolerance` is for the step's update."""
    ours, theirs = replay_patch(model.frozen(), module, images, steps=1, smoothness=1e-3)
    yield Check("patch loss", largest_error(ours["loss"], theirs["loss"]), METHOD_TOLERANCE)
    update_error = float(np.abs(ours["patch"] - theirs["patch"]).mean() / _LR)
    yield Check("patch update", update_error, tolerance)
    if min(images.shape[1:3]) >= _SMALLEST_IMAGE_SIDE and Grids(model).has_any:
        yield _localisation_check(model, module, images)
