"""Running a series of attempts on a batch, and keeping each image's best."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.attack.method import LOSSES, AttackMethod, Record
from jaxperturb.checks import (
    as_pixels,
    check_choice,
    check_count,
    check_ids,
    check_images,
    check_key,
    check_per_image,
    is_8_bit,
    is_traced,
    round_to_8_bit,
)
from jaxperturb.engine import slots
from jaxperturb.engine.loop import MAX_SAMPLES, MAX_STEPS, make_tasks, strongly_typed
from jaxperturb.engine.method import Task
from jaxperturb.engine.queue import STATES_PER_SLOT, Queue
from jaxperturb.model.classifier import LONG_JOB, Classifier, predict_chunk
from jaxperturb.model.heads import Head
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import choose_chunk_size, map_chunks, share_of, take_rows
from jaxperturb.runtime.compilation import Programs
from jaxperturb.types import Progress

MAX_RESTARTS = 10_000
# DLR aims at this many of the next likeliest classes in turn.
RIVALS = 9
# The gradient of a randomised model is averaged over this many draws, unless the user says.
DEFAULT_SAMPLES = 16
# APGD's state is the largest.
_IMAGES_IN_STATE = 6
# Most attacks end early, so one needs room for this many passes to be a long job.
_LONG_ATTACK = 128


@pytree
class Attack:
    """One row for each image in every array.

    Attributes:
        adversarial: (N, H, W, C), within eps of the image and in [0, 1].
        success: (N,) whether `predictions` is the target, or untargeted, is not the label.
        predictions, logits: From a fresh forward pass on `adversarial`. The predictions of a
            multi-label model or a regression have a row for each image.
        input_logits: On the image as it came.
        distance: (N,) from the image, in the attack's norm.
        steps: (N,) updates taken, over all restarts.
        nonfinite: (N,) whether a loss or gradient was not finite. A failure then shows nothing.
        zero_gradient: (N,) whether a failed attempt ended on a gradient of zero.
    """

    adversarial: Array
    success: Array
    predictions: Array
    logits: Array
    input_logits: Array
    distance: Array
    steps: Array
    nonfinite: Array
    zero_gradient: Array


class Found(NamedTuple):
    """The best of the attempts so far, for each image."""

    adversarial: Any
    logits: Any
    score: Any
    steps: Any
    nonfinite: Any
    flat: Any

    @classmethod
    def nothing(cls, tasks: Task, xp: Any = np) -> "Found":
        count = len(tasks.target)
        flags = xp.zeros(count, bool), xp.zeros(count, bool)
        lowest, steps = xp.full(count, -np.inf, np.float32), xp.zeros(count, np.int32)
        return cls(xp.array(tasks.image), xp.array(tasks.logits), lowest, steps, *flags)

    def merged(
        self, record: Record, logits: Any, has_succeeded: Any, method: AttackMethod, xp: Any = np
    ) -> "Found":
        """With one more attempt. With early exit, what the fresh `logits` confirm comes first."""
        confirmed = method.early_exit & has_succeeded
        score = xp.where(confirmed, np.inf, record.score)
        better = score > self.score
        return Found(
            xp.where(better[:, None, None, None], record.best, self.adversarial),
            xp.where(better[:, None], logits, self.logits),
            xp.where(better, score, self.score),
            self.steps + record.seen - 1,
            self.nonfinite | record.nonfinite | (logits != logits).any(1),
            self.flat | record.flat,
        )


def succeeds(head: Head, logits: Any, labels: Any, targeted: bool) -> Any:
    """NaN logits name no class, so they are no success."""
    return (head.agrees(logits, labels) == targeted) & (logits == logits).all(1)


def check_eps(eps: Any, norm: str) -> np.ndarray:
    array = np.asarray(eps)
    if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"eps is a number of at least 0, not {eps!r}.")
    if norm == "linf" and (array > 1).any():
        raise ValueError(
            f"eps is in pixels that run from 0 to 1, so it cannot be {array.max():g}. "
            f"Did you mean {array.max():g}/255?"
        )
    return array.astype(np.float32)


def check_samples(samples: int | None, model: Classifier) -> int:
    """All draws of a model without noise would be the same."""
    count = DEFAULT_SAMPLES if samples is None else samples
    check_count("noise_samples", count, 1, MAX_SAMPLES)
    return count if model.stochastic else 1


def attempts_of(
    method: AttackMethod, loss: str, restarts: int, model: Classifier, shape: Sequence[int]
) -> list[AttackMethod]:
    """One for each restart, and with DLR for each rival class too."""
    method.check()
    check_choice("loss", loss, LOSSES)
    check_count("restarts", restarts, 1, MAX_RESTARTS)
    if loss == "dlr" and method.targeted:
        raise ValueError("DLR chooses its own targets. Aim with cross-entropy or margin.")
    # One lucky draw of a randomised model's noise is no reason to stop.
    changes: dict[str, Any] = {"stop_margin": np.inf} if model.stochastic else {}
    common = replace(method, objective=LOSSES.index(loss), early_exit=bool(method.early_exit))
    ways = model.head(shape).ways_to_lose(model.class_count(shape))
    rivals = range(min(RIVALS, ways) if loss == "dlr" else 1)
    return [strongly_typed(replace(common, rival=r, **changes)) for r in rivals] * restarts


class Attacker:
    """Attacks rows of one batch again and again, with the same compiled programs."""

    def __init__(
        self,
        model: Classifier,
        tasks: Task,
        key: Array,
        ids: np.ndarray,
        samples: int,
        chunk_size: int | None,
        planned: Sequence[AttackMethod],
    ) -> None:
        """`planned` holds every attempt that an image may get."""
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1, MAX_SAMPLES)
        self.tasks, self.key, self.ids = tasks, key, ids
        self.capacity = model.capacity(tasks.image.shape[1:], _IMAGES_IN_STATE * STATES_PER_SLOT)
        passes = len(ids) * samples * sum(int(attempt.steps) for attempt in planned)
        least = _LONG_ATTACK if planned[0].early_exit else LONG_JOB
        long_job = len(ids) >= LONG_JOB or passes >= least
        # A short job shares the judge's form, which saves deriving a second.
        job: dict[str, Any] = {"long_job": long_job, "alone": long_job and len(ids) * samples == 1}
        sizes = self.capacity, len(ids), samples, chunk_size
        self.queues = [
            Queue(model.frozen(**job, bfloat16=bfloat16), *sizes)
            for bfloat16 in [True] * model.searches_in_bfloat16 + [False]
        ]
        self.chunk = choose_chunk_size(len(ids), self.capacity)
        self.programs = Programs()
        self.judge = model.frozen(long_job=len(ids) >= LONG_JOB)

    def logits(self, images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """By the program that the whole batch took, however few rows are left."""
        shared, arrays = (self.judge, self.key), (images, self.ids[rows])
        return map_chunks(
            predict_chunk, shared, arrays, self.capacity, size=self.chunk, programs=self.programs
        )

    def run(
        self,
        attempts: Sequence[AttackMethod],
        eps: np.ndarray,
        rows: np.ndarray,
        found: Found,
        progress: Progress | None = None,
    ) -> None:
        """Improve these `rows` of `found` in place. With early exit only survivors go on."""
        rows = rows[eps[rows] > 0]
        for number, queue in enumerate(self.queues):
            if number:  # rounding may have hidden a way, so survivors get float32 too
                targets, targeted = self.tasks.target[rows], attempts[0].targeted
                rows = rows[~succeeds(self.tasks.head, found.logits[rows], targets, targeted)]
                found.score[rows], found.flat[rows], found.nonfinite[rows] = -np.inf, False, False
            part = progress and share_of(progress, number, 1, len(self.queues))
            self._run_on(queue, attempts, eps, rows, found, part if self.queues[1:] else progress)

    def _run_on(
        self,
        queue: Queue,
        attempts: Sequence[AttackMethod],
        eps: np.ndarray,
        rows: np.ndarray,
        found: Found,
        progress: Progress | None,
    ) -> None:
        count = len(self.ids)
        for number, attempt in enumerate(attempts):
            method, tasks = attempt.hand_over(replace(self.tasks, data={"eps": eps}))
            if not len(rows):
                break
            key, left = jax.random.fold_in(self.key, number), len(rows)
            steps = min(MAX_STEPS, int(method.steps) * (len(attempts) - number))
            for done, record in queue.run(method, tasks, key, self.ids, rows, steps):
                if method.quantize:
                    record = record._replace(best=round_to_8_bit(record.best))
                logits = self.logits(record.best, done)
                wins = succeeds(tasks.head, logits, tasks.target[done], method.targeted)
                merged = take_rows(found, done).merged(record, logits, wins, method)
                for whole, part in zip(found, merged, strict=True):
                    whole[done] = part
                left -= len(done)
                if progress:
                    progress((number + 1) * count - left, len(attempts) * count)
            rows = rows[found.score[rows] < np.inf]
        if progress:
            progress(len(attempts) * count, len(attempts) * count)


def _result(found: Found, tasks: Task, method: AttackMethod) -> Attack:
    success = succeeds(tasks.head, found.logits, tasks.target, method.targeted)
    return Attack(
        adversarial=found.adversarial,
        success=success,
        predictions=tasks.head.predict(found.logits),
        logits=found.logits,
        input_logits=tasks.logits,
        distance=method.ball.sizes(found.adversarial - tasks.image),
        steps=found.steps,
        nonfinite=found.nonfinite,
        zero_gradient=found.flat & ~success,
    )


@jax.jit
def _already_won(method: AttackMethod, tasks: Task) -> Array:
    return method.early_exit & method.has_won(jax.vmap(method.terms)(tasks.logits, tasks))


def _traced_attack(
    model: Classifier,
    attempts: Sequence[AttackMethod],
    tasks: Task,
    key: Array,
    ids: Array,
    samples: int,
) -> Found:
    """All images as one batch, in the caller's program."""
    attempts, tasks = [a.hand_over(tasks)[0] for a in attempts], attempts[0].hand_over(tasks)[1]

    def attempt(found: Found, numbered: tuple[Array, AttackMethod]) -> tuple[Found, None]:
        own_key, method = jax.random.fold_in(key, numbered[0]), numbered[1]
        pool = slots.admit(model, method, tasks, own_key, ids)
        wanted = (found.score < np.inf) & (tasks.data["eps"] > 0)
        static = {"slots": len(ids), "samples": samples, "group": 1}
        pool = slots.work(
            model, method, own_key, MAX_STEPS + 1, 1, pool._replace(active=wanted), **static
        )
        record = slots.outcomes(method, pool)
        logits = predict_chunk((model, key), (record.best, ids))
        wins = succeeds(tasks.head, logits, tasks.target, method.targeted)
        merged = found.merged(record, logits, wins, method, jnp)
        return jax.tree.map(jax.vmap(jnp.where), Found(*[wanted] * len(found)), merged, found), None

    found = Found.nothing(tasks, jnp)
    found = found._replace(score=jnp.where(_already_won(attempts[0], tasks), np.inf, found.score))
    stacked = jax.tree.map(lambda *values: jnp.stack(values), *attempts)
    return lax.scan(attempt, found, (jnp.arange(len(attempts)), stacked))[0]


