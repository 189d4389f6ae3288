"""The attack inside adversarial training, which has the start and the steps of `pgd`.

Training needs no verdict and no best point. So this takes the last point, as Madry et al. do, and
runs the network once forward and once back for each step.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxperturb.attack.method import Step
from jaxperturb.attack.pgd import PGD
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.noise import normal
from jaxperturb.training.losses import divergence

# TRADES starts this near to the image, at which its divergence has no gradient.
_TRADES_START = 0.001


def adversarial_examples(
    model: Classifier,
    pixels: Array,
    labels: Array,
    keys: Array,
    eps: Array | float,
    *,
    steps: int,
    trades: bool,
) -> Array:
    """Attack a batch within the L∞ radius `eps`, with one of `keys` for each image.

    It maximises the cross-entropy, or with `trades` the divergence from the clean prediction.
    """
    method, head = PGD(steps=steps), model.head()
    clean_logits = model.apply(pixels, keys)  # XLA drops this unless `trades` reads it
    tasks = Task(pixels, labels, clean_logits, {"eps": jnp.full(len(pixels), eps)}, head=head)

    def start(task: Task, key: Array) -> Array:
        near = task.image + _TRADES_START * normal(key, task.image.shape)
        return method.project(near if trades else method.start(task, key), task)

    def gain(x: Array, number: Array) -> Array:
        logits = model.apply(x, jax.vmap(lambda key: jax.random.fold_in(key, number))(keys))
        if trades:
            return divergence(head, clean_logits, logits).sum()
        return -jax.vmap(head.label_log_odds)(logits, labels).sum()

    def take_step(number: Array, x: Array) -> Array:
        def move(x: Array, task: Task, ascent: Array, key: Array) -> Array:
            unused = jnp.zeros(())
            moved, _ = method.move(x, (), task, Step(number, unused, ascent, unused, key))
            return method.project(moved, task)

        return jax.vmap(move)(x, tasks, materialize(jax.grad(gain)(x, number)), keys)

    return lax.fori_loop(0, steps, take_step, jax.vmap(start)(tasks, keys))
