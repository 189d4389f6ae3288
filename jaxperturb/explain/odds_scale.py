"""Measuring the target's log-odds relative to the fill, the image that replaces masked pixels.

If the fill alone already has the target class, the empty mask is the best one and shows nothing.
So the log-odds are shifted and stretched until the fill has lost the target.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Empty

# A fill has removed the target if it leaves log-odds below this: a probability of about 5%.
REMOVED = -3.0
# A class's log-odds are stretched by at most this. More would make noise of a faint effect.
_MOST_GAIN = 2.0
# A mask whose values differ by less than this shows nothing, and scaling it would show noise.
_FAINTEST_MASK = 0.01


class OddsScale(NamedTuple):
    """The mask methods see gain·log-odds + offset in place of the log-odds.

    Attributes:
        gain, offset: By default they change nothing.
        has_effect: Whether the image speaks for the target more than the fill does, or the fill
            removes the target. Otherwise no mask can show anything.
    """

    gain: Array | float = 1.0
    offset: Array | float = 0.0
    has_effect: Array | bool = True

    def log_odds(self, logits: Array, task: Task) -> Array:
        return self.gain * task.head.log_odds(logits, task.target) + self.offset

    def why_empty(self, mask: Array) -> Array:
        """The `Empty` code of a final mask."""
        empty = jnp.where(jnp.ptp(mask) < _FAINTEST_MASK, Empty.NO_REGION, Empty.NO)
        return jnp.where(self.has_effect, empty, Empty.FILL_IS_AS_GOOD)


def _keeps_target(task: Task, filled_logits: Array) -> Array:
    """Whether an image that is all fill still has much of the target."""
    return task.head.needs_scale | (task.head.log_odds(filled_logits, task.target) > REMOVED)


def _whole_and_filled(task: Task, filled_logits: Array) -> tuple[Array, Array]:
    """The target's log-odds on the untouched image, and on the one that is all fill."""
    log_odds = task.head.log_odds
    return log_odds(task.logits, task.target), log_odds(filled_logits, task.target)


def _effect_of(task: Task, filled_logits: Array) -> Array:
    """How much of the target's log-odds, or of a regression's value, the fill takes away."""
    whole, filled = _whole_and_filled(task, filled_logits)
    return jnp.abs(whole - filled) if task.head.needs_scale else whole - filled


def prefers_blank(task: Task, blurred_logits: Array, blank_logits: Array) -> Array:
    """Whether a blur keeps the target, as on small or coarse images, and a blank keeps less."""
    removes_more = _effect_of(task, blank_logits) > _effect_of(task, blurred_logits)
    return _keeps_target(task, blurred_logits) & removes_more


def against_fill(task: Task, filled_logits: Array) -> OddsScale:
    """The scale on which the fill has lost the target. It changes nothing where that is so already.

    A blank image belongs to some class too, and to a binary model that is half of all classes. The
    empty mask would then be the best one. So the fill is moved down to `REMOVED`, and the image
    toward as far above zero. A regression has no log-odds, and always gets this scale.
    """
    whole, filled = _whole_and_filled(task, filled_logits)
    effect = _effect_of(task, filled_logits)
    has_effect = effect > 1e-4 * jnp.abs(whole)  # above rounding
    gain = -2 * REMOVED / jnp.where(has_effect, whole - filled, 1)
    if not task.head.needs_scale:
        gain = gain.clip(1, _MOST_GAIN)
    fill_keeps_target = _keeps_target(task, filled_logits)
    is_scaled = fill_keeps_target & has_effect
    return OddsScale(
        jnp.where(is_scaled, gain, 1),
        jnp.where(is_scaled, REMOVED - gain * filled, 0),
        has_effect | ~fill_keeps_target,
    )
