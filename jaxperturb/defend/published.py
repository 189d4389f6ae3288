"""The published patch locator (Karimpour, Defense-against-Adversarial-Patch)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.attack.placement import bounding_box
from jaxperturb.defend.boxes import Candidate
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.filters import blur, min_max_scale, resize_lanczos

_BINOMIAL_BLUR = np.array([1, 4, 6, 4, 1])
# A pixel is marked if its detail exceeds the mean by (mean − minimum) / this.
_THRESHOLD_DIVISOR = 3.9
# Rows and columns with no more marked pixels than this are dropped.
_MAX_STRAY_PIXELS = 3


def _blurred_laplacian(plane: Array) -> Array:
    padded = materialize(jnp.pad(plane, 1, "reflect"))
    neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return blur(neighbours - 4 * plane, _BINOMIAL_BLUR)


def locate(image: Array, evidence: Array, is_first: ArrayLike = True) -> Candidate:
    """Put a box around the sharp detail that lies under the Grad-CAM map of one (H, W, C) image.

    `evidence` is the (h, w) Grad-CAM map before its ReLU. The score is 1 minus the mean of the
    scaled map, which is high if the map is concentrated in one place. A later patch is
    looked for just as the first is.
    """
    coarse_cam = min_max_scale(jax.nn.relu(1 + evidence))
    cam = resize_lanczos(coarse_cam, (image.shape[0], image.shape[1]))
    planes = materialize(jnp.moveaxis(image, 2, 0) * cam[None])
    # The published code scales the detail to [0, 1]. The threshold scales with it, so we do not.
    detail = materialize(jax.vmap(_blurred_laplacian)(planes))
    mean, lowest, strongest = detail.mean(), detail.min(), detail.max(0)
    threshold = mean + (mean - lowest) / _THRESHOLD_DIVISOR
    marked = (strongest >= threshold) & (mean > lowest)  # a flat image has no detail
    kept_rows = marked.sum(1) > _MAX_STRAY_PIXELS
    kept_columns = marked.sum(0) > _MAX_STRAY_PIXELS
    box = bounding_box(kept_rows[:, None] & kept_columns[None])
    stages = {"grad_cam": cam.clip(0, 1), "detail": min_max_scale(strongest), "marked": marked}
    return Candidate(box, 1 - coarse_cam.mean(), stages)
