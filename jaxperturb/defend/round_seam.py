"""The seam cue for a round patch: a circle along which the colour jumps."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.boxes import peak
from jaxperturb.defend.seams import Seams
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.windows import total

# These are fractions of the image's shorter side: the diameters that are tried, and how far the
# centre may lie from the seed pixel.
_DIAMETERS = 1 / 7, 1 / 2
_MAX_OFFSET = 1 / 6
# Each of a circle's top, bottom, left and right is sampled at this many points at most: few to
# find the best place for each diameter, and many to score those places.
_COARSE_POINTS, _FINE_POINTS = 6, 32


@cache
def _outlines(side: int, most_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the diameters, and (diameters, points, 3) indices into the stacked `Seams`.

    An index is a side, a row and a column, counted from the circle's centre.
    """
    least, most = (round(fraction * side) for fraction in _DIAMETERS)
    diameters, outlines = np.arange(least, most + 1), []
    for diameter in diameters:
        # Along each quarter, the outline runs nearer to that side's direction than across it.
        spread = np.linspace(-1, 1, min(most_points, least * 3 // 4)) * diameter / 8**0.5
        along = np.floor(diameter / 2 + spread)
        half_chord = np.sqrt((diameter / 2) ** 2 - (along + 0.5 - diameter / 2) ** 2)
        near = np.ceil(diameter / 2 - half_chord - 0.5)
        far = diameter - near
        places = [(near, along), (far, along), (along, near), (along, far)]
        points = [
            np.stack([np.full_like(along, index), rows - diameter // 2, columns - diameter // 2], 1)
            for index, (rows, columns) in enumerate(places)
        ]
        outlines.append(np.concatenate(points))
    return diameters.astype(np.int32), np.array(outlines, np.int32)


def best_circle(seams: Seams, seed: tuple[Array, ...]) -> tuple[Array, Array]:
    """Find the circle near the pixel `seed` whose outline has the most evidence.

    Returns:
        Its box, and its mean evidence times the square root of its length, as for a rectangle.
    """
    size = seams.left.shape[0], seams.top.shape[1]
    diameters, coarse = _outlines(min(size), _COARSE_POINTS)
    _, fine = _outlines(min(size), _FINE_POINTS)
    reach = max(2, round(_MAX_OFFSET * min(size)))
    window, radius = 2 * reach + 1, int(diameters[-1]) // 2 + 1
    margin = reach + radius

    def around_seed(lines: Array) -> Array:
        return lax.dynamic_slice(jnp.pad(lines, margin + 1)[1:, 1:], seed, (2 * margin + 1,) * 2)

    near = materialize(jnp.stack([around_seed(lines) for lines in seams]))
    to_window = np.array([[[0, radius, radius]]], np.int32)

    def best_place(starts: Array) -> Array:
        shifted = [lax.dynamic_slice(near, tuple(start), (1, window, window)) for start in starts]
        return jnp.stack(peak(materialize(total(shifted)[0])))

    def mean_evidence(points: Array, place: Array) -> Array:
        return near[points[:, 0], points[:, 1] + place[0], points[:, 2] + place[1]].mean()

    places = lax.map(best_place, coarse + to_window)
    scores = jax.vmap(mean_evidence)(fine + to_window, places)
    scores *= np.sqrt(np.pi * diameters, dtype=np.float32)
    best = scores.argmax()
    diameter = jnp.asarray(diameters)[best]
    corner = jnp.stack(seed) + places[best] - reach - diameter // 2
    box = jnp.concatenate([corner, corner + diameter])
    return box.clip(0, np.tile(size, 2)).astype(jnp.int32), scores.max()
