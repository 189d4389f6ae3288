"""The seam cue: a rectangle along whose sides the colour jumps from one pixel to the next.

The edges in a photograph are spread over several pixels, and the edge of a pasted patch is not.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

# Lenses and JPEG leave colour smoother than brightness, so brightness counts for less.
_BRIGHTNESS_WEIGHT = 0.2
# Colour steps well below this are rounding and noise.
_SMALLEST_STEP = 0.01
# One pixel's evidence is capped, so that only a long seam scores highly.
_MAX_EVIDENCE = 2.0
# This is subtracted from each pixel's evidence, so that a side without a seam lowers the score.
_PENALTY = 0.6
# How far a side may lie from the seed pixel, as a fraction of the image's side.
_MAX_DISTANCE = 0.4


class Seams(NamedTuple):
    """For each line between two pixels, the evidence that a given side of a patch lies along it.

    `top` and `bottom` are (H + 1, W), and `left` and `right` are (H, W + 1). The lines on the
    image's border have 0.
    """

    top: Array
    bottom: Array
    left: Array
    right: Array


def _seams_across(planes: Array, axis: int) -> tuple[Array, Array]:
    """Return the evidence for (top, bottom) if `axis` is 0, and for (left, right) if it is 1."""
    squares = jnp.square(jnp.diff(planes, axis=1 + axis)).sum(0)
    log_steps = materialize(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_STEP))
    padding = [(0, 0), (0, 0)]
    padding[axis] = (1, 1)
    padded = jnp.pad(log_steps, padding, "reflect")

    def evidence(offset: int) -> Array:
        """Compare each step with the previous one (offset −1) or the next one (offset 1)."""
        start = 1 + offset
        outer_steps = lax.slice_in_dim(padded, start, start + log_steps.shape[axis], axis=axis)
        log_ratios = (log_steps - outer_steps).clip(-_MAX_EVIDENCE, _MAX_EVIDENCE)
        return jnp.pad(log_ratios - _PENALTY, padding)

    return evidence(-1), evidence(1)


def measure_seams(planes: Array) -> Seams:
    """Measure the evidence for seams in a (C, H, W) image.

    It is log(the step in colour across a line / the next step outward), less a penalty.
    """
    if len(planes) > 1:
        planes = planes - (1 - _BRIGHTNESS_WEIGHT) * planes.mean(0, keepdims=True)
    planes = materialize(planes)
    return Seams(*_seams_across(planes, 0), *_seams_across(planes, 1))


def best_rectangle(seams: Seams, seed: tuple[Array, ...]) -> tuple[Array, Array]:
    """Find the box around the pixel `seed` whose sides have the most evidence in total.

    The search is exact. With cumulative sums, the total splits into a part for the left side and a
    part for the right. So for each top and bottom, the two can be maximised independently.

    Returns:
        The box, and its total divided by the square root of the seam's length.
    """
    size = seams.left.shape[0], seams.top.shape[1]
    # The candidates for each side, from the seed outward.
    distances = [jnp.arange(max(1, round(_MAX_DISTANCE * side))) for side in size]
    tops, lefts = (jnp.maximum(seed[axis] - distances[axis], 0) for axis in (0, 1))
    bottoms, rights = (jnp.minimum(seed[axis] + 1 + distances[axis], size[axis]) for axis in (0, 1))
    top_sums = jnp.cumulative_sum(seams.top[tops], axis=1, include_initial=True)
    bottom_sums = jnp.cumulative_sum(seams.bottom[bottoms], axis=1, include_initial=True)

    def corner_terms(lines: Array, columns: Array, sign: int) -> tuple[Array, Array]:
        """Return the terms of the total for each (top, column) and for each (bottom, column)."""
        side_sums = jnp.cumulative_sum(lines[:, columns], axis=0, include_initial=True)
        upper = sign * top_sums[:, columns] - side_sums[tops]
        lower = sign * bottom_sums[:, columns] + side_sums[bottoms]
        return materialize((upper, lower))

    sides = corner_terms(seams.left, lefts, -1), corner_terms(seams.right, rights, 1)
    best_left, best_right = ((upper[:, None] + lower[None]).max(2) for upper, lower in sides)
    totals = best_left + best_right  # for each (top, bottom)
    top, bottom = jnp.unravel_index(totals.argmax(), totals.shape)
    left, right = ((upper[top] + lower[bottom]).argmax() for upper, lower in sides)
    box = jnp.stack([tops[top], lefts[left], bottoms[bottom], rights[right]])

    # A side on the image's border has no seam, so it adds nothing to the length.
    is_off_border = jnp.concatenate([box[:2] > 0, box[2:] < jnp.array(size)])
    width_and_height = (box[2:] - box[:2])[::-1]
    length = (jnp.tile(width_and_height, 2) * is_off_border).sum()
    return box, totals[top, bottom] / jnp.sqrt(jnp.maximum(length, 1))
