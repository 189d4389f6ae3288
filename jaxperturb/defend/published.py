"""The published localisation (Karimpour, Defense-against-Adversarial-Patch)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.attack.placement import bounding_box
from jaxperturb.defend.boxes import Candidate
from jaxperturb.ops.filters import blur, min_max_scale, resize_lanczos

_BINOMIAL = np.array([1, 4, 6, 4, 1])
_SPREAD = 3.9
# Rows and columns with no more white pixels than this are dropped.
_STRAY = 3


def _blurred_laplacian(plane: Array) -> Array:
    x = lax.optimization_barrier(jnp.pad(plane, 1, "reflect"))
    return blur(x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * plane, _BINOMIAL)


def locate(image: Array, evidence: Array) -> Candidate:
    """Box the sharp detail under the Grad-CAM map. The score is the map's density, 1 − its mean."""
    coarse = min_max_scale(jax.nn.relu(1 + evidence))
    cam = resize_lanczos(coarse, (image.shape[0], image.shape[1]))
    planes = lax.optimization_barrier(jnp.moveaxis(image, 2, 0) * cam[None])
    # The threshold moves with any scaling, so the published min-max step is left out.
    detail = lax.optimization_barrier(jax.vmap(_blurred_laplacian)(planes))
    mean, low, strongest = detail.mean(), detail.min(), detail.max(0)
    white = (strongest >= mean + (mean - low) / _SPREAD) & (mean > low)
    kept = (white.sum(1) > _STRAY)[:, None] & (white.sum(0) > _STRAY)[None]
    stages = {"grad_cam": cam.clip(0, 1), "detail": min_max_scale(strongest), "marked": white}
    return Candidate(bounding_box(kept), 1 - coarse.mean(), stages)
