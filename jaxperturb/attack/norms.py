"""The norms that bound an attack. Each gives a random start, a step direction and a projection."""

from math import prod
from typing import Literal, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.model.heads import Arr
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.noise import normal, uniform

NormName: TypeAlias = Literal["linf", "l2"]
# The steps from black to white in an 8-bit image.
LEVELS = 255
# 8/255 in float32, times 255, may fall just short of 8.
_SLACK = 1e-4


class Norm:
    """A ball around one (H, W, C) image."""

    def sizes(self, deltas: Arr) -> Arr:
        """The norm of each row of a NumPy or JAX array."""
        raise NotImplementedError

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        """A uniform point of the unit ball."""
        raise NotImplementedError

    def direction(self, gradient: Array) -> Array:
        """The unit step that follows `gradient` furthest, whatever its scale. 0 stays 0."""
        raise NotImplementedError

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        """The nearest point within `eps` of `image`."""
        raise NotImplementedError

    def round_levels(self, levels: Array, eps: Array) -> Array:
        """Whole numbers near `levels`, whose norm is at most `eps` levels."""
        raise NotImplementedError

    def project(self, x: Array, image: Array, eps: Array) -> Array:
        """Project onto the ball, and then onto [0, 1]. The second step does not leave the ball."""
        return jnp.where(eps > 0, jnp.clip(self.shrink(x, image, eps), 0, 1), image)

    def quantize(self, x: Array, image: Array, eps: Array) -> Array:
        """An 8-bit image in the ball near `x`, for an 8-bit `image`. Gradients pass unchanged."""
        fixed = lax.stop_gradient(x)
        change = self.round_levels((fixed - image) * LEVELS, eps * LEVELS + _SLACK)
        return jnp.clip(jnp.round(image * LEVELS) + change, 0, LEVELS) / LEVELS + (x - fixed)


class Linf(Norm):
    def sizes(self, deltas: Arr) -> Arr:
        return deltas.__array_namespace__().abs(deltas.reshape(len(deltas), -1)).max(1)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return 2 * uniform(key, shape) - 1

    def direction(self, gradient: Array) -> Array:
        return jnp.sign(gradient)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        return jnp.clip(x, image - eps, image + eps)

    def round_levels(self, levels: Array, eps: Array) -> Array:
        return jnp.clip(jnp.round(levels), -jnp.floor(eps), jnp.floor(eps))


class L2(Norm):
    def sizes(self, deltas: Arr) -> Arr:
        return (deltas.reshape(len(deltas), -1) ** 2).sum(1) ** 0.5

    def _size(self, delta: Array) -> Array:
        return self.sizes(materialize(delta.ravel())[None])[0]

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        # Dropping two coordinates of a uniform point on a sphere gives a uniform point in the ball.
        count = prod(shape)
        return self.direction(normal(key, (count + 2,)))[:count].reshape(shape)

    def direction(self, gradient: Array) -> Array:
        # Scaled first, or the squares of a tiny gradient would underflow.
        largest = jnp.abs(materialize(gradient.ravel())).max()
        scaled = gradient / jnp.where(largest > 0, largest, 1)
        return scaled / jnp.where(largest > 0, self._size(scaled), 1)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        size = self._size(x - image)
        return jnp.where(size > eps, image + (x - image) * (eps / size), x)

    def round_levels(self, levels: Array, eps: Array) -> Array:
        """Rounding toward 0 always fits. Bisect for the most rounding up that still does."""

        def rounded(round_up: Array) -> Array:
            return jnp.sign(levels) * jnp.floor(jnp.abs(levels) + round_up)

        def refine(index: Array, round_up: Array) -> Array:
            trial = round_up + 0.5 ** (index + 1)
            return jnp.where(self._size(rounded(trial)) <= eps, trial, round_up)

        return rounded(lax.fori_loop(0, 10, refine, jnp.float32(0)))


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2()}
