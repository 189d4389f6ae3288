"""The default localisation: Grad-CAM says where to look, and a seam or a texture gives the box."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import Candidate, inside, peak
from jaxperturb.defend.seams import best_rectangle, measure_seams
from jaxperturb.defend.texture import log_mixture, log_roughness, strongest_region
from jaxperturb.ops.filters import blur, min_max_scale, resize
from jaxperturb.runtime.chunks import take_rows

# Each sign scores 1 here. A texture counts only if it also stands out from its surroundings.
_SEAM_ALARM, _CONTRAST_ALARM = 7.0, 0.6
# For roughness, and for mixed hues.
_TEXTURE_ALARMS = np.log(np.array([0.09, 0.062], np.float32))
_MOST_DROPS = np.array([0.9, 0.55], np.float32)
# A rectangle whose log texture is this close to the strongest region's is that region.
_SAME_REGION = 0.7


def _textures(planes: Array) -> Array:
    return jnp.stack([log_roughness(planes), log_mixture(planes)])


def _planes(image: Array) -> Array:
    return lax.optimization_barrier(jnp.moveaxis(image, 2, 0))


def _seam_alarm(image_shape: Sequence[int]) -> float:
    """A small image's patch has a short seam. Grey drawings have such edges of their own."""
    is_colour = image_shape[2] > 1
    return _SEAM_ALARM * min(1, min(image_shape[:2]) / 224) ** 0.2 if is_colour else _SEAM_ALARM


def locate(image: Array, evidence: Array) -> Candidate:
    """The score is the strongest sign over its alarm level."""
    size, planes = (image.shape[0], image.shape[1]), _planes(image)
    coarse = jax.nn.relu(evidence)
    cam = min_max_scale(resize(coarse, size))
    # On a quarter grid, the blur that centres the seed costs little.
    quarter = resize(coarse, (max(2, size[0] // 4), max(2, size[1] // 4)))
    centre = peak(blur(quarter, np.ones(min(size) // 64 * 2 + 1)))
    seed = tuple(
        (2 * at + 1) * n // (2 * m) for at, n, m in zip(centre, size, quarter.shape, strict=True)
    )

    seams, textures = measure_seams(planes), _textures(planes)
    rectangle, seam = best_rectangle(seams, seed)
    seam /= _seam_alarm(image.shape)
    regions = jax.vmap(strongest_region, (0, 0, None))(textures, _MOST_DROPS, cam)
    contrasts = (regions.level - regions.around) / _CONTRAST_ALARM
    scores = jnp.minimum(jnp.exp(regions.level - _TEXTURE_ALARMS), contrasts)
    # Of the signs that show a patch, the one that has its sides most exactly gives the box.
    chosen, texture = jnp.where(scores[0] >= 1, 0, scores.argmax()), scores.max()
    region, values = take_rows((regions, textures), chosen)
    enclosed = inside(rectangle, size)
    is_same = jnp.where(enclosed, values, 0).sum() > (region.level - _SAME_REGION) * enclosed.sum()
    box = jnp.where((seam >= texture) | ((seam >= 1) & is_same), rectangle, region.box)

    lines = seams.top[:-1], seams.bottom[1:], seams.left[:, :-1], seams.right[:, 1:]
    stages = {
        "grad_cam": cam,
        "seams": jnp.stack(lines).max(0).clip(0, 1),
        "detail": min_max_scale(values),
        "marked": region.marked,
    }
    return Candidate(box, jnp.maximum(seam, texture), stages)


def exposure(image: Array, evidence: Array, cover: Array) -> Array:
    """What an attacker can lower: the patch's share of Grad-CAM, its texture and its seam.

    `cover` is how much of each pixel the patch hides.
    """
    planes, area = _planes(image), cover.sum() + 1e-6
    cam = resize(jax.nn.relu(evidence), (cover.shape[0], cover.shape[1]))
    share = (cam * cover).sum() / (cam.sum() + 1e-6)
    excess = jax.nn.relu(_textures(planes) - _TEXTURE_ALARMS[:, None, None] + np.log(2)).sum(0)

    rise_down, rise_right = (jnp.diff(cover, axis=axis, prepend=0, append=0) for axis in (0, 1))
    outline = [jax.nn.relu(rise) for rise in (rise_down, -rise_down, rise_right, -rise_right)]
    along = sum((a * b).sum() for a, b in zip(measure_seams(planes), outline, strict=True))
    seam = along / (sum(side.sum() for side in outline) + 1e-6)
    return share + (excess * cover).sum() / area + jax.nn.relu(seam)
