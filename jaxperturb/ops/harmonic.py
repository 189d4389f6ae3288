"""Filling holes so that each pixel is the weighted mean of its eight neighbours.

The linear system is solved by conjugate gradients, with a multigrid cycle as the preconditioner.
Arrays are (C, H, W), and `hole` is (1, H, W).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.cpu.fusion import materialize

# The solver stops once no pixel's estimated error is larger, which is a twentieth of a grey level.
_TOLERANCE = 2e-4
_MOST_ROUNDS = 200
_RELAXATION = 0.9


def _neighbours(planes: Array) -> Array:
    """Sum the sides with a weight of 1/6, and the corners with 1/12."""
    padded = materialize(jnp.pad(planes, ((0, 0), (1, 1), (1, 1))))
    above, level, below = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
    sides = above[..., 1:-1] + below[..., 1:-1] + level[..., :-2] + level[..., 2:]
    corners = above[..., :-2] + above[..., 2:] + below[..., :-2] + below[..., 2:]
    return sides / 6 + corners / 12


def _in_blocks(planes: Array, fill: float | bool) -> list[Array]:
    """The four pixels of every 2×2 block, as four arrays of half the size."""
    _, height, width = planes.shape
    padded = jnp.pad(planes, ((0, 0), (0, height % 2), (0, width % 2)), constant_values=fill)
    return [padded[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]


class _Level:
    """The system at one resolution. A coarser pixel is a hole only if all its four are."""

    def __init__(self, hole: Array) -> None:
        self.hole = hole
        self.weights = _neighbours(jnp.ones(hole.shape, jnp.float32))
        self.coarser = None
        if min(hole.shape[1:]) > 4:
            self.coarser = _Level(jnp.stack(_in_blocks(hole, True)).all(0))

    def times(self, x: Array) -> Array:
        return materialize(jnp.where(self.hole, self.weights * x - _neighbours(x), 0))

    def _relaxed(self, residual: Array) -> Array:
        return jnp.where(self.hole, _RELAXATION * residual / self.weights, 0)

    def roughly_solve(self, right_side: Array) -> Array:
        x = self._relaxed(right_side)
        if self.coarser:
            first, *others = _in_blocks(right_side - self.times(x), 0)
            coarse = self.coarser.roughly_solve(materialize(sum(others, first)))
            enlarged = coarse.repeat(2, 1).repeat(2, 2)[:, : x.shape[1], : x.shape[2]]
            x = materialize(x + jnp.where(self.hole, enlarged, 0))
        return materialize(x + self._relaxed(right_side - self.times(x)))


def harmonic_fill(image: Array, hole: Array) -> Array:
    """Fill the (H, W) holes of one (H, W, C) image. The pixels in them are never read."""
    system, planes = _Level(hole[None]), jnp.moveaxis(image, 2, 0)
    known = jnp.where(system.hole, 0, planes)

    def dot(first: Array, second: Array) -> Array:
        return materialize(first * second).sum()

    def improve(carry: tuple) -> tuple:
        number, x, residual, direction, size, _ = carry
        change = system.times(direction)
        step = size / dot(direction, change)
        residual -= step * change
        error = system.roughly_solve(residual)
        new_size = dot(residual, error)
        new_direction = error + new_size / size * direction
        return number + 1, x + step * direction, residual, new_direction, new_size, abs(error).max()

    def is_rough(carry: tuple) -> Array:
        number, *_, largest_error = carry
        return (number < _MOST_ROUNDS) & (largest_error > _TOLERANCE)

    residual = jnp.where(system.hole, _neighbours(known), 0)
    error = system.roughly_solve(residual)
    start = 0, known, residual, error, dot(residual, error), abs(error).max()
    return jnp.moveaxis(lax.while_loop(is_rough, improve, start)[1], 0, 2)
