"""Patch removal as pure functions of a batch, and as a `Defender`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.defend import locate, published
from jaxperturb.defend.boxes import Candidate, box_masks
from jaxperturb.defend.inpainter import inpaint
from jaxperturb.explain.grad_cam import PREDICTED, cam_layer, class_evidence
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.defender import PatchDefender
from jaxperturb.model.frozen import Workload
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.devices import Capacity

_LEAST_SIDE = 4
_LOCATORS: dict[str, Callable[[Array, Array], Candidate]] = {
    "default": locate.locate,
    "published": published.locate,
}


class Inspection(NamedTuple):
    """What the guard has seen in a batch.

    Attributes:
        candidate: Each image's likeliest box, and its score.
        found: Whether that box counts as a patch.
        evidence: Grad-CAM's map, before its ReLU.
        logits: On the images as they came.
        filled, filled_logits: The images with their boxes filled smoothly, and the logits on
            those. They are None unless the guard confirms its candidates.
    """

    candidate: Candidate
    found: Array
    evidence: Array
    logits: Array
    filled: Array | None
    filled_logits: Array | None


@pytree
class Guard(PatchDefender):
    """Finds a patch and paints it out. `remove_patch` documents the settings.

    Attributes:
        network: The inpainting network, or None for the smooth fill.
    """

    threshold: ArrayLike
    network: Classifier | None = None
    preset: str = static(default="default")
    confirm: bool = static(default=True)
    layer: str = static(default="")

    @classmethod
    def for_model(
        cls,
        model: Classifier,
        image_shape: Sequence[int],
        preset: str | None,
        layer: str | None,
        threshold: ArrayLike,
        confirm: bool,
    ) -> Guard:
        if min(image_shape[:2]) < _LEAST_SIDE:
            raise ValueError(f"Images of {tuple(image_shape)} are too small to look for a patch.")
        layer = cam_layer(model, layer, image_shape)
        return cls(jnp.float32(threshold), None, preset or "default", bool(confirm), layer)

    def candidates(self, images: Array, evidence: Array) -> Candidate:
        """Find each image's box. It is a choice among whole pixels, so it has no gradient."""
        return jax.vmap(_LOCATORS[self.preset])(*lax.stop_gradient((images, evidence)))

    def inspect(
        self, model: Classifier, images: Array, keys: Array | None, classes: ArrayLike = PREDICTED
    ) -> Inspection:
        """Look for a patch where Grad-CAM's map of these `classes` points."""
        evidence, _, logits = class_evidence(model, self.layer, images, keys, classes)
        candidate = self.candidates(images, evidence)
        is_candidate = candidate.box[:, 2] > candidate.box[:, 0]
        filled = filled_logits = None
        if self.confirm:
            filled = inpaint(None, images, box_masks(candidate.box, images.shape[1:3]))
            filled_logits = model.apply(filled, keys)
            head = model.head(images.shape[1:])
            is_candidate &= ~head.agrees(filled_logits, head.predict(logits))
        candidate = candidate._replace(score=jnp.where(is_candidate, candidate.score.clip(0), 0))
        found = is_candidate & (candidate.score >= self.threshold)
        return Inspection(candidate, found, evidence, logits, filled, filled_logits)

    def restore(
        self, model: Classifier, images: Array, seen: Inspection, keys: Array | None
    ) -> tuple[Array, Array]:
        """Return the images with what was found painted out, and their logits."""
        filled, logits = seen.filled, seen.filled_logits
        if self.network is not None or filled is None or logits is None:
            filled = inpaint(self.network, images, box_masks(seen.candidate.box, images.shape[1:3]))
            logits = model.apply(filled, keys)
        choose = jax.vmap(jnp.where)
        return choose(seen.found, filled, images), choose(seen.found, logits, seen.logits)

    def apply(self, model: Classifier, images: Array, key: Array | None) -> Array:
        _, logits = self.restore(model, images, self.inspect(model, images, key), key)
        return logits

    def observe(
        self, model: Classifier, images: Array, targets: Array, covers: Array, key: Array | None
    ) -> tuple[Array, Array, Array]:
        # Wherever the patch works, its target is the class whose map the defence reads.
        seen = self.inspect(model, images, key, targets)
        _, logits = self.restore(model, images, seen, key)
        return logits, seen.logits, jax.vmap(locate.exposure)(images, seen.evidence, covers)

    def freeze(self, model: Classifier, workload: Workload) -> tuple[Self, Classifier]:
        model = model.frozen(layers=[self.layer], **workload._asdict())
        network = self.network.frozen(**workload._asdict()) if self.network else None
        return replace(self, network=network), model

    def capacity(self, model: Classifier, image_shape: Sequence[int], copies: int) -> Capacity:
        """The model runs up to three times, and an inpainter needs more memory than it does."""
        bare = model.capacity(image_shape, copies)
        batch = bare.batch
        if self.network:
            batch = min(batch, self.network.capacity(image_shape).batch)
        return bare._replace(batch=max(1, batch // 2), images_per_second=bare.images_per_second / 3)
