"""From an attack's arguments to its result, on the host or in the caller's `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.attack.attacker import MARGIN_CHUNK, Attacker
from jaxperturb.attack.best import CONFIRMED, Best
from jaxperturb.attack.judge import attack_tasks, judged_logits, over_many_draws, success_rates
from jaxperturb.attack.result import Attack, succeeds
from jaxperturb.checks import (
    as_pixels,
    check_count,
    check_ids,
    check_key,
    check_per_image,
    is_8_bit,
    is_traced,
    to_numpy,
)
from jaxperturb.engine import search_programs
from jaxperturb.engine.result import origin
from jaxperturb.engine.search_programs import Limits
from jaxperturb.engine.settings import MAX_SAMPLES
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import check_model, compact_pixels_for
from jaxperturb.model.prediction import predict_chunk
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

if TYPE_CHECKING:
    from jaxperturb.attack.method import AttackMethod, Radius

# The gradient of a stochastic model is averaged over this many draws, unless the user says.
DEFAULT_SAMPLES = 16
_MOST_PASSES = np.iinfo(np.int32).max


def check_eps(eps: object, norm: str) -> np.ndarray:
    """Return radii as float32. An L∞ radius above 1 is taken for a mistake of units."""
    array = to_numpy(eps)
    if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"eps is a number of at least 0, not {eps!r}.")
    if norm == "linf" and (array > 1).any():
        raise ValueError(
            f"eps is in pixels that run from 0 to 1, so it cannot be {array.max():g}. "
            f"Did you mean {array.max():g}/255?"
        )
    return array.astype(np.float32)


def check_samples(samples: int | None, model: Classifier) -> int:
    """The draws for each step: 1 for a model without noise, whose draws would all be the same."""
    count = DEFAULT_SAMPLES if samples is None else samples
    check_count("noise_samples", count, 1, MAX_SAMPLES)
    return count if model.stochastic else 1


def run_attack(
    method: AttackMethod,
    model: Classifier,
    images: Images,
    labels: Labels | None,
    eps: Radius | None,
    restarts: int,
    noise_samples: int | None,
    key: Key,
    ids: Ids | None,
    progress: Progress | None,
    chunk_size: int | None,
) -> Attack:
    """Check the arguments of `AttackMethod.attack`, as far as they are not traced, and run it."""
    check_model(model)
    if method.targeted and labels is None:
        raise ValueError("A targeted attack needs the classes to aim at.")
    key, samples = check_key(key), check_samples(noise_samples, model)
    traced = is_traced(model, images, labels, key, eps, ids)
    pixels: PyTree = as_pixels(images) if traced else compact_pixels_for(model, images)
    count, shape = len(pixels), pixels.shape[1:]
    attempts = method.attempts(restarts, model, shape)
    image_ids: PyTree = ids if is_traced(ids) else check_ids(ids, count)
    radii: PyTree = method.default_eps(shape) if eps is None else eps
    if not is_traced(radii):
        radii = check_per_image("eps", check_eps(radii, method.norm), count)
    if labels is not None and not is_traced(labels):
        name = "targets" if method.targeted else "labels"
        labels = model.check_labels(name, labels, pixels.shape)

    if traced:
        # The attack is a constant to the caller's gradient, as adversarial training needs.
        model, pixels, radii = lax.stop_gradient((model, pixels, radii))
        tasks = _traced_tasks(model, pixels, labels, radii, key, image_ids)
        tasks = over_many_draws(model, tasks, key, image_ids, has_labels=labels is not None)
        best = _traced_attempts(model, attempts, tasks, key, image_ids, samples)
        return _result(model, best, tasks, method, key, image_ids)

    if method.quantize and not (fits := is_8_bit(pixels)).all():
        raise ValueError(f"quantize needs 8-bit images, and image {fits.argmin()} is not one.")
    tasks = attack_tasks(model, pixels, labels, key, image_ids)
    attacker = Attacker(model, tasks, key, image_ids, samples, chunk_size, attempts)
    no_pixels: PyTree = None
    first, without_pixels = attempts[0].move_settings_into(replace(tasks, image=no_pixels))
    has_won = map_chunks(_already_won, first, without_pixels, attacker.capacity, size=MARGIN_CHUNK)
    best = Best.untouched(tasks)
    attacker.run(attempts, radii, np.flatnonzero(~has_won), best, progress)
    best.restore(tasks, best.distance == 0)
    return _result(model, best, tasks, method, key, image_ids).as_jax()


def _result(
    model: Classifier, best: Best, tasks: Task, method: AttackMethod, key: Array, ids: Array
) -> Attack:
    success = succeeds(tasks.head, best.logits, tasks.target, method.targeted)
    return Attack(
        adversarial=best.adversarial,
        success=success,
        predictions=tasks.head.predict(best.logits),
        logits=best.logits,
        input_logits=tasks.logits,
        distance=best.distance,
        steps=best.steps,
        nonfinite=best.nonfinite,
        zero_gradient=best.zero_gradient & ~success,
        success_rate=success_rates(
            model, key, best.adversarial, ids, tasks.target, method.targeted
        ),
        **origin(model, tasks.image),
    )


@jax.jit
def _already_won(method: AttackMethod, tasks: Task) -> Array:
    """For each image, whether it needs no attack."""

    def has_won(task: Task) -> Array:
        own_method = method.for_image(task)
        return own_method.has_won(own_method.terms(task.logits, task))

    return method.early_exit & jax.vmap(has_won)(tasks)


def _traced_tasks(
    model: Classifier, pixels: Array, labels: Labels | None, eps: Array, key: Array, ids: Array
) -> Task:
    count, head = len(pixels), model.head(pixels.shape[1:])
    logits = predict_chunk((model, key), (pixels, ids))
    given = head.predict(logits) if labels is None else jnp.asarray(labels)
    given = jnp.broadcast_to(given, (count, *given.shape[1:]))
    targets = jax.vmap(lambda label: head.as_label(label, logits.shape[1]))(given)
    data = {"eps": jnp.broadcast_to(jnp.float32(eps), count)}
    return Task(pixels, targets, logits, data, head=head)


def _traced_attempts(
    model: Classifier,
    attempts: Sequence[AttackMethod],
    tasks: Task,
    key: Array,
    ids: Array,
    samples: int,
) -> Best:
    """Run the attempts in the caller's program, with all images as one batch."""
    methods = [attempt.move_settings_into(tasks)[0] for attempt in attempts]
    _, tasks = attempts[0].move_settings_into(tasks)
    until_all_are_done = Limits(steps=_MOST_PASSES, turns=_MOST_PASSES, least_active=1)

    def attempt(best: Best, numbered: tuple[Array, AttackMethod]) -> tuple[Best, None]:
        number, method = numbered
        attempt_key = jax.random.fold_in(key, number)
        wanted = best.survives & (tasks.data["eps"] > 0)
        pool = search_programs.admit(model, method, attempt_key, tasks, ids)._replace(active=wanted)
        pool = search_programs.work(
            model,
            method,
            attempt_key,
            until_all_are_done,
            pool,
            slots=len(ids),
            samples=samples,
            group=1,
        )
        record = search_programs.outcomes(method, pool, jnp.arange(len(ids)))
        logits = judged_logits(model, key, record.best, ids, tasks.target)
        is_success = succeeds(tasks.head, logits, tasks.target, method.targeted)
        merged = best.merged(record, logits, is_success & method.early_exit)
        choose = jax.vmap(jnp.where)
        return jax.tree.map(lambda new, old: choose(wanted, new, old), merged, best), None

    best = Best.untouched(tasks, jnp)
    best = best._replace(score=jnp.where(_already_won(methods[0], tasks), CONFIRMED, best.score))
    stacked = jax.tree.map(lambda *values: jnp.stack(values), *methods)
    best, _ = lax.scan(attempt, best, (jnp.arange(len(methods)), stacked))
    return best
