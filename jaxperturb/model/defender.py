"""The public interface of defences: a defence makes a new Classifier from a Classifier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from jax import Array

from jaxperturb.model.frozen import Workload
from jaxperturb.model.inputs import check_model
from jaxperturb.runtime.devices import Capacity

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier


class Defender:
    """The base of defences. Calling one on a Classifier gives the defended Classifier.

    A subclass is a `pytree` of its settings and weights, and defines `apply`. The defended model
    keeps the class names, the head and the fast kernels of the model inside. Attacks
    differentiate through the defence, so give a step with no useful gradient one (BPDA).

    Attributes:
        is_random: Whether `apply` draws noise. Attacks then average their gradients (EOT).
        takes_image_keys: Whether `apply` takes a key for each image too. If not, a random defence
            gets one image at a time under `vmap`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxperturb as jp
        >>> @jp.pytree
        ... class FewLevels(jp.Defender):
        ...     levels: float = 4.0
        ...
        ...     def apply(self, model, images, key):
        ...         change = jnp.round(images * self.levels) / self.levels - images
        ...         return model.apply(images + jax.lax.stop_gradient(change), key)
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> FewLevels()(model)(jnp.full((1, 8, 8, 3), 0.3)).tolist()
        [[2.0, 2.0, 2.0]]
    """

    is_random: ClassVar[bool] = False
    takes_image_keys: ClassVar[bool] = False

    def __call__(self, model: Classifier) -> Classifier:
        """Return the Classifier that is `model` behind this defence."""
        check_model(model)
        return model.behind(self)

    def apply(self, model: Classifier, images: Array, key: Array | None) -> Array:
        """Return the defended (N, classes) logits of (N, H, W, C) pixels. It must be pure.

        `key` is None unless the defence or the model is random. Pass it on to `model.apply`.
        """
        raise NotImplementedError

    def freeze(self, model: Classifier, workload: Workload) -> tuple[Self, Classifier]:
        """Return the defence and the model in their frozen forms."""
        return self, model.frozen(**workload._asdict())

    def capacity(self, model: Classifier, image_shape: Sequence[int], copies: int) -> Capacity:
        """Say how many images fit at once. Override this if the defence costs much itself."""
        return model.capacity(image_shape, copies)


class PatchDefender(Defender):
    """A defence that tells `train_patch` what gives a patch away, so that the attack can adapt."""

    def observe(
        self, model: Classifier, images: Array, targets: Array, covers: Array, key: Array | None
    ) -> tuple[Array, Array, Array]:
        """Return the logits with the defence, those without it, and how much each patch shows.

        `targets` are the patches' (N,) classes, and `covers` the (N, H, W) pixels under them.
        """
        raise NotImplementedError


class Defended(NamedTuple):
    """The weights of a defended Classifier."""

    defender: Defender
    model: Classifier


def defended_outputs(weights: Defended, images: Array, key: Array | None = None) -> Array:
    """The function of a defended Classifier."""
    logits = weights.defender.apply(weights.model, images, key)
    return weights.model.head(images.shape[1:]).outputs(logits)
