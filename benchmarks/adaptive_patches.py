"""Patches for one image and place, each made by an attacker who knows one defence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxperturb as jp
from jaxperturb.attack.patch import PatchMethod, Scene
from jaxperturb.checks import round_to_8_bit
from jaxperturb.defend.boxes import union_mask
from jaxperturb.defend.mask_set import mask_set
from jaxperturb.engine.task import Task
from jaxperturb.types import AnyArray, PyTree

FAINT_EPS = 16 / 255


@jp.pytree
class _Faint(PatchMethod):
    """The patch stays close to the pixels that it replaces, so it has no seam and no texture."""

    def start(self, task: Task, key: Array | None) -> Array:
        shape = *self.mask.shape, task.image.shape[2]
        return lax.dynamic_slice(task.image, (*task.data, 0), shape)

    def project(self, params: Array, task: Task) -> Array:
        hidden = self.start(task, None)
        return params.clip(hidden - FAINT_EPS, hidden + FAINT_EPS).clip(0, 1)


@jp.pytree
class _UnderMasks(PatchMethod):
    """Each step sees the patched image under a random one of the `boxes`, filled with `colour`."""

    boxes: Array | None = None
    colour: Array | None = None

    def sample(self, task: Task, key: Array) -> PyTree:
        return super().sample(task, key), jax.random.choice(key, jnp.asarray(self.boxes))

    def perturb(self, params: Array, task: Task, noise: PyTree) -> Array:
        scene, boxes = noise
        patched = super().perturb(params, task, Scene(*scene))
        is_hidden = union_mask(boxes, patched.shape[:2])[..., None]
        return jnp.where(is_hidden, jnp.asarray(self.colour)[None, None], patched)


def _attacked(
    method: PatchMethod,
    model: jp.Classifier,
    images: AnyArray,
    targets: AnyArray,
    corners: AnyArray,
) -> np.ndarray:
    patches = method.run(model, images, targets, steps=int(method.steps), data=corners).params
    return round_to_8_bit(np.asarray(jp.apply_patch(images, patches, corners)))


def against_removal(
    model: jp.Classifier,
    images: AnyArray,
    targets: AnyArray,
    corners: AnyArray,
    size: int,
    steps: int,
) -> np.ndarray:
    """Return the images with a patch that differs from them by at most `FAINT_EPS`."""
    method = _Faint(jnp.ones((size, size)), steps, lr=FAINT_EPS / 2)
    return _attacked(method, model, images, targets, corners)


def against_masking(
    model: jp.Classifier, failed: jp.Certificate, targets: AnyArray, masks: int, steps: int
) -> np.ndarray:
    """Return images without a certificate, with a patch under one of their `failed_masks`.

    The patch is to win the majority. The mask that hides it cannot overrule that, since its row of
    the table is not unanimous.
    """
    images, boxes = np.asarray(failed.images), np.asarray(failed.failed_masks[:, 0])
    centred = (boxes[:, :2] + boxes[:, 2:] - np.array([failed.size], np.int32)) // 2
    # At the image's border, the patch lies farthest from the other masks.
    last = np.subtract(images.shape[1:3], failed.size)[None]
    at_border = np.where(boxes[:, 2:] == [images.shape[1:3]], last, centred)
    corners = np.where(boxes[:, :2] == 0, 0, at_border).astype(np.int32)
    method = _UnderMasks(
        jnp.ones(failed.size),
        steps,
        lr=0.3,
        boxes=jnp.asarray(mask_set(images.shape[1:], failed.size, masks, 1)),
        colour=jnp.array(model.mean),
    )
    return _attacked(method, model, images, targets, corners)
