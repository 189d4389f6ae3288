"""A norm is a start, a direction and a projection, for one image."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.ops.noise import normal, uniform

NormName = Literal["linf", "l2"]
LEVELS = 255
# 8/255 in float32, times 255, may fall just short of 8.
_SLACK = 1e-4


class Norm:
    def sizes(self, deltas: Any) -> Any:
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
        """Onto the ball and then onto [0, 1], which does not leave the ball."""
        return jnp.where(eps > 0, jnp.clip(self.shrink(x, image, eps), 0, 1), image)

    def quantize(self, x: Array, image: Array, eps: Array) -> Array:
        """An 8-bit image in the ball near `x`, for an 8-bit `image`. Gradients pass unchanged."""
        fixed = lax.stop_gradient(x)
        change = self.round_levels((fixed - image) * LEVELS, eps * LEVELS + _SLACK)
        return jnp.clip(jnp.round(image * LEVELS) + change, 0, LEVELS) / LEVELS + (x - fixed)


class Linf(Norm):
    def sizes(self, deltas: Any) -> Any:
        return abs(deltas.reshape(len(deltas), -1)).max(1)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        return 2 * uniform(key, shape) - 1

    def direction(self, gradient: Array) -> Array:
        return jnp.sign(gradient)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        return jnp.clip(x, image - eps, image + eps)

    def round_levels(self, levels: Array, eps: Array) -> Array:
        return jnp.clip(jnp.round(levels), -jnp.floor(eps), jnp.floor(eps))


class L2(Norm):
    def sizes(self, deltas: Any) -> Any:
        return (deltas.reshape(len(deltas), -1) ** 2).sum(1) ** 0.5

    def _size(self, delta: Array) -> Array:
        return self.sizes(lax.optimization_barrier(delta.ravel())[None])[0]

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        # Uniform on a sphere of two more dimensions, without those two, is uniform in the ball.
        count = shape[0] * shape[1] * shape[2]
        return self.direction(normal(key, (count + 2,)))[:count].reshape(shape)

    def direction(self, gradient: Array) -> Array:
        # Scaled first, or the squares of a tiny gradient would underflow.
        largest = jnp.abs(lax.optimization_barrier(gradient.ravel())).max()
        scaled = gradient / jnp.where(largest > 0, largest, 1)
        return scaled / jnp.where(largest > 0, self._size(scaled), 1)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        size = self._size(x - image)
        return jnp.where(size > eps, image + (x - image) * (eps / size), x)

    def round_levels(self, levels: Array, eps: Array) -> Array:
        """Rounding toward 0 always fits. Bisect for the most rounding up that still does."""

        def rounded(lift: Array) -> Array:
            return jnp.sign(levels) * jnp.floor(jnp.abs(levels) + lift)

        def refine(index: Array, lift: Array) -> Array:
            trial = lift + 0.5 ** (index + 1)
            return jnp.where(self._size(rounded(trial)) <= eps, trial, lift)

        return rounded(lax.fori_loop(0, 10, refine, jnp.float32(0)))


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2()}
