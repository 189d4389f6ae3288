"""Double masking as a defence: PatchCleanser (Xiang, Mahloujifar and Mittal, 2022)."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.defend.mask_set import check_maskable, mask_set, masked_logits, patch_bound
from jaxperturb.defend.mask_table import NOT_NEEDED, MaskTable, answers
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.defender import Defender
from jaxperturb.model.frozen import Workload
from jaxperturb.ops.backend import full_float32
from jaxperturb.ops.nonsmooth import straight_through
from jaxperturb.ops.windows import Pair
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.devices import Capacity


def _decide(model: Classifier, images: Array, masks: Array) -> tuple[MaskTable, Array]:
    """Fill the table until every image has its answer. Also return the diagonal's logits."""
    head, rows = model.head(images.shape[1:]), jnp.arange(len(images))

    def under_one_mask(mask: Array) -> Array:
        return masked_logits(model, images, jnp.broadcast_to(mask, (len(images), *mask.shape)))

    def is_undecided(table: MaskTable) -> Array:
        return jnp.any(table.prediction_order() < NOT_NEEDED)

    def add_entry(table: MaskTable) -> MaskTable:
        # An image that is decided gets its first entry again, which it keeps as it was.
        entries = table.prediction_order().reshape(len(images), -1).argmin(1)
        first, second = jnp.divmod(entries, len(masks))
        logits = masked_logits(model, images, jnp.concatenate([masks[first], masks[second]], 1))
        classes = jnp.asarray(table.classes)
        found = jnp.where(entries[:, None] > 0, answers(head, logits), classes[:, :, 0, 0])
        classes = classes.at[rows, :, first, second].set(found)
        return table._replace(classes=classes.at[rows, :, second, first].set(found))

    logits = lax.map(under_one_mask, masks).swapaxes(0, 1)
    return lax.while_loop(is_undecided, add_entry, MaskTable.from_diagonal(head, logits)), logits


@pytree
class DoubleMasking(Defender):
    """Classify under masks, so that no patch can change an answer that `certify_patch` certifies.

    The image is classified under each mask of a set, one of which hides any patch. A mask that
    disagrees with the majority wins only if its class holds under every second mask too. The
    logits, and the gradient, are the model's under one mask that gives the answer.

    Attributes:
        size: The largest patch, as its side or (height, width). By default 32 pixels for every
            224 of the image.
        masks: The number of masks along each side. More are smaller, and cost more passes.
        patches: How many patches an image may have.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(16, 16, 3))
        >>> images = np.full((1, 16, 16, 3), [0.02, 0, 0], np.float32)  # of class 0, red
        >>> images[0, 5:9, 6:10] = [0, 0, 1]
        >>> defended = jp.DoubleMasking(size=4)(model)
        >>> model(images).argmax(1).tolist(), defended(images).argmax(1).tolist()
        ([2], [0])
    """

    size: int | Pair | None = static(default=None)
    masks: int = static(default=6)
    patches: int = static(default=1)

    def __call__(self, model: Classifier) -> Classifier:
        defended = super().__call__(model)
        check_maskable(model, model.input_shape)
        if model.input_shape:
            self._mask_set(model.input_shape)
        return defended

    def _mask_set(self, image_shape: Sequence[int]) -> np.ndarray:
        return mask_set(image_shape, patch_bound(self.size, image_shape), self.masks, self.patches)

    def apply(self, model: Classifier, images: Array, key: Array | None) -> Array:
        check_maskable(model, images.shape[1:])
        masks = jnp.asarray(self._mask_set(images.shape[1:]))
        with full_float32():
            table, diagonal_logits = _decide(*lax.stop_gradient((model, images)), masks)
        logits = jnp.asarray(table.deciding_logits(diagonal_logits))
        # Of several labels, each with its own mask, the least certain one gives the gradient.
        deciding = jnp.broadcast_to(table.deciding_masks(), logits.shape)
        chosen = jnp.take_along_axis(deciding, abs(logits).argmin(1)[:, None], 1)[:, 0]
        differentiable = jnp.nan_to_num(masked_logits(model, images, masks[chosen]))
        return straight_through(differentiable, logits)

    def freeze(self, model: Classifier, workload: Workload) -> tuple[DoubleMasking, Classifier]:
        """Even one image takes many passes, so the model always gets its fastest kernels."""
        return self, model.frozen(**workload._replace(long_job=True)._asdict())

    def capacity(self, model: Classifier, image_shape: Sequence[int], copies: int) -> Capacity:
        bare, passes = model.capacity(image_shape, copies), len(self._mask_set(image_shape))
        return bare._replace(images_per_second=bare.images_per_second / passes)
