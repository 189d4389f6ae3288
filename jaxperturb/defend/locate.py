"""The default patch locator. Grad-CAM says roughly where to look, and four cues give the box.

The cues are a straight or a round seam around the patch (`seams.py`, `round_seam.py`), and two
textures: rough colour and mixed hues (`texture.py`). In this module, `evidence` is the (h, w)
Grad-CAM map before its ReLU.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.defend.boxes import Candidate, box_masks, peak
from jaxperturb.defend.round_seam import best_circle
from jaxperturb.defend.seams import Seams, best_rectangle, measure_seams
from jaxperturb.defend.texture import blur_allowance, log_mixture, log_roughness, strongest_region
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.filters import blur, min_max_scale, resize
from jaxperturb.ops.windows import Pair
from jaxperturb.runtime.chunks import take_rows

# The level at which each cue raises the alarm. Scores are divided by it.
_SEAM_ALARM = 7.0
_ROUND_SEAM_ALARM = 2.5
_LOG_TEXTURE_ALARMS = np.log(np.array([0.09, 0.062], np.float32))  # roughness, mixed hues
# A texture counts only if its logarithm also stands out from the surroundings by this much.
_CONTRAST_ALARM = 0.6
# Colour images with a shorter side than this get a lower alarm level for the seam.
_FULL_SIZE = 224
# In smaller images, a circle cannot be told from chance, nor a blurred patch from a small object.
_LEAST_SIDE_FOR_CIRCLES, _LEAST_SIDE_FOR_BLUR = 64, 192
# These are added to Grad-CAM, which is too coarse to rule any place out. Once a patch has been
# filled it says less still, since it does not show a patch that has failed to sway the model.
_CAM_FLOOR, _LATER_CAM_FLOOR = 0.05, 1.0

# The index of roughness among the textures.
_ROUGHNESS = 0
# For each texture, how far below its value at the patch's core the threshold may lie.
_MAX_DROPS = np.array([0.9, 0.55], np.float32)
# A seam's box whose mean log texture is this close to the strongest region's is that region.
_SAME_REGION = 0.7


def _log_textures(planes: Array) -> Array:
    """Return (2, H, W) maps of roughness and mixed hues."""
    return jnp.stack([log_roughness(planes), log_mixture(planes)])


def _channels_first(image: Array) -> Array:
    return materialize(jnp.moveaxis(image, 2, 0))


def _is_colour(image_shape: Sequence[int], least_side: int) -> bool:
    """Say whether this is a colour image whose sides have at least this many pixels."""
    height, width, channels = image_shape
    return channels == 3 and min(height, width) >= least_side


def _seam_alarm(image_shape: Sequence[int]) -> float:
    """Return the seam's alarm level, which is lower for a small image, whose patch's seam is short.

    Grey images keep the full level, because drawings such as digits have edges like seams.
    """
    height, width, channels = image_shape
    if channels == 1:
        return _SEAM_ALARM
    return _SEAM_ALARM * min(1, min(height, width) / _FULL_SIZE) ** 0.2


def _cam_peak(coarse_cam: Array, size: Pair) -> tuple[Array, Array]:
    """Return the pixel (row, column) at the centre of Grad-CAM's strongest area."""
    # The blur finds the centre of a plateau. At a quarter of the resolution it costs little.
    quarter = resize(coarse_cam, (max(2, size[0] // 4), max(2, size[1] // 4)))
    cell = peak(blur(quarter, np.ones(min(size) // 64 * 2 + 1)))
    row, column = (
        (2 * cell[axis] + 1) * size[axis] // (2 * quarter.shape[axis]) for axis in (0, 1)
    )
    return row, column


def _best_seam(
    seams: Seams, seed: tuple[Array, Array], image_shape: Sequence[int], is_rough: Array
) -> tuple[Array, Array]:
    """Return the box and the score of the stronger seam, straight or round."""
    rectangle, strength = best_rectangle(seams, seed)
    score = strength / _seam_alarm(image_shape)
    if not _is_colour(image_shape, _LEAST_SIDE_FOR_CIRCLES):
        return rectangle, score
    circle, round_strength = best_circle(seams, seed)
    # A rough patch has steps along any circle inside it, and its texture gives its box anyway.
    round_score = jnp.where(is_rough, 0, round_strength / _ROUND_SEAM_ALARM)
    return jnp.where(round_score > score, circle, rectangle), jnp.maximum(score, round_score)


def locate(image: Array, evidence: Array, is_first: ArrayLike = True) -> Candidate:
    """Find the likeliest patch in one (H, W, C) image.

    The score is the strongest cue divided by its alarm level, so 1 or more means a patch.
    `is_first` is false if another patch has been filled in this image.
    """
    size = image.shape[0], image.shape[1]
    planes = _channels_first(image)
    coarse_cam = jax.nn.relu(evidence)
    cam = min_max_scale(resize(coarse_cam, size))
    seed = _cam_peak(coarse_cam, size)

    seams = measure_seams(planes)
    textures = _log_textures(planes)
    weights = cam + jnp.where(is_first, _CAM_FLOOR, _LATER_CAM_FLOOR)
    regions = jax.vmap(strongest_region, (0, 0, None))(textures, _MAX_DROPS, weights)
    contrasts = (regions.level - regions.surroundings) / _CONTRAST_ALARM
    levels = jnp.exp(regions.level - _LOG_TEXTURE_ALARMS)
    if _is_colour(image.shape, _LEAST_SIDE_FOR_BLUR):
        levels *= blur_allowance(planes)
    texture_scores = jnp.minimum(levels, contrasts)
    is_rough = texture_scores[_ROUGHNESS] >= 1
    outline, seam_score = _best_seam(seams, seed, image.shape, is_rough)

    # Of the cues that show the patch, the most exact gives the box: the seam, then roughness.
    chosen = jnp.where(is_rough, _ROUGHNESS, texture_scores.argmax())
    texture_score = texture_scores.max()
    region, texture = take_rows((regions, textures), chosen)
    enclosed = box_masks(outline, size)
    enclosed_texture = jnp.where(enclosed, texture, 0).sum()
    is_same_region = enclosed_texture > (region.level - _SAME_REGION) * enclosed.sum()
    seam_gives_box = (seam_score >= texture_score) | ((seam_score >= 1) & is_same_region)
    box = jnp.where(seam_gives_box, outline, region.box)

    pixel_sides = seams.top[:-1], seams.bottom[1:], seams.left[:, :-1], seams.right[:, 1:]
    stages = {
        "grad_cam": cam,
        "seams": jnp.stack(pixel_sides).max(0).clip(0, 1),
        "detail": min_max_scale(texture),
        "marked": region.marked,
    }
    return Candidate(box, jnp.maximum(seam_score, texture_score), stages)


def exposure(image: Array, evidence: Array, cover: Array) -> Array:
    """Measure how visible a known patch is to `locate`, as a loss that an adaptive attack lowers.

    It is the sum of three terms: the fraction of Grad-CAM that lies on the patch, how far its
    textures exceed half their alarm levels, and the mean evidence for a seam along its outline.
    `cover` is (H, W), and says how much of each pixel the patch hides.
    """
    planes = _channels_first(image)
    area = cover.sum() + 1e-6
    cam = resize(jax.nn.relu(evidence), (cover.shape[0], cover.shape[1]))
    cam_fraction = (cam * cover).sum() / (cam.sum() + 1e-6)
    over_half_alarm = _log_textures(planes) - _LOG_TEXTURE_ALARMS[:, None, None] + np.log(2)
    excess_texture = jax.nn.relu(over_half_alarm).sum(0)

    rise_down, rise_right = (jnp.diff(cover, axis=axis, prepend=0, append=0) for axis in (0, 1))
    # The patch's top, bottom, left and right edges, in the order of `Seams`.
    outline = [jax.nn.relu(rise) for rise in (rise_down, -rise_down, rise_right, -rise_right)]
    seams = measure_seams(planes)
    seam_sum = sum((seam * edge).sum() for seam, edge in zip(seams, outline, strict=True))
    mean_seam = seam_sum / (sum(edge.sum() for edge in outline) + 1e-6)
    return cam_fraction + (excess_texture * cover).sum() / area + jax.nn.relu(mean_seam)
