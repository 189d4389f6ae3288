"""Patch removal as pure functions of a batch, and as a `Defender`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.defend import locate, published
from jaxperturb.defend.boxes import Candidate, box_masks, union_mask
from jaxperturb.defend.inpainter import inpaint
from jaxperturb.explain.grad_cam import PREDICTED, cam_layer, class_evidence
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.defender import PatchDefender
from jaxperturb.model.frozen import Workload
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.devices import Capacity

Tree = TypeVar("Tree")

_LEAST_SIDE = 4
# A candidate that has been filled by more than this fraction is no further patch.
_MAX_FILLED = 0.5
_LOCATORS: dict[str, Callable[[Array, Array, ArrayLike], Candidate]] = {
    "default": locate.locate,
    "published": published.locate,
}


class Inspection(NamedTuple):
    """What the guard has seen in a batch.

    Attributes:
        candidate: Each image's likeliest box, with the score that decides whether it is changed.
        boxes: (N, max_patches, 4) what is to be filled, and zeros after the last.
        evidence: Grad-CAM's map, before its ReLU.
        logits: On the images as they came.
        filled_logits: On the images with their `boxes` filled smoothly. It has no gradient.
    """

    candidate: Candidate
    boxes: Array
    evidence: Array
    logits: Array
    filled_logits: Array

    @property
    def found(self) -> Array:
        return self.boxes[:, 0, 2] > 0


class _Search(NamedTuple):
    """The search for patches after `rounds` candidates, with a row for each image.

    Attributes:
        is_active: Whether every candidate so far has reached the threshold.
        first: The first round's candidate.
        boxes: The candidates that have reached it.
        weakest: The lowest score among the candidates.
        score: `weakest` at the round in which the prediction changed, or -1 until then.
        filled, evidence, logits: The image with `boxes` filled, its Grad-CAM and its logits.
    """

    rounds: Array
    is_active: Array
    first: Candidate
    boxes: Array
    weakest: Array
    score: Array
    filled: Array
    evidence: Array
    logits: Array


def _choose(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Take each image's rows from one pytree or the other."""
    return jax.tree.map(partial(jax.vmap(jnp.where), condition), chosen, otherwise)


