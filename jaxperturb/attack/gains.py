"""What an attack can maximise. Each gain is minus a loss, and is for one image's logits."""

from typing import Literal, TypeAlias, get_args

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.engine.method import Terms
from jaxperturb.engine.task import Task
from jaxperturb.ops.backend import default_device, is_gpu
from jaxperturb.ops.indexing import pick

LossName: TypeAlias = Literal["cross-entropy", "margin", "dlr", "untargeted-dlr", "target-margin"]
LOSSES: tuple[str, ...] = get_args(LossName)
# With these, each attempt aims at another of the next likeliest classes.
AIMED_LOSSES = LOSSES.index("dlr"), LOSSES.index("target-margin")


def gain(loss: ArrayLike, logits: Array, task: Task, terms: Terms) -> Array:
    """Return the gain with the index `loss`, which may be traced.

    Cross-entropy is measured as the log-odds. Its gradient has the same direction, and does not
    underflow where the model is sure.
    """
    head, aim = task.head, task.data["aim"]
    by_name = {
        "cross-entropy": lambda: terms["log_odds"],
        "margin": lambda: terms["margin"],
        "dlr": lambda: head.targeted_gain(logits, task.target, aim),
        "untargeted-dlr": lambda: terms["margin"] / head.spread(logits),
        "target-margin": lambda: -pick(head.leads(logits, task.target), aim),
    }
    gains = [by_name[name] for name in LOSSES]
    if is_gpu(default_device()):  # which would wait for the host at a branch
        return pick(jnp.stack([one() for one in gains]), loss)
    return lax.switch(jnp.int32(loss), gains)
