"""The norms that bound an attack. Each gives a random start, a step direction and a projection."""

from math import prod
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.model.heads import Arr
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.levels import is_among_largest, least_level
from jaxperturb.ops.noise import normal, uniform

NormName: TypeAlias = Literal["linf", "l2", "l1"]
# L0 counts the values that differ. Only attacks for the least distance take it.
AnyNormName: TypeAlias = Literal["linf", "l2", "l1", "l0"]
# A step in L1 moves this fraction of the values.
_L1_STEP_FRACTION = 0.05
# The steps from black to white in an 8-bit image.
LEVELS = 255
# 8/255 in float32, times 255, may fall just short of 8.
_SLACK = 1e-4


class Norm:
    """A ball around one (H, W, C) image."""

    def sizes(self, deltas: Arr) -> Arr:
        """The norm of each row of a NumPy or JAX array."""
        raise NotImplementedError

    def size(self, delta: Array) -> Array:
        """The norm of one array. It is flattened first, as XLA is slow to reduce an axis of 3."""
        return self.sizes(materialize(delta.ravel())[None])[0]

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        """A random point of the unit ball."""
        raise NotImplementedError

    def direction(self, gradient: Array) -> Array:
        """The unit step that follows `gradient` furthest, whatever its scale. 0 stays 0."""
        raise NotImplementedError

    def step_from(self, x: Array, gradient: Array) -> Array:
        """The unit step to take from the point `x`."""
        return self.direction(gradient)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        """The nearest point within `eps` of `image`."""
        raise NotImplementedError

    def round_levels(self, levels: Array, eps: Array) -> Array:
        """Whole numbers near `levels`, whose norm is at most `eps` levels.

        Rounding toward 0 always fits. This bisects for the most rounding up that still does.
        """

        def rounded(round_up: Array) -> Array:
            return jnp.sign(levels) * jnp.floor(jnp.abs(levels) + round_up)

        def refine(index: Array, round_up: Array) -> Array:
            trial = round_up + 0.5 ** (index + 1)
            return jnp.where(self.size(rounded(trial)) <= eps, trial, round_up)

        return rounded(lax.fori_loop(0, 10, refine, jnp.float32(0)))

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

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        # Dropping two coordinates of a uniform point on a sphere gives a uniform point in the ball.
        count = prod(shape)
        return self.direction(normal(key, (count + 2,)))[:count].reshape(shape)

    def direction(self, gradient: Array) -> Array:
        # Scaled first, or the squares of a tiny gradient would underflow.
        largest = jnp.abs(materialize(gradient.ravel())).max()
        scaled = gradient / jnp.where(largest > 0, largest, 1)
        return scaled / jnp.where(largest > 0, self.size(scaled), 1)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        size = self.size(x - image)
        return jnp.where(size > eps, image + (x - image) * (eps / size), x)


class L1(Norm):
    def sizes(self, deltas: Arr) -> Arr:
        return deltas.__array_namespace__().abs(deltas.reshape(len(deltas), -1)).sum(1)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        # Dropping one of Laplace draws that are scaled to sum to 1 gives a uniform point.
        centred = 2 * uniform(key, (prod(shape) + 1,)) - 1
        laplace = jnp.sign(centred) * -jnp.log1p(-jnp.minimum(jnp.abs(centred), 1 - 1e-7))
        return (laplace / self.size(laplace))[1:].reshape(shape)

    def direction(self, gradient: Array, count: ArrayLike | None = None) -> Array:
        """Equal moves of the `count` steepest values. All on one value would soon leave [0, 1]."""
        if count is None:
            count = max(1, round(_L1_STEP_FRACTION * gradient.size))
        signs = jnp.where(is_among_largest(jnp.abs(gradient), count), jnp.sign(gradient), 0)
        return signs / jnp.maximum(self.size(signs), 1)

    def step_from(self, x: Array, gradient: Array) -> Array:
        return self.direction(without_blocked(x, gradient))

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        """The nearest point that is in [0, 1] too (Croce and Hein, ICML 2021)."""
        centre, delta = materialize((image.ravel(), (x - image).ravel()))

        def shrunk_by(level: Array) -> Array:
            return jnp.clip(centre + (delta - jnp.clip(delta, -level, level)), 0, 1)

        level = least_level(lambda level: self.size(shrunk_by(level) - centre) <= eps)
        return shrunk_by(level).reshape(x.shape)


class L0(Norm):
    def sizes(self, deltas: Arr) -> Arr:
        return (deltas.reshape(len(deltas), -1) != 0).sum(1).astype(np.float32)

    def shrink(self, x: Array, image: Array, eps: Array) -> Array:
        """Keep the changes that bring the point nearest to `x`, once they are clipped to [0, 1]."""
        wanted, possible = x - image, jnp.clip(x, 0, 1) - image
        return jnp.where(is_among_largest(possible * (2 * wanted - possible), eps), x, image)


def without_blocked(x: Array, gradient: Array) -> Array:
    """Zero the gradient where following it would leave [0, 1]."""
    return jnp.where(jnp.where(gradient > 0, x < 1, x > 0), gradient, 0)


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}
