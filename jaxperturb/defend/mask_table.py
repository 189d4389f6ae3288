"""PatchCleanser's table of an image's classes under every two masks, filled only as needed.

The table says which entry to compute next, and what the entries so far decide. It works on NumPy
and on JAX arrays, so the host's loop and the jitted defence follow the same rules.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxperturb.model.heads import EITHER, Head
from jaxperturb.types import AnyArray

UNKNOWN = -1
# The order of an entry that is known, or that can decide nothing.
NOT_NEEDED = np.inf
# Confidence is capped, so that an infinite logit does not look like `NOT_NEEDED`.
_MAX_CONFIDENCE = 1e6


def answers(head: Head, logits: AnyArray) -> AnyArray:
    """Return the (..., L) classes. L is 1, or for a multi-label head the number of labels."""
    return head.predict(logits).reshape(*logits.shape[:-1], -1)


class MaskTable(NamedTuple):
    """What is known of N images under K masks.

    Each label of a multi-label head is a classifier of its own, as in PatchDEMUX (Jacob, Xiang and
    Mittal, CVPR 2025). So there are L tables for an image.

    Attributes:
        classes: (N, L, K, K) symmetric, and `UNKNOWN` where not computed. The diagonal has the
            classes under one mask.
        confidence: (N, L, K) the margin in logits by which each class on the diagonal leads.
    """

    classes: AnyArray
    confidence: AnyArray

    @classmethod
    def from_diagonal(cls, head: Head, logits: AnyArray) -> Self:
        """Start from the (N, K, outputs) logits under each mask alone."""
        xp = logits.__array_namespace__()
        if head.task == "multilabel":
            confidence = abs(logits)
        else:
            confidence = xp.diff(xp.sort(logits)[..., -2:])
        diagonal = answers(head, logits).mT
        is_diagonal = xp.eye(logits.shape[1], dtype=bool)[None, None]
        classes = xp.where(is_diagonal, diagonal[..., None], UNKNOWN)
        return cls(classes, xp.minimum(confidence, _MAX_CONFIDENCE).mT)

    @property
    def diagonal(self) -> AnyArray:
        return self.classes.diagonal(axis1=2, axis2=3)

    def majority(self) -> AnyArray:
        """Return the (N, L, 1) commonest class on the diagonal. In a tie it is the first mask's."""
        xp, diagonal = self.classes.__array_namespace__(), self.diagonal
        votes = (diagonal[..., None] == diagonal[..., None, :]).sum(3)
        return xp.take_along_axis(diagonal, votes.argmax(2)[..., None], 2)

    def _dissenters(self) -> tuple[AnyArray, AnyArray]:
        """Of the masks outside the majority, say whose row is unanimous, and whose may still be."""
        dissents = self.diagonal != self.majority()
        agrees = self.classes == self.diagonal[..., None]
        may_agree = agrees | (self.classes == UNKNOWN)
        return dissents & agrees.all(3), dissents & may_agree.all(3)

    def deciding_masks(self) -> AnyArray:
        """Return (N, L) masks under which the model gives the defence's answer.

        That is the class of a dissenter with a unanimous row, or else the majority's. Of the masks
        that give it, the least confident is taken, since an attack needs its gradient most.
        """
        xp = self.classes.__array_namespace__()
        unanimous, _ = self._dissenters()
        of_dissenter = xp.take_along_axis(self.diagonal, unanimous.argmax(2)[..., None], 2)
        answer = xp.where(unanimous.any(2, keepdims=True), of_dissenter, self.majority())
        return xp.where(self.diagonal == answer, self.confidence, np.inf).argmin(2)

    def prediction_order(self) -> AnyArray:
        """Rank the (N, K, K) entries that the defence's answer still needs. The lowest comes first.

        One entry of another class rules a dissenter out, and a confident mask of another class is
        the likeliest to give one. So every dissenter meets such a mask first. Then the rows are
        filled one by one: unanimous rows share an entry, so the first to be found decides.
        """
        xp, mask_count = self.classes.__array_namespace__(), self.classes.shape[2]
        unanimous, possible = self._dissenters()
        is_open = possible & ~unanimous.any(2, keepdims=True)
        is_unknown = self.classes == UNKNOWN
        rank = (-self.confidence).argsort(2).argsort(2)
        is_ally = self.diagonal[..., None] == self.diagonal[..., None, :]
        within_row = mask_count * is_ally + rank[..., None, :]
        is_tested = is_unknown.sum(3) < mask_count - 1
        of_row = xp.where(is_tested, 2 * mask_count * (1 + rank), 0)
        order = (of_row[..., None] + within_row).astype(np.float32)
        return xp.where(is_open[..., None] & is_unknown, order, NOT_NEEDED).min(1)

    def wrong_entries(self, labels: AnyArray) -> AnyArray:
        """Say which of the (N, K, K) entries are known to differ from the (N, L) labels."""
        labels = labels[..., None, None]
        return ((self.classes != labels) & (self.classes != UNKNOWN) & (labels != EITHER)).any(1)

    def certificate_order(self, labels: AnyArray) -> AnyArray:
        """Rank the entries that a certificate still needs, with the least confident masks first."""
        xp = self.classes.__array_namespace__()
        confidence = xp.where(labels[..., None] == EITHER, _MAX_CONFIDENCE, self.confidence)
        order = (confidence[..., None] + confidence[..., None, :]).min(1)
        is_open = ~self.wrong_entries(labels).any((1, 2), keepdims=True)
        return xp.where(is_open & (self.classes[:, 0] == UNKNOWN), order, NOT_NEEDED)

    def deciding_logits(self, logits: AnyArray) -> AnyArray:
        """From the diagonal's (N, K, outputs) logits, take the defence's (N, outputs)."""
        xp = logits.__array_namespace__()
        masks = xp.broadcast_to(self.deciding_masks(), (len(logits), logits.shape[2]))
        return xp.take_along_axis(logits, masks[:, None], 1)[:, 0]