def attack_with(
    method: AttackMethod,
    model: Classifier,
    images: Any,
    classes: Any,
    *,
    eps: Any,
    loss: str = "cross-entropy",
    restarts: int,
    noise_samples: int | None,
    key: Array | int,
    ids: Any,
    progress: Progress | None,
    chunk_size: int | None,
) -> Attack:
    """Check an attack's arguments and run it, on the host or in the caller's `jit`."""
    name = "targets" if method.targeted else "labels"
    if method.targeted and classes is None:
        raise ValueError("A targeted attack needs the classes to aim at.")
    key, samples = check_key(key), check_samples(noise_samples, model)
    traced = is_traced(model, images, classes, key, eps, ids)
    pixels: Any = as_pixels(images) if traced else check_images(images, model.input_shape)
    count = len(pixels)
    attempts = attempts_of(method, loss, restarts, model, pixels.shape[1:])
    ids = ids if is_traced(ids) else check_ids(ids, count)
    if not is_traced(eps):
        eps = check_per_image("eps", check_eps(eps, method.norm), count)
    if classes is not None and not is_traced(classes):
        classes = model.check_labels(name, classes, pixels.shape)

    if traced:
        # The attack is a constant to the caller's gradient, as adversarial training needs.
        model, pixels, eps = lax.stop_gradient((model, pixels, eps))
        logits = predict_chunk((model, key), (pixels, ids))
        head = model.head(pixels.shape[1:])
        labels = head.predict(logits) if classes is None else jnp.asarray(classes)
        labels = jnp.broadcast_to(labels, (count, *labels.shape[1:]))
        labels = jax.vmap(lambda label: head.as_label(label, logits.shape[1]))(labels)
        radii = {"eps": jnp.broadcast_to(jnp.float32(eps), count)}
        tasks = Task(pixels, labels, logits, radii, head=head)
        return _result(_traced_attack(model, attempts, tasks, key, ids, samples), tasks, method)

    if method.quantize and not (fits := is_8_bit(pixels)).all():
        raise ValueError(f"quantize needs 8-bit images, and image {fits.argmin()} is not one.")
    tasks = make_tasks(model, pixels, classes, key, ids, are_labels=True)
    attacker = Attacker(model, tasks, key, ids, samples, chunk_size, attempts)
    verdicts = replace(tasks, image=None)  # type: ignore[arg-type]
    won = map_chunks(_already_won, attempts[0], verdicts, attacker.capacity, size=1024)
    found = Found.nothing(tasks)
    attacker.run(attempts, eps, np.flatnonzero(~won), found, progress)
    return jax.device_put(_result(found, tasks, method))
