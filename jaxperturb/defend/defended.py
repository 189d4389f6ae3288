"""`defended`: the defence and the model as one Classifier, for attacks to adapt to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxperturb.defend.guard import Guard, restore
from jaxperturb.defend.inpainter import Inpainter
from jaxperturb.defend.locate import exposure
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.devices import Capacity


class _Parts(NamedTuple):
    guard: Guard
    model: Classifier
    network: Classifier | None


@dataclass(frozen=True)
class _Defended:
    """The function of a Classifier whose weights are `_Parts`. It is a `Guarded`."""

    def __call__(self, parts: _Parts, images: Array, keys: Array | None = None) -> Array:
        seen = parts.guard.inspect(parts.model, images, keys)
        logits = restore(parts.model, parts.network, images, seen, keys)[1]
        return parts.model.head().outputs(logits)

    def observe(
        self, parts: _Parts, images: Array, targets: Array, covers: Array, keys: Array | None
    ) -> tuple[Array, Array, Array]:
        # Wherever the patch works, its target is the class whose map the defence reads.
        seen = parts.guard.inspect(parts.model, images, keys, targets)
        logits = restore(parts.model, parts.network, images, seen, keys)[1]
        return logits, seen.logits, jax.vmap(exposure)(images, seen.evidence, covers)

    def freeze(self, parts: _Parts, **job: Any) -> _Parts:
        model = parts.model.frozen(layers=[parts.guard.layer], **job)
        return _Parts(parts.guard, model, parts.network and parts.network.frozen(**job))

    def capacity(self, parts: _Parts, image_shape: Sequence[int], copies: int) -> Capacity:
        """The model runs up to three times, and an inpainter needs more memory than it."""
        own = parts.model.capacity(image_shape, copies)
        batch = max(1, own.batch // 2)
        if parts.network:
            batch = min(batch, max(1, parts.network.capacity(image_shape).batch // 2))
        return own._replace(batch=batch, rate=own.rate / 3)


def defended(
    model: Classifier,
    *,
    inpainter: Inpainter | None = None,
    threshold: float | None = None,
    preset: str | None = None,
    confirm: bool | None = None,
    layer: str | None = None,
) -> Classifier:
    """The Classifier whose logits are those of `remove_patch`, with the same arguments.

    Gradients pass through the fill, with the box held fixed. `train_patch` adapts to it.
    """
    if (shape := model.input_shape) is None:
        raise ValueError("Give the Classifier an input_shape.")
    guard = Guard.checked(model, shape, preset, layer, threshold=threshold, confirm=confirm)
    guarded = Classifier(
        _Defended(),
        _Parts(guard, model, inpainter.network(shape) if inpainter else None),
        input_shape=shape,
        class_names=model.class_names,
        preprocessing=model.preprocessing,
        stochastic=model.stochastic,
        **model.head().keywords(),
    )
    return guarded.with_bfloat16() if model.searches_in_bfloat16 else guarded
