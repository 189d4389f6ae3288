"""The first sign of a patch: a rectangle of pixels that do not continue their neighbours."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Lenses and JPEG leave colour smoother than brightness, so brightness counts for less.
_BRIGHTNESS = 0.2
# Steps well below this are rounding and noise.
_SMALLEST_STEP = 0.01
# A pixel's evidence is capped, so that a seam must be long; and must outweigh a toll.
_CAP, _TOLL = 2.0, 0.6
# How far a side may lie from the seed, as a share of the image.
_REACH = 0.4


class Seams(NamedTuple):
    """For each line between pixels, the evidence that a patch's side lies along it.

    `top` and `bottom` are (H + 1, W), `left` and `right` (H, W + 1). The image's border has 0.
    """

    top: Array
    bottom: Array
    left: Array
    right: Array


def _steps_over_outer_steps(planes: Array, axis: int) -> tuple[Array, Array]:
    squares = jnp.square(jnp.diff(planes, axis=1 + axis)).sum(0)
    step = lax.optimization_barrier(jnp.log(jnp.sqrt(squares + 1e-12) + _SMALLEST_STEP))
    one = [(1, 1) if a == axis else (0, 0) for a in (0, 1)]
    padded, count = jnp.pad(step, one, "reflect"), step.shape[axis]
    before, after = (
        jnp.pad(
            (step - lax.slice_in_dim(padded, k, k + count, axis=axis)).clip(-_CAP, _CAP) - _TOLL,
            one,
        )
        for k in (0, 2)
    )
    return before, after


def measure_seams(planes: Array) -> Seams:
    """Of (C, H, W): the log of each step in colour over the next step outward, less the toll.

    A photograph's edges are spread over pixels, and a pasted one is not.
    """
    if len(planes) > 1:
        planes = planes - (1 - _BRIGHTNESS) * planes.mean(0, keepdims=True)
    planes = lax.optimization_barrier(planes)
    return Seams(*_steps_over_outer_steps(planes, 0), *_steps_over_outer_steps(planes, 1))


def best_rectangle(seams: Seams, seed: tuple[Array, ...]) -> tuple[Array, Array]:
    """The box around `seed` with the most evidence on its sides, and that sum over √length.

    The search is exact. Once top and bottom are fixed, left and right are independent.
    """
    size = seams.left.shape[0], seams.top.shape[1]
    offsets = [jnp.arange(max(1, round(_REACH * side))) for side in size]
    tops, lefts = (jnp.maximum(seed[a] - offsets[a], 0) for a in (0, 1))
    bottoms, rights = (jnp.minimum(seed[a] + 1 + offsets[a], size[a]) for a in (0, 1))
    top, bottom = (
        jnp.cumulative_sum(lines[rows], axis=1, include_initial=True)
        for lines, rows in ((seams.top, tops), (seams.bottom, bottoms))
    )

    def side(lines: Array, columns: Array, sign: int) -> tuple[Array, Array]:
        """The parts of the sum that depend on (top, this side) and on (bottom, this side)."""
        down = jnp.cumulative_sum(lines[:, columns], axis=0, include_initial=True)
        parts = sign * top[:, columns] - down[tops], sign * bottom[:, columns] + down[bottoms]
        return lax.optimization_barrier(parts)

    sides = side(seams.left, lefts, -1), side(seams.right, rights, 1)
    left_best, right_best = ((upper[:, None] + lower[None]).max(2) for upper, lower in sides)
    totals = left_best + right_best
    i, j = jnp.unravel_index(totals.argmax(), totals.shape)
    k, m = ((upper[i] + lower[j]).argmax() for upper, lower in sides)
    box = jnp.stack([tops[i], lefts[k], bottoms[j], rights[m]])
    is_inner = jnp.concatenate([box[:2] > 0, box[2:] < jnp.array(size)])
    length = (jnp.tile((box[2:] - box[:2])[::-1], 2) * is_inner).sum()
    return box, totals[i, j] / jnp.sqrt(jnp.maximum(length, 1))