@pytree
class Guard(PatchDefender):
    """Finds patches and paints them out. `remove_patch` documents the settings.

    Attributes:
        network: The inpainting network, or None for the smooth fill.
    """

    threshold: ArrayLike
    network: Classifier | None = None
    preset: str = static(default="default")
    confirm: bool = static(default=True)
    layer: str = static(default="")
    max_patches: int = static(default=1)

    @classmethod
    def for_model(
        cls,
        model: Classifier,
        image_shape: Sequence[int],
        preset: str | None,
        layer: str | None,
        threshold: ArrayLike,
        confirm: bool,
        max_patches: int,
    ) -> Guard:
        if min(image_shape[:2]) < _LEAST_SIDE:
            raise ValueError(f"Images of {tuple(image_shape)} are too small to look for a patch.")
        layer = cam_layer(model, layer, image_shape)
        preset = preset or "default"
        return cls(jnp.float32(threshold), None, preset, bool(confirm), layer, int(max_patches))

    def candidates(self, images: Array, evidence: Array, is_first: ArrayLike = True) -> Candidate:
        """Find each image's likeliest box."""
        return jax.vmap(_LOCATORS[self.preset], (0, 0, None))(images, evidence, is_first)

    def _next_round(
        self, model: Classifier, images: Array, keys: Array | None, labels: Array, state: _Search
    ) -> _Search:
        """Find one more candidate in each image, fill it, and classify again."""
        size, is_first = images.shape[1:3], state.rounds == 0
        candidate = self.candidates(state.filled, state.evidence, is_first)
        hole, earlier_holes = box_masks(candidate.box, size), union_mask(state.boxes, size)
        is_new = (hole & earlier_holes).sum((1, 2)) < _MAX_FILLED * hole.sum((1, 2))
        score = jnp.float32(candidate.score.clip(0))
        is_patch = state.is_active & is_new & (score >= self.threshold)
        # The first candidate is always tried, since its score is reported whatever the threshold.
        is_tried = is_patch | (is_first & is_new)

        def fill_and_classify() -> tuple[Array, Array, Array]:
            filled = inpaint(None, images, hole | earlier_holes)
            evidence, _, logits = class_evidence(model, self.layer, filled, keys)
            return filled, evidence, logits

        before = state.filled, state.evidence, state.logits
        after = lax.cond(is_tried.any(), fill_and_classify, lambda: before)
        is_confirmed = ~model.head(images.shape[1:]).agrees(after[2], labels) | (not self.confirm)
        weakest = jnp.minimum(state.weakest, score)
        return _Search(
            state.rounds + 1,
            is_patch,
            jax.tree.map(partial(jnp.where, is_first), candidate, state.first),
            state.boxes.at[:, state.rounds].set(jnp.where(is_patch[:, None], candidate.box, 0)),
            weakest,
            jnp.where(is_tried & is_confirmed & (state.score < 0), weakest, state.score),
            *_choose(is_patch, after, before),
        )

    def _search(
        self, model: Classifier, images: Array, keys: Array | None, evidence: Array, logits: Array
    ) -> _Search:
        """Take candidates until one is under the threshold."""
        count, labels = len(images), model.head(images.shape[1:]).predict(logits)
        no_candidate = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(self.candidates, images, evidence)
        )
        start = _Search(
            rounds=jnp.int32(0),
            is_active=jnp.ones(count, bool),
            first=no_candidate,
            boxes=jnp.zeros((count, self.max_patches, 4), no_candidate.box.dtype),
            weakest=jnp.full(count, jnp.inf, jnp.float32),
            score=jnp.full(count, -1, jnp.float32),
            filled=images,
            evidence=evidence,
            logits=logits,
        )
        return lax.while_loop(
            lambda state: state.is_active.any() & (state.rounds < self.max_patches),
            partial(self._next_round, model, images, keys, labels),
            start,
        )

    def inspect(
        self, model: Classifier, images: Array, keys: Array | None, classes: ArrayLike = PREDICTED
    ) -> Inspection:
        """Look for patches, first where Grad-CAM's map of these `classes` points.

        Two patches for one class each hide the other's effect. So the candidates are confirmed
        together: they count if filling some of them, in order, changes the prediction.
        """
        evidence, _, logits = class_evidence(model, self.layer, images, keys, classes)
        # A box is a choice among whole pixels, so it has no gradient.
        search = Guard._search(*lax.stop_gradient((self, model, images, keys, evidence, logits)))
        found = search.score >= self.threshold
        boxes = jnp.where(found[:, None, None], search.boxes, 0)
        filled_logits = _choose(found, search.logits, lax.stop_gradient(logits))
        candidate = search.first._replace(score=search.score.clip(0))
        return Inspection(candidate, boxes, evidence, logits, filled_logits)

    def restore(self, images: Array, seen: Inspection) -> Array:
        """Return the images with what was found painted out."""
        return inpaint(self.network, images, union_mask(seen.boxes, images.shape[1:3]))

    def apply(self, model: Classifier, images: Array, key: Array | None) -> Array:
        return model.apply(self.restore(images, self.inspect(model, images, key)), key)

    def observe(
        self, model: Classifier, images: Array, targets: Array, covers: Array, key: Array | None
    ) -> tuple[Array, Array, Array]:
        # Wherever the patch works, its target is the class whose map the defence reads.
        seen = self.inspect(model, images, key, targets)
        logits = model.apply(self.restore(images, seen), key)
        return logits, seen.logits, jax.vmap(locate.exposure)(images, seen.evidence, covers)

    def freeze(self, model: Classifier, workload: Workload) -> tuple[Self, Classifier]:
        model = model.frozen(layers=[self.layer], **workload._asdict())
        network = self.network.frozen(**workload._asdict()) if self.network else None
        return replace(self, network=network), model

    def capacity(self, model: Classifier, image_shape: Sequence[int], copies: int) -> Capacity:
        """The model runs three times or more, and an inpainter needs more memory than it does."""
        bare = model.capacity(image_shape, copies)
        batch = bare.batch
        if self.network:
            batch = min(batch, self.network.capacity(image_shape).batch)
        return bare._replace(batch=max(1, batch // 2), images_per_second=bare.images_per_second / 3)
