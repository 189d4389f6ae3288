"""The default localisation: Grad-CAM says where to look, and a seam or a texture gives the box."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import Candidate, inside, peak
from jaxperturb.defend.seams import best_rectangle, measure_seams
from jaxperturb.defend.texture import log_roughness, rough_region
from jaxperturb.ops.filters import blur, min_max_scale, resize

# Each sign scores 1 here. Rough colour counts only if it also stands out from its surroundings.
SEAM_ALARM, ROUGHNESS_ALARM, CONTRAST_ALARM = 7.0, 0.09, 0.6
# A rectangle whose log roughness is this close to the roughest region's is that region.
_SAME_REGION = 0.7


def _planes(image: Array) -> Array:
    return lax.optimization_barrier(jnp.moveaxis(image, 2, 0))


def locate(image: Array, evidence: Array) -> Candidate:
    """The score is the stronger sign over its alarm level."""
    size, planes = (image.shape[0], image.shape[1]), _planes(image)
    coarse = jax.nn.relu(evidence)
    cam = min_max_scale(resize(coarse, size))
    # On a quarter grid, the blur that centres the seed costs little.
    quarter = resize(coarse, (max(2, size[0] // 4), max(2, size[1] // 4)))
    centre = peak(blur(quarter, np.ones(min(size) // 64 * 2 + 1)))
    seed = tuple(
        (2 * at + 1) * n // (2 * m) for at, n, m in zip(centre, size, quarter.shape, strict=True)
    )

    seams, roughness = measure_seams(planes), log_roughness(planes)
    rectangle, seam = best_rectangle(seams, seed)
    region, level, around, marked = rough_region(roughness, cam)
    seam /= SEAM_ALARM
    texture = jnp.minimum(jnp.exp(level) / ROUGHNESS_ALARM, (level - around) / CONTRAST_ALARM)
    # Where both signs show one patch, the seam has its sides to the pixel.
    enclosed = inside(rectangle, size)
    is_same = jnp.where(enclosed, roughness, 0).sum() > (level - _SAME_REGION) * enclosed.sum()
    box = jnp.where((seam >= texture) | ((seam >= 1) & is_same), rectangle, region)

    lines = seams.top[:-1], seams.bottom[1:], seams.left[:, :-1], seams.right[:, 1:]
    stages = {
        "grad_cam": cam,
        "seams": jnp.stack(lines).max(0).clip(0, 1),
        "detail": min_max_scale(roughness),
        "marked": marked,
    }
    return Candidate(box, jnp.maximum(seam, texture), stages)


def exposure(image: Array, evidence: Array, cover: Array) -> Array:
    """What an attacker can lower: the patch's share of Grad-CAM, its roughness and its seam.

    `cover` is how much of each pixel the patch hides.
    """
    planes, area = _planes(image), cover.sum() + 1e-6
    cam = resize(jax.nn.relu(evidence), (cover.shape[0], cover.shape[1]))
    share = (cam * cover).sum() / (cam.sum() + 1e-6)
    excess = jax.nn.relu(log_roughness(planes) - np.log(ROUGHNESS_ALARM / 2))

    rise_down, rise_right = (jnp.diff(cover, axis=axis, prepend=0, append=0) for axis in (0, 1))
    outline = [jax.nn.relu(rise) for rise in (rise_down, -rise_down, rise_right, -rise_right)]
    along = sum((a * b).sum() for a, b in zip(measure_seams(planes), outline, strict=True))
    seam = along / (sum(side.sum() for side in outline) + 1e-6)
    return share + (excess * cover).sum() / area + jax.nn.relu(seam)
