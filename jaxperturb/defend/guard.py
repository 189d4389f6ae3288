"""The defence as pure functions of a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.checks import check_number, is_traced
from jaxperturb.defend import locate, published
from jaxperturb.defend.boxes import Candidate, inside
from jaxperturb.defend.inpainter import inpaint
from jaxperturb.engine.presets import Presets, resolve
from jaxperturb.explain.grad_cam import PREDICTED, cam_layer, class_evidence
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree, static

# The published code has no test of whether a patch is there.
PRESETS: Presets = {
    "default": {"threshold": 1.0, "confirm": True},
    "published": {"threshold": 0.0, "confirm": False},
}
_LOCATORS: dict[str, Callable[[Array, Array], Candidate]] = {
    "default": locate.locate,
    "published": published.locate,
}


class Inspection(NamedTuple):
    """A batch's candidates. `filled` has each box filled smoothly, and is there if confirmed."""

    candidate: Candidate
    found: Array
    evidence: Array
    logits: Array
    filled: Array | None
    filled_logits: Array | None


@pytree
class Guard:
    threshold: Any
    preset: str = static(default="default")
    confirm: bool = static(default=True)
    layer: str = static(default="")

    @classmethod
    def checked(
        cls,
        model: Classifier,
        image_shape: Sequence[int],
        preset: str | None,
        layer: str | None,
        **given: Any,
    ) -> "Guard":
        settings = resolve(PRESETS, preset, **given)
        if min(image_shape[:2]) < 4:
            raise ValueError(f"Images of {tuple(image_shape)} are too small to look for a patch.")
        if not is_traced(threshold := settings["threshold"]):
            threshold = jnp.float32(check_number("threshold", threshold))
        name = cam_layer(model, layer, image_shape)
        return cls(threshold, preset or "default", bool(settings["confirm"]), name)

    def candidates(self, images: Array, evidence: Array) -> Candidate:
        """A box is a choice among whole pixels, so it has no gradient."""
        return jax.vmap(_LOCATORS[self.preset])(*lax.stop_gradient((images, evidence)))

    def inspect(
        self, model: Classifier, images: Array, keys: Array | None, classes: Any = PREDICTED
    ) -> Inspection:
        evidence, _, logits = class_evidence(model, self.layer, images, keys, classes)
        candidate, filled, filled_logits = self.candidates(images, evidence), None, None
        counts = candidate.box[:, 2] > candidate.box[:, 0]
        if self.confirm:
            filled = inpaint(None, images, inside(candidate.box, images.shape[1:3]))
            filled_logits = model.apply(filled, keys)
            head = model.head(images.shape[1:])
            counts &= ~head.agrees(filled_logits, head.predict(logits))
        candidate = candidate._replace(score=jnp.where(counts, candidate.score.clip(0), 0))
        found = counts & (candidate.score >= self.threshold)
        return Inspection(candidate, found, evidence, logits, filled, filled_logits)


def restore(
    model: Classifier,
    network: Classifier | None,
    images: Array,
    seen: Inspection,
    keys: Array | None,
) -> tuple[Array, Array]:
    """The images with what was found painted out, and their logits."""
    filled, logits = seen.filled, seen.filled_logits
    if network is not None or filled is None or logits is None:
        filled = inpaint(network, images, inside(seen.candidate.box, images.shape[1:3]))
        logits = model.apply(filled, keys)
    choose = jax.vmap(jnp.where)
    return choose(seen.found, filled, images), choose(seen.found, logits, seen.logits)
